"""A parsed function as a graph, statement by statement, under the file's own names."""

import math
from collections.abc import Mapping

from ...engine import tensor_ops
from ...engine.errors import MelencError
from ...engine.graph import Graph, Node, constant, in_order, placeholder, stored
from ...engine.shapes import concrete
from .arguments import Arguments, Tensor
from .blobs import Blobs
from .mil_ops import MIL_OPS
from .parser import MOST_ELEMENTS
from .syntax import ELEMENTS, Blob, Function, Inline, Statement, Type, Value, Variable

LONGEST_MESSAGE = 1000
MOST_WEIGHTS, MOST_ALIVE = 2**34, 2**30  # elements: of all constants, and of the values that a run holds at once


def check_interface(function: Function) -> None:
    for name, declared in function.inputs.items():
        _check_type(name, declared)
        if 0 in declared.shape:
            raise MelencError(f"{name} is empty")
    if "FlexibleShapeInformation" in function.attributes:
        raise MelencError(f"{', '.join(function.inputs)} has a flexible shape, which is not supported")
    if not function.outputs:
        raise MelencError("the function has no outputs")


def _check_type(name: str, declared: Type) -> None:
    if declared.is_flexible:
        raise MelencError(f"{name} has a flexible shape, which is not supported")
    if declared.element not in ELEMENTS:
        raise MelencError(f"{name} is a {declared.element}, which is not supported")


def _size(node: Node) -> int:
    return math.prod(concrete(node.shape))


def _largest_array(node: Node) -> int:
    if node.op is not tensor_ops.convolve:
        return _size(node)
    x, weight = node.inputs
    lengths = (n + sum(pad) for n, pad in zip(concrete(x.shape)[2:], node.attrs["padding"], strict=True))
    windows = _size(node) // concrete(weight.shape)[0] * math.prod(concrete(weight.shape)[1:])
    return max(_size(node), math.prod([*concrete(x.shape)[:2], *lengths]), windows)


def _check_memory(graph: Graph) -> None:
    readers, alive = graph.uses.copy(), 0
    for node in graph.nodes:
        alive += _size(node)
        if alive > MOST_ALIVE:
            raise MelencError(f"a run would hold more than {MOST_ALIVE:,} elements at once")
        for source in node.inputs:
            readers[source] -= 1
            alive -= 0 if readers[source] else _size(source)


class _Lowering:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs, self._name, self._weights = blobs, "", 0
        self._inline: dict[int, Tensor] = {}  # by the id of the literal, which equal ones share
        self._checked: set[Node] = set()
        self.variables: dict[str, Tensor | str] = {}

    def define(self, name: str, value: Tensor | str) -> None:
        if name in self.variables:
            raise MelencError(f"{name} is defined twice")
        self.variables[name] = value

    def resolve(self, value: Value) -> Tensor | str:
        if isinstance(value, Variable):
            if value.name not in self.variables:
                raise MelencError(f"{value.name} is not defined")
            return self.variables[value.name]
        if isinstance(value, Inline):
            if id(value) not in self._inline:
                self._inline[id(value)] = Tensor(constant(value.array, self._name), value.type.element)
            return self._inline[id(value)]
        if isinstance(value, Blob):
            node = stored(name=self._name, shape=value.type.shape, read=self._blobs.reader(value))
            return Tensor(node, value.type.element)
        if not isinstance(value, str):
            raise MelencError("an argument is neither a tensor nor a string")
        return value

    def run(self, statement: Statement) -> None:
        op, results = statement.op, statement.results
        if op != "const" and op not in MIL_OPS:
            raise MelencError("this op is not supported")
        if not results:
            raise MelencError("there is no result")
        self._name, arguments = results[0][0], Arguments(statement, self.resolve)
        if op == "const" and len(results) == 1 and results[0][1] == Type("string"):
            return self.define(self._name, arguments.text("val"))
        for name, declared in results:
            _check_type(name, declared)
        made = arguments.constant("val", [results[0][1].element]) if op == "const" else MIL_OPS[op](arguments)
        nodes = made if isinstance(made, list) else [made]
        if arguments.unused:
            raise MelencError(f"the argument {min(arguments.unused)} is not supported")
        if len(nodes) != len(results):
            raise MelencError(f"{len(results)} results are declared, not {len(nodes)}")
        for (name, declared), node in zip(results, nodes, strict=True):
            if node.shape != declared.shape:
                raise MelencError(f"{name} is declared with shape {declared.shape}, but has {node.shape[:10]}")
            if 0 in node.shape and not node.is_constant:
                raise MelencError(f"{name} is empty")
            is_exact = declared.is_float or op.startswith("const")
            self.define(name, Tensor(node if is_exact else tensor_ops.truncate(node), declared.element))
        self._check_sizes(nodes)

    def _check_sizes(self, results: list[Node]) -> None:
        if self._checked.issuperset(results):
            return
        for node in in_order(results, self._checked.__contains__):
            if node in self._checked:
                continue
            self._checked.add(node)
            if _largest_array(node) > MOST_ELEMENTS:
                raise MelencError(f"it needs an array of more than {MOST_ELEMENTS:,} elements")
            self._weights += _size(node) if node.is_constant and node in results else 0
        if self._weights > MOST_WEIGHTS:
            raise MelencError(f"the constants have more than {MOST_WEIGHTS:,} elements in all")


def lower(function: Function, blobs: Blobs, inputs: Mapping[str, Node] | None = None) -> Graph:
    """The function's graph, whose named values are its variables. `inputs` may stand in for its placeholders."""
    lowering = _Lowering(blobs)
    for name, declared in function.inputs.items():
        node = inputs[name] if inputs else placeholder(name=name, shape=declared.shape)
        lowering.define(name, Tensor(node, declared.element))
    for statement in function.statements:
        try:
            lowering.run(statement)
        except (MelencError, OSError) as error:
            raise MelencError(f"line {statement.line}, {statement.op}: {error}"[:LONGEST_MESSAGE]) from None
    named = {name: value.node for name, value in lowering.variables.items() if isinstance(value, Tensor)}
    if missing := [name for name in function.outputs if name not in named]:
        raise MelencError(f"the output {missing[0]} is not a tensor of the function")
    graph = Graph({name: named[name] for name in function.outputs}, named)
    _check_memory(graph)
    return graph
