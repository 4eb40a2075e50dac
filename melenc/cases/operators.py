"""ONNX's operators in terms of melenc's.

Each function takes a `Backend`, the operator's inputs in order, and its attributes by name. It returns a call that
gives the outputs, so that a benchmark times that alone. What a signature lacks is unsupported.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..engine import ops, tensor_ops
from ..engine.errors import MelencError
from ..engine.graph import Graph, Node, constant, placeholder
from ..engine.plan import OPS_WITH_KERNELS
from ..engine.reference import Reference
from ..engine.shapes import concrete
from ..ops import group_query_attention, tensor_scatter
from ..ops.arguments import counts, shaped
from .fields import MOST_VALUES, Unsupported, field

Call = Callable[[], Sequence[np.ndarray]]
Absent = np.ndarray | None
GELU_WIDTH = 64


class Backend(NamedTuple):
    precision: str  # "reference", or "accurate" for the kernels in float32
    threads: int


def _number(name: str, value: Any, kind: type = int) -> Any:
    return field({name: value}, name, kind)


def _axis(axis: Any, x: np.ndarray) -> int:
    if not -x.ndim <= _number("axis", axis) < x.ndim:
        raise MelencError(f"axis {axis} is not one of {x.ndim} axes")
    return int(axis % x.ndim)


def _graph(backend: Backend, x: np.ndarray, build: Callable[[Node], Node]) -> Callable[[np.ndarray], np.ndarray]:
    """A function of arrays like `x` that runs a graph on the backend."""
    if x.dtype.kind != "f" or x.size == 0:
        raise Unsupported("inputs that are empty or not floats")
    outputs = {"y": build(placeholder(name="x", shape=x.shape))}
    graph = Graph(outputs, outputs)
    if any(math.prod(concrete(node.shape)) > MOST_VALUES for node in graph.nodes):
        raise MelencError(f"the result would have more than the limit of {MOST_VALUES} values")
    run = Reference(graph, backend.threads).run if backend.precision == "reference" else _kernels(graph, backend)
    return lambda value: run({"x": value}, ("y",))["y"].astype(x.dtype, copy=False)


def _kernels(graph: Graph, backend: Backend) -> Callable[..., dict[str, np.ndarray]]:
    from ..engine.cpu.policy import FLOAT32
    from ..engine.cpu.runtime import CpuRuntime

    runtime = CpuRuntime(graph, lambda site, centring: FLOAT32, backend.threads)
    for step in runtime.plan(("y",), None).steps:
        if step.node.op not in OPS_WITH_KERNELS:
            raise Unsupported(f"no kernel for {step.node.op.name}")
    return runtime.run


def _as_rows(backend: Backend, x: np.ndarray, width: int, build: Callable[[Node], Node]) -> Call:
    """A graph that keeps its input's shape, on `x` cut into rows. Zeros fill the last one."""
    rows = np.pad(x.ravel(), (0, -x.size % max(width, 1))).reshape(-1, max(width, 1))
    run = _graph(backend, rows, build)
    return lambda: [run(rows).ravel()[: x.size].reshape(x.shape)]


def gelu(backend: Backend, x: np.ndarray, *, approximate: Any = "none") -> Call:
    """The kernels have GELU only as the last step of a product, so for them it follows one with the identity."""
    if approximate not in ("none", "tanh"):
        raise MelencError(f"approximate must be 'none' or 'tanh', not {approximate!r:.40}")
    function = ops.gelu if approximate == "none" else tensor_ops.gelu_tanh
    if backend.precision == "reference":
        return _as_rows(backend, x, GELU_WIDTH, function)
    identity, zeros = constant(np.eye(GELU_WIDTH)), constant(np.zeros(GELU_WIDTH))
    return _as_rows(backend, x, GELU_WIDTH, lambda rows: function(ops.linear(rows, identity, zeros)))


def layer_normalization(
    backend: Backend, x: np.ndarray, scale: np.ndarray, b: Absent = None, *, axis: Any = -1, epsilon: Any = 1e-5
) -> Call:
    shape, epsilon = x.shape[_axis(axis, x) :], _number("epsilon", epsilon, float)
    parameters = scale, np.zeros_like(scale) if b is None else b
    if any(parameter.shape != shape for parameter in parameters):
        raise Unsupported("a scale or bias that broadcasts")
    gain, shift = (constant(parameter.ravel()) for parameter in parameters)
    return _as_rows(backend, x, math.prod(shape), lambda rows: ops.layer_norm(rows, gain, shift, epsilon=epsilon))


def conv(
    backend: Backend,
    x: np.ndarray,
    w: np.ndarray,
    b: Absent = None,
    *,
    kernel_shape: Any = None,
    strides: Any = (1,),
    pads: Any = (0, 0),
    dilations: Any = None,
    group: Any = 1,
    auto_pad: Any = "NOTSET",
) -> Call:
    if x.ndim != 3 or not x.size or dilations not in (None, [1]) or (group, auto_pad) != (1, "NOTSET"):
        raise Unsupported("convolutions other than plain ones in one dimension")
    if shaped(w, "W", x.dtype, (None, x.shape[1], None)).size == 0 or kernel_shape not in (None, [w.shape[2]]):
        raise MelencError(f"W has shape {w.shape}, which is empty or not the kernel_shape")
    (stride,), padding = counts(strides, "strides", 1), tuple(counts(pads, "pads", 2))
    padded = x.shape[2] + sum(padding)
    if not w.shape[2] <= padded <= MOST_VALUES // x.shape[1] or stride > MOST_VALUES:
        raise MelencError(f"{w.shape[2]} taps at a stride of {stride} do not fit a padded length of {padded}")
    weight, bias = constant(w.swapaxes(1, 2)), constant(np.zeros(len(w)) if b is None else b)
    run = _graph(backend, x[0].T, lambda rows: ops.conv(rows, weight, bias, stride=stride, padding=padding))
    return lambda: [np.stack([run(one.T).T for one in x])]


def softmax(backend: Backend, x: np.ndarray, *, axis: Any = -1) -> Call:
    run = _graph(backend, x, partial(tensor_ops.softmax, axis=_axis(axis, x)))
    return lambda: [run(x)]


def scatter(
    backend: Backend, past: Any, update: Any, write_indices: Any = None, *, axis: Any = -2, mode: Any = "linear"
) -> Call:
    return lambda: [tensor_scatter(past, update, write_indices, axis, mode, **backend._asdict())]


def grouped_attention(
    backend: Backend,
    query: np.ndarray,
    key: Absent = None,
    value: Absent = None,
    past_key: Absent = None,
    past_value: Absent = None,
    seqlens_k: Absent = None,
    total_sequence_length: Absent = None,
    cos_cache: Absent = None,
    sin_cache: Absent = None,
    position_ids: Absent = None,
    attention_bias: Absent = None,
    **attributes: Any,
) -> Call:
    if position_ids is not None:
        raise Unsupported("the input position_ids")
    inputs = query, key, value, past_key, past_value, seqlens_k, total_sequence_length, cos_cache, sin_cache
    attributes |= {"attention_bias": attention_bias, **backend._asdict()}
    return lambda: group_query_attention(*inputs, **attributes)


def multi_head_attention(
    backend: Backend,
    query: np.ndarray,
    key: Absent = None,
    value: Absent = None,
    bias: Absent = None,
    key_padding_mask: Absent = None,
    attention_bias: Absent = None,
    past_key: Absent = None,
    past_value: Absent = None,
    *,
    num_heads: Any,
    scale: Any = None,
    unidirectional: Any = 0,
    outputs: int,
) -> Call:
    """Grouped-query attention in which each group is one head."""
    if key is None or value is None or key_padding_mask is not None or key.shape[-1:] != value.shape[-1:]:
        raise Unsupported("packed inputs, a key padding mask, or values of another width")
    if key.ndim == value.ndim == 4 and bias is None:  # laid out like a cache
        key, value = (x.swapaxes(1, 2).reshape(len(x), x.shape[2], x.shape[1] * x.shape[3]) for x in (key, value))
    width = shaped(query, "query", None, (None, None, None)).shape[2]
    key, value = (shaped(x, "key or value", query.dtype, (None, None, width)) for x in (key, value))
    if bias is not None:
        bias = shaped(bias, "bias", query.dtype, (3 * width,)).reshape(3, width)
        query, key, value = query + bias[0], key + bias[1], value + bias[2]
    if outputs == 1 and past_key is not None:  # ONNX Runtime Web reads the past only if the present is asked for
        past_key = past_value = None
        if attention_bias is not None:
            attention_bias = np.atleast_1d(attention_bias)[..., -key.shape[1] :]
    attributes = {"num_heads": num_heads, "kv_num_heads": num_heads, "scale": scale, "causal": unidirectional}
    return grouped_attention(
        backend, query, key, value, past_key, past_value, attention_bias=attention_bias, **attributes
    )
