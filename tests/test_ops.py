"""`melenc.ops` against ONNX Runtime and onnx's own node tests."""

import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest
from onnx_nodes import run_node

from melenc import MelencError
from melenc.ops import group_query_attention, tensor_scatter

HEADS = {"num_heads": 6, "kv_num_heads": 2}
SIZE = 32
precisions = pytest.mark.parametrize("precision", ["reference", "accurate"])
# (new tokens, each row's length afterwards, the past's capacity)
STEPS = {"prompt": (70, [70, 33, 1], 0), "token": (1, [200, 1, 77], 200), "chunk": (9, [140, 9, 50], 131)}
OPTIONS = {
    "plain": {},
    "packed": {},
    "bias": {},
    "bidirectional": {"causal": 0},
    "scale": {"scale": 0.05},
    "softcap": {"softcap": 0.8},
    "smooth": {"smooth_softmax": 1},
    "window": {"local_window_size": 5},
    "rotary": {"do_rotary": 1},
    "interleaved": {"do_rotary": 1, "rotary_interleaved": 1},
    "partial rotary": {"do_rotary": 1},
    "together": {"do_rotary": 1, "local_window_size": 40, "softcap": 2.0, "smooth_softmax": 1, "scale": 0.3},
}


def arguments(step="chunk", dtype=np.float32):
    """query, key, value, past_key, past_value, seqlens_k, total_sequence_length"""
    (tokens, lengths, capacity), rng = STEPS[step], np.random.default_rng(0)
    shapes = [(3, tokens, heads * SIZE) for heads in (6, 2, 2)] + [(3, 2, capacity, SIZE)] * 2
    return [*(rng.standard_normal(x).astype(dtype) for x in shapes), np.int32(lengths) - 1, np.int32([max(lengths)])]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("option", OPTIONS)
def test_attention_agrees_with_onnxruntime(option, step, dtype):
    inputs, attributes, rng = [*arguments(step, dtype), None, None], HEADS | OPTIONS[option], np.random.default_rng(1)
    tokens, lengths, _ = STEPS[step]
    if option == "packed":
        inputs[:3] = np.concatenate(inputs[:3], axis=2), None, None
    if "do_rotary" in attributes:
        angles = rng.uniform(0, 7, (200, SIZE // (4 if "partial" in option else 2)))
        inputs[7:] = np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
    bias = rng.standard_normal((3, 1, tokens, max(lengths))).astype(dtype) if option == "bias" else None
    tolerance = 5e-6 if dtype == np.float32 else 4e-3
    # ONNX Runtime takes several tokens after a past for one row only.
    parts = [slice(b, b + 1) for b in range(3)] if step == "chunk" else [slice(None)]
    expected = []
    for rows in parts:
        feeds = [x if x is None or index > 5 else x[rows] for index, x in enumerate(inputs)]
        feeds[6] = np.int32([max(lengths[rows])])
        if step == "chunk":
            feeds[3:5] = (x[:, :, : feeds[6][0] - tokens] for x in feeds[3:5])
        feeds += [] if bias is None else [None, bias[rows, :, :, : feeds[6][0]]]
        expected += zip(*run_node("GroupQueryAttention", feeds, 3, **attributes), strict=True)
    for precision in "reference", "accurate":
        results = group_query_attention(*inputs, **attributes, attention_bias=bias, precision=precision)
        assert {x.dtype for x in results} == {np.dtype(dtype)}
        for length, (output, *presents), (theirs, *their_presents) in zip(lengths, zip(*results), expected):  # noqa: B905
            np.testing.assert_allclose(output[:length], theirs[:length], rtol=0, atol=tolerance)
            assert not output[length:].any()
            for present, their_present in zip(presents, their_presents, strict=True):
                np.testing.assert_allclose(present[:, :length], their_present[:, :length], rtol=0, atol=tolerance)
                assert not present[:, length:].any()


@precisions
def test_queries_and_keys_may_differ_in_number(precision):
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 11, 48), np.float32)
    for queries, keys in (11, 4), (3, 11):
        inputs = [np.ascontiguousarray(x) for x in (query[:, :queries], key[:, :keys], value[:, :keys])]
        output, *_ = group_query_attention(*inputs, num_heads=3, kv_num_heads=3, causal=0, precision=precision)
        np.testing.assert_allclose(output, run_node("MultiHeadAttention", inputs, 1, num_heads=3)[0], atol=2e-6)


@precisions
def test_tokens_added_in_place_give_what_one_prompt_gives(precision):
    query, key, value, *_ = arguments("prompt")
    angles = np.random.default_rng(0).uniform(0, 7, (70, 8))
    options = HEADS | {"do_rotary": 1, "cos_cache": np.cos(angles), "sin_cache": np.sin(angles), "precision": precision}
    whole, *presents = group_query_attention(query, key, value, **options)
    cache = np.full((3, 2, 2, 80, SIZE), np.nan, np.float32)  # keys and values interleave, and neither is contiguous
    caches = cache[:, 0], cache[:, 1]
    for start, end in itertools.pairwise([0, 30, 31, 32, 69, 70]):
        new = (x[:, start:end] for x in (query, key, value))
        output, *returned = group_query_attention(*new, *caches, [end - 1] * 3, end, out=caches, **options)
        assert returned[0] is caches[0] and returned[1] is caches[1]
        np.testing.assert_allclose(output, whole[:, start:end], atol=2e-6)
    assert np.array_equal(cache[:, :, :, :70], np.stack(presents, 1)) and np.isnan(cache[:, :, :, 70:]).all()


@precisions
@pytest.mark.parametrize("step", STEPS)
def test_padding_has_no_effect_and_inputs_stay_as_they_are(step, precision):
    inputs, (tokens, lengths, _) = arguments(step), STEPS[step]
    expected = group_query_attention(*inputs, **HEADS, precision=precision)
    for b, length in enumerate(lengths):
        for x in inputs[:3]:
            x[b, length:] = np.nan
        for x in inputs[3:5]:
            x[b, :, max(0, length - tokens) :] = np.nan
    inputs = [np.asfortranarray(x) if index % 2 else x[::-1].copy()[::-1] for index, x in enumerate(inputs)]
    for x in inputs:
        x.flags.writeable = False
    assert all(map(np.array_equal, group_query_attention(*inputs, **HEADS, precision=precision, threads=5), expected))


@precisions
def test_a_bias_of_minus_infinity_hides_keys(precision):
    query, key, value, *_ = arguments()
    bias = np.zeros((1, 1, 9, 9), np.float32)
    bias[..., 4:] = bias[:, :, 8] = -np.inf
    output, *_ = group_query_attention(query, key, value, **HEADS, causal=0, attention_bias=bias, precision=precision)
    expected, *_ = group_query_attention(query, key[:, :4], value[:, :4], **HEADS, causal=0)
    np.testing.assert_allclose(output[:, :8], expected[:, :8], atol=2e-6)
    assert not output[:, 8].any()


def in_place_call():
    names = "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"
    call = dict(zip(names, arguments("token"), strict=True)) | HEADS
    return call | {"out": (call["past_key"], call["past_value"])}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kv_num_heads": 4}, "not a multiple"),
        ({"num_heads": 10}, "cannot be divided among 10 heads"),
        ({"num_heads": 0}, "positive"),
        ({"key": None, "value": None}, "packed"),
        ({"value": None}, "value is missing"),
        ({"past_value": None}, "past_value is missing"),
        ({"key": np.zeros((3, 1, 65), np.float32)}, r"key has shape \(3, 1, 65\), not \(3, n, 64\)"),
        ({"key": np.zeros((3, 1, 64), np.float16)}, "must be float32"),
        ({"query": np.zeros((3, 1, 192))}, "float32 or float16, not float64"),
        ({"query": np.zeros((3, 0, 192), np.float32)}, "empty"),
        ({"query": np.zeros((3, 2, 192), np.float32)}, "2 causal queries"),
        ({"seqlens_k": [0, -1, 0]}, "negative"),
        ({"seqlens_k": [0, 201, 0]}, "beyond the total"),
        ({"seqlens_k": [0, 0]}, "3 whole numbers"),
        ({"total_sequence_length": 202}, "out of range"),
        ({"total_sequence_length": 201, "seqlens_k": [0, 0, 200]}, "room for 200"),
        ({"total_sequence_length": None, "seqlens_k": None}, "room for 200"),
        ({"local_window_size": 0}, "local_window_size"),
        ({"local_window_size": 4, "causal": 0}, "needs causal"),
        ({"softcap": -1}, "negative"),
        ({"scale": np.nan}, "scale"),
        ({"do_rotary": 1}, "cos_cache is missing"),
        ({"do_rotary": 1, "cos_cache": np.ones((199, 16)), "sin_cache": np.ones((199, 16))}, "200 rows"),
        ({"do_rotary": 1, "cos_cache": np.ones((200, 17)), "sin_cache": np.ones((200, 17))}, "16 columns"),
        ({"attention_bias": np.zeros((2, 1, 1, 200), np.float32)}, "attention_bias has shape"),
        ({"out": [np.zeros((3, 2, 200, SIZE), np.float32)] * 2}, "overlap"),
        ({"out": tuple(np.zeros((2, 3, 2, 200, 2 * SIZE), np.float32)[..., ::2])}, "last axis"),
        ({"out": [np.broadcast_to(np.float32(0), (3, 2, 200, SIZE))] * 2}, "writable"),
    ],
)
def test_a_bad_attention_call_leaves_the_cache_untouched(change, cause):
    call = in_place_call()
    with pytest.raises(MelencError, match=cause):
        group_query_attention(**call | change)
    assert np.array_equal(call["out"], in_place_call()["out"])


def test_odd_arguments_give_a_result_or_a_clear_error():
    odd = [None, 0, 1, -1, 2, 2**70, 1.5, np.inf, "1", [], [[1], [2, 3]], {}, np.zeros(3, int), np.zeros((3, 1, 0))]
    attention = [*in_place_call(), "causal", "scale", "softcap", "local_window_size", "do_rotary", "attention_bias"]
    scatter = {"past": np.zeros((3, 4, 2)), "update": np.ones((3, 1, 2)), "write_indices": [0, 1, 2]}
    calls = [(group_query_attention, in_place_call(), name) for name in (*attention, "threads")]
    calls += [(tensor_scatter, scatter, name) for name in (*scatter, "axis", "mode", "out")]
    refused = 0
    for (function, call, name), value in itertools.product(calls, odd):
        try:
            assert np.isfinite(function(**call | {name: value})[0]).all()
        except MelencError:
            refused += 1
    assert refused > len(calls) * len(odd) / 2


def test_results_keep_their_values_while_memory_is_recycled():
    past = np.zeros((1, 1000, 100), np.float32)
    views = [tensor_scatter(past, np.full((1, 1, 100), n, np.float32))[0, 0, :3] for n in range(9)]
    assert [view[0] for view in views] == list(range(9))
    address = views[-1].ctypes.data
    del views[-1]
    assert address in [x.ctypes.data for x in [tensor_scatter(past, past[:, :1]) for _ in range(4)]]


def test_onnxs_own_scatter_tests():
    node_tests = pytest.importorskip("onnx.backend.test.case.node")
    from onnx.backend.test.case.node import tensorscatter  # noqa: F401  (collect_testcases would build every op's)
    from onnx.helper import get_attribute_value

    cases = [case for case in node_tests._NodeTestCases if case.name.startswith("test_tensorscatter")]
    assert len(cases) >= 3
    for case, precision in itertools.product(cases, ["reference", "accurate"]):
        attributes = {x.name: get_attribute_value(x) for x in case.model.graph.node[0].attribute}
        attributes["mode"] = attributes.get("mode", b"linear").decode()
        ((inputs, (expected,)),) = case.data_sets
        assert np.array_equal(tensor_scatter(*inputs, **attributes, precision=precision), expected)


@pytest.mark.parametrize("mode", ["linear", "circular"])
@pytest.mark.parametrize("axis", [1, 2, 3, -1, -2, -3])
def test_scatter_agrees_with_onnxruntime(axis, mode):
    rng = np.random.default_rng(0)
    past = rng.standard_normal((3, 5, 6, 7), np.float32)
    inputs = [past, rng.standard_normal(past.shape, np.float32).take(range(3), axis), np.array([0, 2, 1])]
    inputs[2] *= 1 if mode == "linear" else 11
    (expected,) = run_node("TensorScatter", inputs, 1, axis=axis, mode=mode)
    for precision in "reference", "accurate":
        assert np.array_equal(tensor_scatter(*inputs, axis, mode, precision=precision), expected)
    for cache in past.copy(), np.asfortranarray(past):
        assert tensor_scatter(cache, *inputs[1:], axis, mode, out=cache) is cache and np.array_equal(cache, expected)


@pytest.mark.parametrize("dtype", [bool, "i1", ">u2", ml_dtypes.bfloat16, "c16", "U3", "M8[s]", "i1,f8", object, "T"])
def test_scatter_takes_any_dtype(dtype):
    with warnings.catch_warnings(action="ignore"):
        past, update = np.zeros((2, 20_000), int).astype(dtype), np.ones((2, 2), int).astype(dtype)
    expected = past.copy()
    expected[0, :2] = expected[1, 7:9] = update[0]
    result = tensor_scatter(past, update, np.uint32([0, 7]), axis=1)
    assert result.dtype == past.dtype and np.array_equal(result, expected) and not np.array_equal(past, expected)


def test_scatter_reads_an_update_that_lies_in_the_cache_first():
    cache = np.arange(12).reshape(2, 6)
    tensor_scatter(cache, cache[::-1, :4], [1, 2], axis=1, out=cache)
    assert cache.tolist() == [[0, 6, 7, 8, 9, 5], [6, 7, 0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"write_indices": [0, 4]}, "do not fit"),
        ({"write_indices": np.uint64([0, 2**64 - 1])}, "do not fit"),
        ({"write_indices": [0, -1], "mode": "circular"}, "negative"),
        ({"write_indices": [0.0, 1.0]}, "whole numbers"),
        ({"update": np.ones((2, 6, 3)), "mode": "circular"}, "the cache holds 5"),
        ({"update": np.ones((2, 2, 4))}, "has shape"),
        ({"update": np.ones((2, 2, 3), np.float32)}, "must be float64"),
        ({"axis": 0}, "other than the first"),
        ({"axis": -3}, "other than the first"),
        ({"mode": "ring"}, "mode"),
        ({"out": np.zeros((2, 4, 3))}, "out has shape"),
    ],
)
def test_a_bad_scatter_leaves_the_cache_untouched(change, cause):
    cache = np.zeros((2, 5, 3))
    with pytest.raises(MelencError, match=cause):
        tensor_scatter(**{"past": cache, "update": np.ones((2, 2, 3)), "out": cache} | change)
    assert not cache.any()
