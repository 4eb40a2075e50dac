"""From general tensor ops to an encoder's: sequences become (frames, channels), and layout changes disappear.

One sweep describes each value as a view of a lifted node, or as attention scores. Each also gets an equal node in its
own layout, for readers that match no pattern: so whatever is not recognised still computes what it says.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import ops, tensor_ops
from .attention_patterns import Scores, attended
from .errors import MelencError
from .folding import folded, scalar, spelt_out_norm
from .graph import Graph, Node, Op, constant, placeholder
from .shapes import Time, concrete
from .tensor_ops import reshaped
from .views import View, inverse, last_two_swapped, moved_last, transposed


def _is_elementwise(op: Op) -> bool:
    return op.infer is ops.broadcast or op in (ops.gelu, tensor_ops.scale)


def _filled(size: int, value: float) -> Node:
    return constant(np.broadcast_to(np.float32(value), size))


class Lifting:
    """`equal[node]` has the value of a node of the graph, and `forms[node]` says what it is in lifted terms."""

    def __init__(self, graph: Graph) -> None:
        self.equal: dict[Node, Node] = {}
        self.forms: dict[Node, View | Scores] = {}
        self._made: dict[Any, Node] = {}
        for node in graph.nodes:
            if node.is_constant:
                self.equal[node] = node
                continue
            form = self._form(spelt_out_norm(node) or node)
            equal = form.whole() if isinstance(form, View) else None
            if equal is None:
                inputs = tuple([self.equal[source] for source in node.inputs])
                equal = Node(node.op, inputs, node.attrs, node.shape) if inputs else node
            self.equal[node], self.forms[node] = equal, form or View.of(equal)
        self.graph = Graph({name: self.equal[node] for name, node in graph.outputs.items()})

    def _make(self, op: Op, *inputs: Node, **attrs: Any) -> Node:
        """One node for all who ask for it, so that the heads and chunks of an attention meet again."""
        key = op, inputs, *attrs.items()
        if key not in self._made:
            self._made[key] = op(*inputs, **attrs)
        return self._made[key]

    def _form(self, node: Node) -> View | Scores | None:
        forms = [self.forms.get(source) for source in node.inputs]
        first, views = next(iter(forms), None), [form for form in forms if isinstance(form, View)]
        if node.op is ops.transpose and first:
            return first.transposed(node.attrs["axes"])
        if node.op is tensor_ops.slice_ and views:
            return views[0].sliced(node.attrs["ranges"])
        if node.op is tensor_ops.reshape and views:
            return views[0].reshaped(node.attrs["shape"])
        if node.op is ops.concat and len(views) == len(forms):
            return View.joined(views, node.attrs["axis"])
        if node.op is tensor_ops.softmax and isinstance(first, Scores):
            return first.softmax(node.attrs["axis"])
        if node.op is tensor_ops.matmul:
            if not (first and forms[1]):
                return self._linear(node)
            return Scores.of(*views) if len(views) == 2 else attended(first, forms[1], self._make)
        if node.op is tensor_ops.convolve:
            return self._conv(node)
        if node.op is tensor_ops.normalize:
            return self._norm(node)
        return self._elementwise(node) if _is_elementwise(node.op) else None

    def rows(self, node: Node, axis: int) -> Node:
        """The value as a matrix whose columns are one of its axes."""
        shape, order, form = concrete(node.shape), moved_last(axis, len(node.shape)), self.forms.get(node)
        matrix = math.prod(shape) // shape[axis], shape[axis]
        if isinstance(form, View) and form.transposed(order).reshaped(matrix) == View.of(form.base):
            return form.base
        return self._make(tensor_ops.reshape, self._make(ops.transpose, self.equal[node], axes=order), shape=matrix)

    @staticmethod
    def _from_rows(rows: Node, node: Node, axis: int) -> View:
        """The opposite of `rows`: a matrix as the value of the node."""
        shape, order = concrete(node.shape), moved_last(axis, len(node.shape))
        return View.of(rows, tuple(shape[other] for other in order)).transposed(inverse(order))

    def _product(self, node: Node, x: Node, axis: int, weight: Node, **geometry: Any) -> View:
        product, bias = ops.conv if geometry else ops.linear, _filled(concrete(weight.shape)[0], 0)
        return self._from_rows(product(self.rows(x, axis), weight, bias, **geometry), node, axis)

    def _linear(self, node: Node) -> View | None:
        x, y = node.inputs
        if y.is_constant and len(y.shape) == 2:
            return self._product(node, x, len(x.shape) - 1, transposed(y, last_two_swapped(2)))
        if x.is_constant and len(x.shape) == 2:
            return self._product(node, y, len(y.shape) - 2, x)
        return None

    def _conv(self, node: Node) -> View | None:
        x, weight = node.inputs
        out, channels, *taps = concrete(weight.shape)
        strides, padding = node.attrs["strides"], node.attrs["padding"]
        if not weight.is_constant or node.attrs["groups"] != 1:
            return None
        if math.prod(taps) == 1 and x.shape[2:] == node.shape[2:] and not any(map(any, padding)):
            return self._product(node, x, 1, reshaped(weight, out, channels))
        is_sequence = {x.shape[0], *x.shape[2:-1]} == {1} and not any(map(any, padding[:-1]))
        if not is_sequence or node.attrs["dilations"][-1] != 1:
            return None
        weight = transposed(reshaped(weight, out, channels, taps[-1]), last_two_swapped(3))
        return self._product(node, x, 1, weight, stride=strides[-1], padding=padding[-1])

    def _norm(self, node: Node) -> View | None:
        axes = [axis for axis in node.attrs["axes"] if node.shape[axis] != 1]
        if len(axes) != 1:
            return None
        x, width = self.rows(node.inputs[0], axes[0]), concrete(node.shape)[axes[0]]
        norm = ops.layer_norm(x, _filled(width, 1), _filled(width, 0), epsilon=node.attrs["epsilon"])
        return self._from_rows(norm, node, axes[0])

    def _elementwise(self, node: Node) -> View | Scores | None:
        x, *others = sorted(node.inputs, key=lambda source: source.is_constant)
        form = self.forms[x]
        if x.shape != node.shape:
            return None
        if (factor := _factor(node, x, *others)) is not None:
            if isinstance(form, Scores):
                return form.scaled(factor)
            return form._replace(base=self._make(tensor_ops.scale, form.base, factor=factor))
        if isinstance(form, Scores) or not (order := form.matrix_order()):
            return None
        inputs = []
        for source in node.inputs:
            other = self.forms.get(source)
            if other is None:
                inputs.append(_constant_like(source, order))
            elif isinstance(other, View) and other[1:] == form[1:] and other.base.shape == form.base.shape:
                inputs.append(other.base)
            else:
                return None
        return form._replace(base=folded(node.op(*inputs, **node.attrs)))


def _factor(node: Node, x: Node, other: Node | None = None) -> float | None:
    """The number by which the node multiplies x, if that is all it does."""
    if other and node.op is tensor_ops.multiply:
        return scalar(other)
    if other and node.op is tensor_ops.divide and x is node.inputs[0] and (divisor := scalar(other)):
        return 1 / divisor
    return None


def _constant_like(value: Node, order: tuple[int, ...]) -> Node:
    """A constant that broadcasts against a view, laid out to broadcast against the view's base."""
    shape = (1,) * (len(order) - len(value.shape)) + concrete(value.shape)
    frames, channels = shape[order[0]], shape[order[1]]
    if frames == 1:
        return reshaped(value, channels)
    return reshaped(transposed(reshaped(value, *shape), order), frames, channels)


def _runs_at_any_length(node: Node) -> bool:
    if node.op is ops.conv:  # no input is then too short for it
        return bool(sum(node.attrs["padding"]) >= concrete(node.inputs[1].shape)[1] - 1)
    return _is_elementwise(node.op) or node.op in (ops.linear, ops.layer_norm, ops.attention, ops.add_positions)


def with_symbolic_time(graph: Graph) -> Graph | None:
    """The same graph for inputs of any number of rows, unless some node depends on the length that it has."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.is_constant:
            new[node] = node
        elif node.op is placeholder:
            new[node] = placeholder(name=node.attrs["name"], shape=(Time(), *node.shape[1:]))
        elif not _runs_at_any_length(node):
            return None
        else:
            try:
                new[node] = node.op(*(new[source] for source in node.inputs), **node.attrs)
            except MelencError:  # its inputs agree in shape at this length only
                return None

    def renewed(nodes: Mapping[str, Node]) -> dict[str, Node]:
        return {name: new[node] for name, node in nodes.items()}

    return Graph(renewed(graph.outputs), renewed(graph.named))
