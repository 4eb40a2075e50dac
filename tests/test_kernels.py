"""Seeded property tests of the kernels against the reference ops, in every format that this CPU has."""

import numpy as np
import pytest
from conftest import error
from harness import Harness

from melenc.engine import ops
from melenc.engine.cpu import constants, jobs
from melenc.engine.cpu.policy import Arithmetic
from melenc.engine.cpu.threads import Team
from melenc.engine.masks import Blocks, FirstKeys
from melenc.kernels import rows, weights
from melenc.kernels.isa import Format

# A few times the rounding of each format on Gaussian operands.
TOLERANCE = {Format.FLOAT32: 2e-6, Format.INT16: 4e-4, Format.INT8: 3e-2}
formats = pytest.mark.parametrize("format", list(Format), ids=lambda format: format.name)
seeds = pytest.mark.parametrize("seed", range(12))


def multiply(x, matrix, arithmetic, bias=None, gelu=False, residual=None, threads=2, **layout):
    harness = Harness(threads)
    stored, _ = constants.store_for(matrix, arithmetic, Team(threads))
    source = jobs.rows_of(harness.input(x))._replace(**layout)
    out = harness.output(source.length, len(matrix))
    bias = harness.input(np.zeros(len(matrix)) if bias is None else bias)
    residual = None if residual is None else harness.input(residual)
    harness.run(jobs.product(source, stored, bias, gelu, residual, out, arithmetic.supported(), harness, threads))
    return out


def attend(qkv, heads, scale, arithmetic, threads=2, mask=None):
    harness = Harness(threads)
    out = harness.output(len(qkv), qkv.shape[1] // 3)
    harness.run(jobs.self_attention(harness.input(qkv), heads, scale, mask, out, arithmetic.supported(), harness))
    return out


def normal(rng, *shape):
    return np.float64(rng.standard_normal(shape, np.float32))


@formats
@seeds
def test_linear_with_epilogues(format, seed):
    rng = np.random.default_rng(seed)
    count, depth, columns = rng.choice([1, 5, 37, 450]), rng.choice([3, 64, 200, 1280]), rng.choice([9, 64, 150])
    x, bias, residual = normal(rng, count, depth) + 0.5, normal(rng, columns), normal(rng, count, columns)
    matrix = (normal(rng, columns, depth) / depth**0.5).astype(np.float16)
    gelu, add, centred = rng.integers(2, size=3).astype(bool).tolist()
    arithmetic = Arithmetic(format, int(rng.choice([64, 128, 640])), centred)
    expected = ops.linear.evaluate(x, np.float64(matrix), bias)
    expected = (ops.gelu.evaluate(expected) if gelu else expected) + add * residual
    results = [multiply(x, matrix, arithmetic, bias, gelu, residual if add else None, threads) for threads in (1, 5)]
    assert error(results[0], expected) < TOLERANCE[format]
    assert np.array_equal(*results)


@formats
@seeds
def test_convolution(format, seed):
    rng = np.random.default_rng(seed)
    frames, channels, taps, stride = rng.integers(3, 90), rng.choice([7, 80, 128]), rng.integers(1, 4), seed % 3 + 1
    x, padding = normal(rng, frames, channels), tuple(rng.integers(0, 5, 2).tolist())
    weight = normal(rng, 33, taps, channels).astype(np.float16)
    expected = ops.conv.evaluate(x, np.float64(weight), 0, stride, padding)
    layout = {"length": len(expected), "width": taps * channels, "stride": stride * channels}
    arithmetic = Arithmetic(format, 128, centred=seed % 2 == 0)
    result = multiply(x, weight.reshape(33, -1), arithmetic, start=-padding[0] * channels, **layout)
    assert error(result, expected) < TOLERANCE[format]


@formats
@seeds
def test_attention(format, seed):
    rng = np.random.default_rng(seed)
    frames, heads, size = rng.choice([1, 7, 64, 129, 530]), int(rng.integers(1, 4)), int(rng.choice([5, 64, 80, 128]))
    qkv = normal(rng, frames, 3 * heads * size) + normal(rng, 3 * heads * size) / 2
    arithmetic = Arithmetic(format, int(rng.choice([64, 256])), centred=seed % 2 == 0)
    mask = [None, Blocks(50), Blocks(7, left=1), FirstKeys(70), None][seed % 5]
    expected = ops.attention.evaluate(*np.split(qkv, 3, axis=1), heads, size**-0.5, mask)
    results = [attend(qkv, heads, size**-0.5, arithmetic, threads, mask) for threads in (1, 5)]
    assert error(results[0], expected) < TOLERANCE[format]
    assert np.array_equal(*results)


@formats
def test_attention_with_huge_scores_picks_the_best_key(format):
    rng = np.random.default_rng(0)
    keys, values = np.sign(normal(rng, 300, 64)), normal(rng, 300, 64)
    result = attend(np.hstack([keys[::-1], keys, values]), 1, 1e3, Arithmetic(format, 128))
    assert error(result, values[::-1]) < TOLERANCE[format]


@formats
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_operands_neither_saturate_nor_overflow(format, sign):
    x = np.vstack([np.ones(1280), np.eye(1280)[0], np.sign(normal(np.random.default_rng(0), 1280))])
    result = multiply(x * 1e4, np.float16(x * sign), Arithmetic(format, 640))
    assert error(np.diag(result), sign * 1e4 * np.square(x).sum(1)) < TOLERANCE[format]


@formats
def test_zeros_give_zeros(format):
    assert not multiply(np.zeros((7, 128)), np.zeros((3, 128), np.float16), Arithmetic(format, 128, True)).any()


@seeds
def test_layer_norm_with_a_large_offset(seed):
    rng, harness = np.random.default_rng(seed), Harness()
    count, width = int(rng.integers(1, 40)), int(rng.choice([2, 17, 128, 385]))
    x, gain, shift = np.float32(normal(rng, count, width) * 100 + 800), normal(rng, width), normal(rng, width)
    source = jobs.rows_of(harness.input(x))
    source = source._replace(normalise=True, epsilon=30.0, gain=harness.input(gain), shift=harness.input(shift))
    harness.run([rows.Norm(source, out := harness.output(count, width))])
    assert error(out, ops.layer_norm.evaluate(np.float64(x), gain, shift, 30.0)) < 3e-6


def test_gelu_is_the_erf_form_everywhere():
    x = np.float32([*np.linspace(-12, 12, 4001), -1e10, 1e10, 1e-20])[:, None]
    result = multiply(x, np.ones((1, 1), np.float16), Arithmetic(Format.FLOAT32, 64), gelu=True)
    np.testing.assert_allclose(result, ops.gelu.evaluate(np.float64(x)), rtol=2e-7, atol=1e-6)


def test_every_finite_fp16_weight_is_kept_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    matrix = halves[np.isfinite(halves)].reshape(-1, 64)
    for source in matrix, np.float32(matrix):
        stored, _ = constants.store_for(source, Arithmetic(Format.FLOAT32, 64), Team(2))
        assert stored.storage == weights.HALF and stored.low_starts[-1] == 0
        assert np.array_equal(multiply(np.eye(64), source, Arithmetic(Format.FLOAT32, 64)).T, matrix)


@pytest.mark.parametrize(("share", "storage"), [(0.02, weights.HALF), (1.0, weights.SINGLE)])
def test_weights_beyond_fp16_are_kept_exactly(share, storage):
    rng = np.random.default_rng(0)
    matrix = np.float32(normal(rng, 100, 200))
    matrix = np.where(rng.random(matrix.shape) < share, matrix, np.float16(matrix))
    matrix[3, 4], matrix[5, 6], matrix[7, 8], matrix[9, 9] = 1e6, 1e-12, 2.0**17, 2.0**-30
    assert constants.store_for(matrix, Arithmetic(Format.FLOAT32, 64), Team(2))[0].storage == storage
    assert np.array_equal(multiply(np.eye(200), matrix, Arithmetic(Format.FLOAT32, 64)).T, matrix)
