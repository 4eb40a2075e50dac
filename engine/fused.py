"""The ops that rewrites make and kernels run. Their meaning is composed from that of the plain ops."""

from typing import Any, NamedTuple

import numpy as np

from . import ops
from .graph import Node, op
from .masks import Mask
from .shapes import Shape, concrete


def _dense_shape(x: Shape, weight: Shape, bias: Shape, *extras: Shape, **attrs: Any) -> Shape:
    if len(weight) == 2:
        return ops.linear.infer(x, weight, bias)
    return ops.conv.infer(x, weight, bias, attrs["stride"], attrs["padding"])


@op(_dense_shape)
def dense(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    *extras: np.ndarray,
    stride: int,
    padding: tuple[int, int],
    epsilon: float | None,
    gelu: bool,
    add: bool,
) -> np.ndarray:
    """Layer norm, a linear layer or convolution, GELU, a residual: all but the product are optional."""
    if epsilon is not None:
        x = ops.layer_norm.evaluate(x, extras[0], extras[1], epsilon)
    y = (
        ops.linear.evaluate(x, weight, bias)
        if weight.ndim == 2
        else ops.conv.evaluate(x, weight, bias, stride, padding)
    )
    if gelu:
        y = ops.gelu.evaluate(y)
    return ops.add_positions.evaluate(y, extras[-1]) if add else y


class Norm(NamedTuple):
    gain: Node
    shift: Node
    epsilon: float


class Dense(NamedTuple):
    """A `dense` node with its parts named."""

    x: Node
    weight: Node
    bias: Node
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    norm: Norm | None = None
    gelu: bool = False
    residual: Node | None = None  # it may have more rows than the result, as a position table does

    @staticmethod
    def of(node: Node) -> "Dense":
        x, weight, bias, *extras = node.inputs
        attrs = node.attrs
        norm = None if attrs["epsilon"] is None else Norm(extras[0], extras[1], attrs["epsilon"])
        residual = extras[-1] if attrs["add"] else None
        return Dense(x, weight, bias, attrs["stride"], attrs["padding"], norm, attrs["gelu"], residual)

    @property
    def is_linear(self) -> bool:
        return len(self.weight.shape) == 2

    def node(self) -> Node:
        extras = [*(self.norm[:2] if self.norm else ()), *([self.residual] if self.residual else ())]
        return dense(
            self.x,
            self.weight,
            self.bias,
            *extras,
            stride=self.stride,
            padding=self.padding,
            epsilon=self.norm.epsilon if self.norm else None,
            gelu=self.gelu,
            add=self.residual is not None,
        )


def head_size(attention: Node) -> int:
    return concrete(attention.shape)[1] // int(attention.attrs["heads"])


@op(lambda qkv, **attrs: (qkv[0], concrete(qkv)[1] // 3))
def packed_attention(qkv: np.ndarray, heads: int, scale: float, mask: Mask | None = None) -> np.ndarray:
    """Attention on [queries | keys | values]."""
    return ops.attention.evaluate(*np.split(qkv, 3, axis=1), heads, scale, mask)
