"""A statement's arguments, each checked as it is taken."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from ...engine.errors import MelencError
from ...engine.graph import Node, stored
from ...engine.reference import constant_value
from ...engine.tensor_ops import Sizes, scale
from .syntax import Statement, Type, Value

REQUIRED: Any = object()
LONGEST_SETTING = 4096


class Tensor(NamedTuple):
    node: Node
    element: str


class Arguments:
    def __init__(self, statement: Statement, resolve: Callable[[Value], Tensor | str]) -> None:
        self._values, self._resolve = statement.arguments, resolve
        self.results: list[Type] = [declared for _, declared in statement.results]
        self.unused = set(self._values) - {"name"}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def _take(self, key: str) -> Value:
        if key not in self._values:
            raise MelencError(f"the argument {key} is missing")
        self.unused.discard(key)
        return self._values[key]

    def _tensor(self, key: str, value: Value) -> Tensor:
        if not isinstance(tensor := self._resolve(value), Tensor):
            raise MelencError(f"{key} must be a tensor")
        return tensor

    def _operand(self, key: str, value: Value) -> Node:
        """Arithmetic is done in floats, so narrow integers cannot wrap."""
        node, element = self._tensor(key, value)
        if 0 in node.shape:
            raise MelencError(f"{key} is empty")
        return scale(node, factor=1.0) if node.is_constant and not element.startswith("fp") else node

    def tensor(self, key: str) -> Node:
        return self._operand(key, self._take(key))

    def tensors(self, key: str) -> list[Node]:
        values = self._take(key)
        parts = values if isinstance(values, list) and values else [values]
        return [self._operand(key, part) for part in parts]

    def constant(self, key: str, elements: Collection[str] = ()) -> Node:
        node, element = self._tensor(key, self._take(key))
        if not node.is_constant:
            raise MelencError(f"{key} must be a constant")
        if elements and element not in elements:
            raise MelencError(f"{key} must be {' or '.join(elements)}, not {element}")
        return node

    def element(self, key: str) -> str:
        return self._tensor(key, self._take(key)).element

    def _setting(self, key: str, kinds: str, what: str, length: int | None) -> list[Any]:
        node = self.constant(key)
        if len(node.shape) > 1 or any(size not in range(LONGEST_SETTING) for size in node.shape):
            raise MelencError(f"{key} must be {what}, not a tensor of shape {node.shape}")
        value: np.ndarray = node.attrs["read"]() if node.op is stored else constant_value(node)
        if value.dtype.kind not in kinds or length not in (None, value.size):
            raise MelencError(f"{key} must be {what}, not {value.size} of type {value.dtype}")
        return list(value.reshape(-1).tolist())

    def integers(self, key: str, default: Sizes = REQUIRED, *, length: int | None = None) -> Sizes:
        """With a default, there must be as many as it has, unless it is empty."""
        if default is not REQUIRED:
            if key not in self:
                return default
            length = len(default) or None
        return tuple(self._setting(key, "iu", f"{'some' if length is None else length} whole numbers", length))

    def integer(self, key: str, default: int = REQUIRED) -> int:
        return self.integers(key, length=1)[0] if key in self or default is REQUIRED else default

    def number(self, key: str, default: float) -> float:
        return float(self._setting(key, "fiu", "a number", 1)[0]) if key in self else default

    def flags(self, key: str, length: int) -> list[bool]:
        return self._setting(key, "b", f"{length} booleans", length) if key in self else [False] * length

    def flag(self, key: str) -> bool:
        return self.flags(key, 1)[0]

    def text(self, key: str, default: str = REQUIRED, choices: Collection[str] = ()) -> str:
        value = self._resolve(self._take(key)) if key in self or default is REQUIRED else default
        if not isinstance(value, str):
            raise MelencError(f"{key} must be a string")
        if choices and value not in choices:
            raise MelencError(f"{key} must be one of {', '.join(choices)}, not {value[:40]!r}")
        return value

    def axes(self, key: str, rank: int, default: Sizes = REQUIRED) -> Sizes:
        """Distinct axes, counted from the front."""
        axes = self.integers(key) if key in self or default is REQUIRED else default
        if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) != len(axes):
            raise MelencError(f"{key} must name distinct axes of a tensor of rank {rank}, not {axes[:10]}")
        return tuple(axis % rank for axis in axes)

    def axis(self, key: str, rank: int, default: int = REQUIRED) -> int:
        return self.axes(key, rank, (self.integer(key, default),))[0]


Lower = Callable[[Arguments], Node | list[Node]]  # what a statement's results are, given its arguments
