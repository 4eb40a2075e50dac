"""What a `model.mil` says, once parsed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...engine.lazy import lazy
from ..tensors import numpy_dtype


class Element(NamedTuple):
    """An element type: what holds it unpacked, its width in a file, and its code in a blob's record."""

    unpacked: str
    bits: int
    code: int | None = None

    @property
    def dtype(self) -> np.dtype:
        return numpy_dtype(self.unpacked)


ELEMENTS = {
    "fp16": Element("<f2", 16, 1),
    "fp32": Element("<f4", 32, 2),
    "uint8": Element("u1", 8, 3),
    "int8": Element("i1", 8, 4),
    "bf16": Element("bfloat16", 16, 5),
    "int16": Element("<i2", 16, 6),
    "uint16": Element("<u2", 16, 7),
    "int4": Element("i1", 4, 8),
    "uint1": Element("u1", 1, 9),
    "uint2": Element("u1", 2, 10),
    "uint4": Element("u1", 4, 11),
    "uint3": Element("u1", 3, 12),
    "uint6": Element("u1", 6, 13),
    "int32": Element("<i4", 32, 14),
    "uint32": Element("<u4", 32, 15),
    "fp64": Element("<f8", 64),
    "int64": Element("<i8", 64),
    "uint64": Element("<u8", 64),
    "bool": Element("?", 8),
}


class Type(NamedTuple):
    """A tensor's or scalar's element and shape, or for the rest just a word: state, list, dict, tuple."""

    element: str
    shape: tuple[int, ...] = ()
    is_flexible: bool = False  # a dimension is `?`, which `shape` holds as 1

    def __str__(self) -> str:
        return f"{self.element} {self.shape}"

    @property
    def is_float(self) -> bool:
        return self.element.startswith(("fp", "bf"))


class Blob(NamedTuple):
    type: Type
    path: str
    offset: int

    @property
    def bytes(self) -> int:
        return -(-math.prod(self.type.shape) * ELEMENTS[self.type.element].bits // 8)


class Inline(NamedTuple):
    type: Type
    array: np.ndarray


class Variable(NamedTuple):
    name: str


Value = Variable | Blob | Inline | str | list["Value"] | None  # None: a literal that is no tensor, such as a dict


class Statement(NamedTuple):
    op: str
    results: list[tuple[str, Type]]
    arguments: Mapping[str, Value]  # from the parentheses and from the square brackets
    line: int


@dataclass(frozen=True)
class Function:
    inputs: Mapping[str, Type]
    attributes: Mapping[str, Value]
    statements: list[Statement]
    outputs: list[str]

    @lazy
    def types(self) -> dict[str, Type]:
        """Of every variable."""
        return {**self.inputs, **dict(result for statement in self.statements for result in statement.results)}
