"""Rules that gather what a foreign graph spreads over several nodes: norms, biases and parallel products."""

import math

import numpy as np

from . import ops, tensor_ops
from .graph import Node, op, stored
from .reference import constant_value
from .shapes import concrete
from .tensor_ops import matmul, multiply, reshaped

PRODUCTS = ops.linear, ops.conv


def scalar(node: Node) -> float | None:
    """The value of a constant with one element."""
    if not node.is_constant or math.prod(concrete(node.shape)) != 1:
        return None
    return float((node.attrs["read"]() if node.op is stored else constant_value(node)).item())


def _mean_of(node: Node) -> Node | None:
    return node.inputs[0] if node.op is tensor_ops.reduce_mean else None


def _norm_parts(deviation: Node, variance: Node) -> Node | None:
    """deviation / sqrt(variance) as a norm, if they are that of one tensor along the same axes."""
    epsilon = 0.0
    while variance.op is ops.add:
        variance, term = sorted(variance.inputs, key=lambda node: node.is_constant)
        if (value := scalar(term)) is None or len(term.shape) > len(variance.shape):
            return None
        epsilon += value
    squares = _mean_of(variance)
    if squares is None or deviation.op is not tensor_ops.subtract:
        return None
    x, mean = deviation.inputs
    squared = (squares.op, squares.inputs) in ((multiply, (deviation, deviation)), (tensor_ops.square, (deviation,)))
    if not squared or _mean_of(mean) is not x or mean.attrs != variance.attrs:
        return None
    return tensor_ops.normalize(x, axes=mean.attrs["axes"], epsilon=epsilon)


def spelt_out_norm(node: Node) -> Node | None:
    """(x - mean(x)) · rsqrt(mean((x - mean(x))²) + ε), or the same with a division by the square root."""
    if node.op is tensor_ops.divide and node.inputs[1].op is tensor_ops.sqrt:
        return _norm_parts(node.inputs[0], node.inputs[1].inputs[0])
    if node.op is multiply:
        for deviation, root in node.inputs, node.inputs[::-1]:
            if root.op is tensor_ops.rsqrt:
                return _norm_parts(deviation, root.inputs[0])
    return None


def _absorb_vector(node: Node, x: Node, vector: Node) -> Node | None:
    """A constant for each channel goes into the gain, shift or bias before it."""
    if not vector.is_constant or vector.shape != x.shape[1:] or x.op not in (ops.layer_norm, *PRODUCTS):
        return None
    source, gain, shift = x.inputs
    if node.op is ops.add:
        return x.op(source, gain, ops.add(shift, vector), **x.attrs)
    if node.op is multiply and x.op is ops.layer_norm:
        return x.op(source, multiply(gain, vector), multiply(shift, vector), **x.attrs)
    return None


@op(ops.broadcast, rearranges=True)
def add_weights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """In float32, which is all that kernels keep, at half the memory traffic of `add`."""
    return np.asarray(np.add(x, y, dtype=np.float32))


def _composed(outer: Node) -> Node | None:
    """A linear layer on a product's result, as one product."""
    if outer.op is not ops.linear or outer.inputs[0].op not in PRODUCTS:
        return None
    inner, up, up_bias = outer.inputs
    x, down, down_bias = inner.inputs
    (out, rank), taps = concrete(up.shape), concrete(down.shape)[1:]
    weight = reshaped(matmul(up, reshaped(down, rank, math.prod(taps))), out, *taps)
    bias = ops.add(reshaped(matmul(up, reshaped(down_bias, rank, 1)), out), up_bias)
    return inner.op(x, weight, bias, **inner.attrs)


def _merge_products(node: Node, first: Node, second: Node) -> Node | None:
    """The sum of two products of one input, either of which may be a low-rank pair, is one product."""
    if node.op is not ops.add or first.op not in PRODUCTS or second.op not in PRODUCTS:
        return None
    other = second if second.inputs[0] is first.inputs[0] else _composed(second)
    if other is None or (other.inputs[0], other.attrs) != (first.inputs[0], first.attrs):
        return None
    (x, weight, bias), (_, other_weight, other_bias) = first.inputs, other.inputs
    if weight.shape != other_weight.shape:
        return None
    return first.op(x, add_weights(weight, other_weight), ops.add(bias, other_bias), **first.attrs)


def folded(node: Node) -> Node:
    """An elementwise op on (frames, channels) sequences, merged into the node before it if it can be."""
    if len(node.inputs) == 2:
        for x, y in node.inputs, node.inputs[::-1]:
            if merged := _absorb_vector(node, x, y) or _merge_products(node, x, y):
                return merged
            if node.op is ops.add and y.is_constant and len(x.shape) == 2 and x.shape == y.shape:
                return ops.add_positions(x, y)
    return node
