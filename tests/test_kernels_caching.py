"""Seeded property tests of the cache operators' kernels against their NumPy definitions."""

import numpy as np
import pytest
from conftest import error
from harness import Harness

from melenc.engine.caching import ReferenceOperators, Rotary, Row, Scoring
from melenc.engine.cpu.caching import attention_jobs, convert_job, scatter_jobs


def guarded(harness, values):
    """A copy, of any dtype, that ends at a guard band of NaN or sentinels."""
    room = harness.take(-(-values.nbytes // 4)).view(np.uint8)
    copy = room[len(room) - values.nbytes :].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize("seed", range(30))
def test_scatter(seed):
    rng, harness = np.random.default_rng(seed), Harness(threads=3)
    shape = rng.integers(1, 6, rng.integers(2, 5))
    axis = int(rng.integers(1, len(shape)))
    shape[rng.integers(1, len(shape))] = rng.choice([7, 20_011])  # the second makes several tasks
    dtype, length = rng.choice(["u1", "f2", "f4", "c16"]), rng.integers(0, shape[axis] + 1)
    past = rng.integers(0, 200, shape).astype(dtype)
    update = rng.integers(0, 200, (*shape[:axis], length, *shape[axis + 1 :])).astype(dtype)
    indices, expected = rng.integers(0, shape[axis], shape[0]), np.empty_like(past)
    ReferenceOperators().scatter(expected, past, update, indices, axis)
    out = guarded(harness, past * (seed % 2 == 0))
    harness.run(scatter_jobs(out, past if seed % 2 else out, update, indices, axis))
    assert np.array_equal(out, expected)


def test_fp16_is_read_exactly_and_written_to_the_nearest():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = np.sort(halves[np.isfinite(halves)])
    ties = (np.float32(halves[1:]) + np.float32(halves[:-1])) / 2
    floats = np.concatenate([halves, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    for source, dtype in (halves, np.float32), (floats, np.float16):
        harness, source = Harness(), np.resize(source, (2, len(source) // 42 + 1, 21))
        out = guarded(harness, np.full(source.shape, np.nan, dtype))
        harness.run([convert_job(out, guarded(harness, source))])
        assert np.array_equal(out, source.astype(dtype))


def random_attention(seed, length, place):
    rng, dtype = np.random.default_rng(seed), [np.float32, np.float32, np.float16][seed % 3]
    key_heads, group, size = int(rng.integers(1, 3)), int(rng.choice([1, 3, 4, 6])), int(rng.choice([2, 21, 64, 136]))
    heads, past = key_heads * group, int(rng.choice([0, 5, 31, 300]))

    def normal(*shape):
        return place(rng.standard_normal(shape).astype(dtype))

    def unwritten(*shape):
        return place(np.full(shape, np.nan, dtype))

    keys, values = unwritten(key_heads, past + length, size), unwritten(key_heads, past + length, size)
    last = np.int32(past + 1 + np.arange(length) if rng.integers(3) else np.full(length, past + length))
    row = Row(
        *(normal(length, count, size).swapaxes(0, 1) for count in (heads, key_heads, key_heads)),
        keys,
        values,
        out=unwritten(heads, length, size),
        position=past,
        first_keys=np.maximum(last - int(rng.choice([1, 40, 1000])), 0),
        last_keys=last,
        bias=normal(heads, length, past + length) if seed % 5 == 0 else None,
        copies=[(cache[:, :past], normal(key_heads, past, size)) for cache in (keys, values)],
    )
    angles = rng.uniform(0, 7, (past + length, rng.integers(1, size // 2 + 1)))
    rotary = Rotary(np.cos(angles), np.sin(angles), bool(rng.integers(2))) if seed % 2 else None
    return row, Scoring(size**-0.5, float(rng.choice([0, 0.7, 30])), bool(rng.integers(2))), rotary


@pytest.mark.parametrize("length", [1, 7, 110])
@pytest.mark.parametrize("seed", range(24))
def test_grouped_attention(seed, length):
    expected, *options = random_attention(seed, length, lambda x: x)
    ReferenceOperators().attend([expected], *options)
    rows = []
    for harness in Harness(threads=1), Harness(threads=3):
        rows.append(random_attention(seed, length, lambda x, harness=harness: guarded(harness, x))[0])
        harness.run(attention_jobs(rows[-1:], *options, harness))
    row, tolerance = rows[0], 2e-6 if expected.out.dtype == np.float32 else 3e-4
    assert error(row.out, np.float64(expected.out)) < tolerance
    assert error(row.keys, np.float64(expected.keys)) < tolerance and np.array_equal(row.values, expected.values)
    assert np.array_equal(row.out, rows[1].out)


def test_one_query_with_huge_scores_picks_the_best_key():
    rng, harness = np.random.default_rng(0), Harness()
    keys, values = np.float32(np.sign(rng.standard_normal((2, 1, 100, 64))))
    ranges, out = np.int32([[0], [100]]), harness.output(1, 1, 64)
    row = Row(keys[:, 70:71], keys[:, :0], values[:, :0], keys, values, out, 99, *ranges)
    harness.run(attention_jobs([row], Scoring(1e3), None, harness))
    assert np.array_equal(out, values[:, 70:71])
