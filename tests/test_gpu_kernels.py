"""The GPU's kernels on the CPU's table of cases, and on shapes large enough for every tiling."""

import kernel_cases as cases
import numpy as np
import pytest
from conftest import error
from gpus import INSTRUCTION_SETS, GuardedHeap, needs_gpu
from kernel_cases import normal

from melenc.engine import ops
from melenc.engine.cuda import tilings
from melenc.engine.cuda.constants import upload_layer, upload_row, upload_weights
from melenc.engine.cuda.jobs import Jobs, NextNorm
from melenc.engine.cuda.memory import padded
from melenc.engine.cuda.ranges import columns_of
from melenc.engine.masks import Blocks
from melenc.kernels.cuda import hopper
from melenc.kernels.cuda.layout import FLOAT, HALF, SPLIT
from melenc.kernels.cuda.rows import Clips, Spans

pytestmark = needs_gpu

# fp16 rounds by 2e-4 on average. Split operands leave what the tensor cores lose by truncating their sums.
TOLERANCE = {HALF: 1e-3, SPLIT: 1e-5}
seeds = pytest.mark.parametrize("seed", range(12))


@pytest.fixture(params=[(isa, format) for isa in INSTRUCTION_SETS for format in ("HALF", "SPLIT")], ids="-".join)
def jobs(request):
    heap = GuardedHeap()
    with heap.gpu.turn():
        yield Jobs(INSTRUCTION_SETS[request.param[0]], {"HALF": HALF, "SPLIT": SPLIT}[request.param[1]], heap)


def result_of(jobs, out, width):
    while jobs.launches:
        jobs.heap.gpu.launch(*jobs.launches.pop(0))
    return jobs.heap.output(out, width)


def layer_of(jobs, matrix, bias=None, *norm):
    bias = np.zeros(len(matrix)) if bias is None else bias
    weights = upload_weights(jobs.heap, matrix, jobs.format == SPLIT)
    return upload_layer(jobs.heap, weights, bias, columns_of(matrix, bias, *norm))


def operand_of(jobs, x, depth, rows, spans=None):
    operand = jobs.heap.take(rows, depth, jobs.format)
    jobs.gather(jobs.heap.input(x), Clips(1, len(x), 0, 0, 0), spans or Spans(1, depth, depth), operand)
    return operand


def multiply(jobs, x, matrix, bias=None, gelu=False, residual=None, spans=None, rows=None, format=FLOAT):
    heap, rows = jobs.heap, rows or len(x)
    operand = operand_of(jobs, x, matrix.shape[1], rows, spans)
    out = heap.take(rows, len(matrix), format) if residual is None else heap.input(residual)
    jobs.product(operand, layer_of(jobs, matrix, bias), gelu, out, residual is not None)
    return result_of(jobs, out, len(matrix))


def attend(jobs, qkv, heads, scale, mask, lengths=None, format=FLOAT):
    heap, lengths, width = jobs.heap, lengths or [len(qkv)], qkv.shape[1] // 3
    clips = Clips(len(lengths), len(qkv) // len(lengths), heap.upload(np.int32(lengths)), 0, 1)
    out = heap.take(len(qkv), width, format)
    jobs.attention(heap.input(qkv), clips, heads, width // heads, scale, mask, out)
    return result_of(jobs, out, width)


@seeds
def test_linear_with_epilogues(jobs, seed):
    case = cases.linear(np.random.default_rng(seed))
    format = jobs.format if seed % 2 else FLOAT
    result = multiply(jobs, case.x, case.matrix, case.bias, case.gelu, case.residual, format=format)
    assert error(result, case.expected) < TOLERANCE[jobs.format]


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1500, 1280, 1280), (1500, 320, 5120), (1401, 64, 3840), (9000, 448, 1350)]
)
def test_products_of_many_tiles_repeat_their_bits(jobs, rows, depth, columns):
    rng = np.random.default_rng(0)
    x, matrix, bias = normal(rng, rows, depth), np.float16(normal(rng, columns, depth) / 30), normal(rng, columns)
    first, second = (multiply(jobs, x, matrix, bias, gelu=True, format=jobs.format) for _ in range(2))
    assert error(first, ops.gelu.evaluate(x @ np.float64(matrix).T + bias)) < TOLERANCE[jobs.format]
    assert np.array_equal(first, second)


@pytest.mark.parametrize("choice", range(max(map(len, tilings.HOPPER_PRODUCTS.values()))))
@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 64, 9), (333, 200, 130), (9001, 900, 1350)])
def test_every_tiling_adds_and_shares_a_norm(jobs, monkeypatch, choice, rows, depth, width):
    """The stream has a mean of one deviation and an outlier channel. Split operands never share a norm."""

    def tiling(isa, out, *_):
        choices = tilings.HOPPER_PRODUCTS[out.format] if isa is hopper else [tilings.AMPERE_PRODUCT]
        return choices[choice % len(choices)]

    monkeypatch.setattr("melenc.engine.cuda.jobs.product_tiling", tiling)
    rng, heap, epsilon = np.random.default_rng(choice), jobs.heap, 0.25
    x, residual, (bias, gain, shift) = normal(rng, rows, depth), normal(rng, rows, width) + 1, normal(rng, 3, width)
    first, second = (np.float16(normal(rng, *shape) / 30) for shape in ((width, depth), (500, width)))
    residual[:, 3] *= 30
    stream, out = heap.input(residual), heap.take(rows, len(second), jobs.format)
    operand, layer = operand_of(jobs, x, depth, rows), layer_of(jobs, second, None, gain, shift)
    if jobs.format == HALF:
        norm = NextNorm(upload_row(heap, gain / 64), 1 / 64, width, epsilon)
        normed = jobs.product(operand, layer_of(jobs, first, bias), False, stream, True, norm)
    else:
        jobs.product(operand, layer_of(jobs, first, bias), False, stream, True)
        normed = heap.take(rows, width, SPLIT)
        jobs.normalise(stream, width, heap.input(gain), heap.input(shift), epsilon, normed)
    jobs.product(normed, layer, True, out)
    expected = x @ np.float64(first).T + bias + residual
    assert error(result_of(jobs, stream, width), expected) < TOLERANCE[jobs.format]
    expected = ops.gelu.evaluate(ops.layer_norm.evaluate(expected, gain, shift, epsilon) @ np.float64(second).T)
    assert error(result_of(jobs, out, len(second)), expected) < TOLERANCE[jobs.format]


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6])
def test_weights_beyond_fp16(jobs, size):
    rng = np.random.default_rng(0)
    x, matrix, bias = normal(rng, 70, 200), np.float32(normal(rng, 100, 200) * size), normal(rng, 100) * size
    assert error(multiply(jobs, x, matrix, bias), x @ np.float64(matrix).T + bias) < TOLERANCE[jobs.format]


@seeds
def test_convolution(jobs, seed):
    case = cases.convolution(np.random.default_rng(seed), seed)
    columns, taps, channels = case.weight.shape
    spans = Spans(taps, channels, channels, row_step=1, stride=case.stride, first_row=-case.padding[0])
    result = multiply(jobs, case.x, case.weight.reshape(columns, -1), spans=spans, rows=len(case.expected))
    assert error(result, case.expected) < TOLERANCE[jobs.format]


@pytest.mark.parametrize("width", [2, 30, 136])
def test_halves_are_gathered_to_the_bit(jobs, width):
    heap, x = jobs.heap, np.float16(normal(np.random.default_rng(0), 21, width))
    source, out = heap.take(21, width, HALF), heap.take(11, 3 * width, HALF)
    heap.upload(padded(x, dtype=np.float16), source.address)
    jobs.gather(source, Clips(1, 21, 0, 0, 0), Spans(3, width, width, row_step=1, stride=2, first_row=-1), out)
    rows = np.pad(x, ((1, 1), (0, 0)))
    assert np.array_equal(result_of(jobs, out, 3 * width), np.hstack([rows[tap : tap + 21 : 2] for tap in range(3)]))


def test_gelu_is_the_erf_form_everywhere(jobs):
    x = np.float64(np.float16([*np.linspace(-12, 12, 4001), -6e4, 6e4]))[:, None]
    result = multiply(jobs, x, np.ones((1, 1), np.float16), gelu=True)
    np.testing.assert_allclose(result, ops.gelu.evaluate(x), rtol=2e-7, atol=1e-6)


@seeds
def test_attention(jobs, seed):
    case = cases.attention(np.random.default_rng(seed), seed)
    result = attend(jobs, case.qkv, case.heads, case.scale, case.mask, format=jobs.format if seed % 2 else FLOAT)
    assert error(result, case.expected) < TOLERANCE[jobs.format]


def test_attention_with_huge_scores_picks_the_best_key(jobs):
    case = cases.attention_with_huge_scores(np.random.default_rng(0))
    assert error(attend(jobs, case.qkv, case.heads, case.scale, None), case.expected) < TOLERANCE[jobs.format]


@pytest.mark.parametrize("mask", [None, Blocks(50), Blocks(100, left=0)], ids=str)
def test_attention_over_many_clips_of_their_own_lengths(jobs, mask):
    lengths, heads = [700, 1, 333, 96, 699, 257], 12
    qkv = normal(np.random.default_rng(0), len(lengths), 700, 3 * heads * 64)
    results = attend(jobs, np.concatenate(qkv), heads, 0.125, mask, lengths).reshape(len(lengths), 700, -1)
    assert np.isfinite(results).all()
    for clip, result, length in zip(qkv, results, lengths, strict=True):
        expected = ops.attention.evaluate(*np.split(clip[:length], 3, axis=1), heads, 0.125, mask)
        assert error(result[:length], expected) < TOLERANCE[jobs.format]


@seeds
def test_layer_norm_with_a_large_offset(jobs, seed):
    case, heap = cases.layer_norm_with_a_large_offset(np.random.default_rng(seed)), jobs.heap
    out, width = heap.take(*case.x.shape, jobs.format if seed % 2 else FLOAT), case.x.shape[1]
    jobs.normalise(heap.input(case.x), width, heap.input(case.gain), heap.input(case.shift), case.epsilon, out)
    assert error(result_of(jobs, out, width), case.expected) < (TOLERANCE[HALF] if out.format == HALF else 3e-6)
