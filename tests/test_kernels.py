"""Seeded property tests of the kernels against the reference ops, in every format that this CPU has."""

import kernel_cases as cases
import numpy as np
import pytest
from conftest import error
from harness import Harness
from kernel_cases import normal

from melenc.engine import ops
from melenc.engine.cpu import constants, jobs
from melenc.engine.cpu.policy import Arithmetic
from melenc.engine.cpu.threads import Team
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


def attend(case, arithmetic, threads=2):
    harness = Harness(threads)
    qkv, out = harness.input(case.qkv), harness.output(*case.expected.shape)
    harness.run(jobs.self_attention(qkv, case.heads, case.scale, case.mask, out, arithmetic.supported(), harness))
    return out


@formats
@seeds
def test_linear_with_epilogues(format, seed):
    rng = np.random.default_rng(seed)
    case = cases.linear(rng)
    arithmetic = Arithmetic(format, int(rng.choice([64, 128, 640])), centred=seed % 2 == 0)
    results = [multiply(case.x, case.matrix, arithmetic, case.bias, case.gelu, case.residual, n) for n in (1, 5)]
    assert error(results[0], case.expected) < TOLERANCE[format]
    assert np.array_equal(*results)


@formats
@seeds
def test_convolution(format, seed):
    case = cases.convolution(np.random.default_rng(seed), seed)
    matrix, channels = case.weight.reshape(len(case.weight), -1), case.x.shape[1]
    layout = {"length": len(case.expected), "width": matrix.shape[1], "stride": case.stride * channels}
    arithmetic = Arithmetic(format, 128, centred=seed % 2 == 0)
    result = multiply(case.x, matrix, arithmetic, start=-case.padding[0] * channels, **layout)
    assert error(result, case.expected) < TOLERANCE[format]


@formats
@seeds
def test_attention(format, seed):
    rng = np.random.default_rng(seed)
    case = cases.attention(rng, seed)
    arithmetic = Arithmetic(format, int(rng.choice([64, 256])), centred=seed % 2 == 0)
    results = [attend(case, arithmetic, threads) for threads in (1, 5)]
    assert error(results[0], case.expected) < TOLERANCE[format]
    assert np.array_equal(*results)


def test_a_nan_query_gives_nan_in_its_own_row_only():
    case = cases.attention_with_huge_scores(np.random.default_rng(0))
    case.qkv[3, 0] = np.nan
    assert np.flatnonzero(np.isnan(attend(case, Arithmetic(Format.FLOAT32, 128))).any(1)).tolist() == [3]


@formats
def test_attention_with_huge_scores_picks_the_best_key(format):
    case = cases.attention_with_huge_scores(np.random.default_rng(0))
    assert error(attend(case, Arithmetic(format, 128)), case.expected) < TOLERANCE[format]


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
    case, harness = cases.layer_norm_with_a_large_offset(np.random.default_rng(seed)), Harness()
    gain, shift = harness.input(case.gain), harness.input(case.shift)
    source = jobs.rows_of(harness.input(case.x))._replace(normalise=True, epsilon=case.epsilon, gain=gain, shift=shift)
    harness.run([rows.Norm(source, out := harness.output(*case.x.shape))])
    assert error(out, case.expected) < 3e-6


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
