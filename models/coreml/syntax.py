"""What a `model.mil` says, once parsed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np


class Element(NamedTuple):
    """An element type: what holds it unpacked, its width in a file, and its code in a blob's record."""

    dtype: np.dtype
    bits: int
    code: int | None = None


ELEMENTS = {
    name: Element(np.dtype(dtype), bits, code)
    for name, dtype, bits, code in [
        ("fp16", "<f2", 16, 1),
        ("fp32", "<f4", 32, 2),
        ("uint8", "u1", 8, 3),
        ("int8", "i1", 8, 4),
        ("bf16", ml_dtypes.bfloat16, 16, 5),
        ("int16", "<i2", 16, 6),
        ("uint16", "<u2", 16, 7),
        ("int4", "i1", 4, 8),
        ("uint1", "u1", 1, 9),
        ("uint2", "u1", 2, 10),
        ("uint4", "u1", 4, 11),
        ("uint3", "u1", 3, 12),
        ("uint6", "u1", 6, 13),
        ("int32", "<i4", 32, 14),
        ("uint32", "<u4", 32, 15),
        ("fp64", "<f8", 64, None),
        ("int64", "<i8", 64, None),
        ("uint64", "<u8", 64, None),
        ("bool", "?", 8, None),
    ]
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

    @cached_property
    def types(self) -> dict[str, Type]:
        """Of every variable."""
        return {**self.inputs, **dict(result for statement in self.statements for result in statement.results)}
