"""Shapes in which a dimension may depend on the input's length."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Time:
    """The length (T + offset) // divisor, where T is the number of input frames."""

    offset: int = 0
    divisor: int = 1

    def __str__(self) -> str:
        shifted = f"(T{self.offset:+})" if self.offset else "T"
        return shifted if self.divisor == 1 else f"{shifted}//{self.divisor}"


Dimension = int | Time
Shape = tuple[Dimension, ...]


def strided(length: Dimension, offset: int, stride: int) -> Dimension:
    """(length + offset) // stride, which is the output length of any convolution or pooling."""
    if isinstance(length, Time):
        return Time(length.offset + offset * length.divisor, length.divisor * stride)
    return (length + offset) // stride


def concrete(shape: Shape, frames: int = 0) -> tuple[int, ...]:
    """The shape for an input of `frames` frames."""
    return tuple((frames + size.offset) // size.divisor if isinstance(size, Time) else size for size in shape)
