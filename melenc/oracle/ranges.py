"""How close the values of a model come to the end of fp16's range."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

FP16_LARGEST = float(np.finfo(np.float16).max)
RESIDUAL_STREAM = re.compile(r"stem|layers\.\d+(\.middle)?")  # the taps that a layer norm reads


@dataclass(frozen=True)
class Range:
    name: str
    minimum: float
    maximum: float
    headroom: float  # how many times larger the tap could be and still fit fp16
    square_headroom: float | None  # the same for its squares, where a norm takes its variance


def range_of(name: str, value: np.ndarray) -> Range:
    low, high = float(value.min()), float(value.max())
    peak = max(high, -low)
    headroom = FP16_LARGEST / peak if peak else math.inf
    squares = headroom**2 / FP16_LARGEST if RESIDUAL_STREAM.fullmatch(name) else None
    return Range(name, low, high, headroom, squares)


def range_warnings(ranges: Iterable[Range]) -> list[str]:
    """A warning for the first tap that fp16 cannot hold, and one for the first whose squares it cannot."""
    warnings: dict[str, str] = {}
    for tap in ranges:
        reaches = f"{tap.name} reaches {max(tap.maximum, -tap.minimum):.0f}"
        if tap.headroom < 1:
            warnings.setdefault("value", f"{reaches}, which overflows fp16.")
        elif tap.square_headroom is not None and tap.square_headroom < 1:
            advice = "Take every norm's variance in float32: in fp16 the output stays finite, but wrong."
            warnings.setdefault("square", f"{reaches}, and its square overflows fp16. {advice}")
    return list(warnings.values())
