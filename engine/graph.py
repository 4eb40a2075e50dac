"""The intermediate representation: immutable nodes, each an op applied to earlier nodes."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from .errors import MelencError
from .lazy import lazy
from .shapes import Shape, Time


@dataclass(frozen=True, eq=False)
class Op:
    """An operation, defined once: `evaluate(*arrays, **attrs)` is its meaning, `infer(*shapes, **attrs)` its shape."""

    name: str
    evaluate: Callable[..., np.ndarray]
    infer: Callable[..., Shape]
    rearranges: bool = False  # it only moves or decodes values, so it takes them in any dtype

    def __call__(self, *inputs: "Node", **attrs: Any) -> "Node":
        return Node(self, inputs, attrs, self.infer(*(node.shape for node in inputs), **attrs))


def op(infer: Callable[..., Shape], *, rearranges: bool = False) -> Callable[[Callable[..., np.ndarray]], Op]:
    """Turn a NumPy function into an op with the given shape rule."""
    return lambda evaluate: Op(evaluate.__name__.rstrip("_"), evaluate, infer, rearranges)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A value in a graph. Nodes compare by identity."""

    op: Op
    inputs: tuple["Node", ...]
    attrs: Mapping[str, Any]
    shape: Shape
    is_constant: bool = field(init=False)

    def __post_init__(self) -> None:
        constant = self.op is not placeholder and all(node.is_constant for node in self.inputs)
        object.__setattr__(self, "is_constant", constant)

    def __repr__(self) -> str:
        return f"{self.op.name}[{', '.join(map(str, self.shape))}]"


@op(lambda name, shape: shape)
def placeholder(name: str, shape: Shape) -> np.ndarray:
    """A graph input."""
    raise MelencError(f"the input {name!r} was not given")


@op(lambda name, shape, read: shape, rearranges=True)
def stored(name: str, shape: Shape, read: Callable[[], np.ndarray]) -> np.ndarray:
    """A constant that is read when needed and not kept, so that a graph weighs nothing."""
    return read()


def constant(value: np.ndarray, name: str = "") -> Node:
    return stored(name=name, shape=value.shape, read=lambda: value)


def in_order(outputs: Iterable[Node], known: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """The nodes that the outputs need, each after its inputs. The inputs of a `known` node are not needed."""
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, inputs_done = stack.pop()
        if inputs_done:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not known(node):
                stack.extend((source, False) for source in reversed(node.inputs))


def fingerprint(node: Node) -> Hashable:
    """Equal for constants made in the same way from the same stored values, as two plans of one model make them."""
    places = {part: place for place, part in enumerate(in_order([node]))}
    return tuple(
        (part.op, *sorted(part.attrs.items()), *(places[source] for source in part.inputs)) if part.inputs else part
        for part in places
    )


@dataclass(frozen=True, eq=False)
class Graph:
    outputs: Mapping[str, Node]
    named: Mapping[str, Node] = field(default_factory=dict)  # every value that can be asked for

    @lazy
    def nodes(self) -> tuple[Node, ...]:
        return tuple(in_order(self.outputs.values()))

    @lazy
    def inputs(self) -> dict[str, Node]:
        return {node.attrs["name"]: node for node in self.nodes if node.op is placeholder}

    @lazy
    def uses(self) -> Counter[Node]:
        """How often each node is read, by other nodes or as an output."""
        return Counter([*self.outputs.values(), *(source for node in self.nodes for source in node.inputs)])

    def select(self, names: Iterable[str]) -> "Graph":
        """The graph whose outputs are these named values. It stops at the last of them."""
        return replace(self, outputs={name: self.named[name] for name in names})

    def frames_of(self, feeds: Mapping[str, np.ndarray]) -> int:
        """The value of T for these inputs, whose shapes are checked: kernels rely on it."""
        lengths = set()
        for name, node in self.inputs.items():
            if name not in feeds:
                raise MelencError(f"the input {name!r} was not given")
            given = feeds[name].shape
            pairs = list(zip(node.shape, given, strict=False))
            if len(given) != len(node.shape) or any(size not in (Time(), actual) for size, actual in pairs):
                raise MelencError(f"the input {name!r} has shape {given}, not ({', '.join(map(str, node.shape))})")
            lengths |= {actual for size, actual in pairs if size == Time()}
        if len(lengths) > 1:
            raise MelencError(f"the inputs differ in length: {sorted(lengths)}")
        return max(lengths, default=0)
