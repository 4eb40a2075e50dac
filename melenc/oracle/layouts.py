"""How the numbers and the axes of a backend's array are to be read."""

import math
from typing import Any

import numpy as np

from ..arrays import as_array
from ..engine.errors import MelencError

LAYOUTS = ("frames-first", "channels-first")


def numbers(value: Any, what: str) -> tuple[np.ndarray, str]:
    """A value as a float32 or float64 array, and the name of the type that it came in."""
    import ml_dtypes

    if hasattr(value, "detach"):  # a PyTorch tensor, on any device
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy(), "bfloat16"
    array = as_array(value, what)
    if array.dtype == "V2":  # what np.save makes of bfloat16
        array = array.view(ml_dtypes.bfloat16)
    if array.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise MelencError(f"{what} must be float16, bfloat16, float32 or float64, not {array.dtype}")
    return np.asarray(array, np.float64 if array.itemsize == 8 else np.float32), array.dtype.name


def arranged(array: np.ndarray, shape: tuple[int, ...], key: str, layout: str | None) -> np.ndarray:
    """The array in the reference's shape. A tap's is (frames, channels); a Core ML variable keeps its file's order."""
    given, wanted = (tuple(size for size in sizes if size != 1) for sizes in (array.shape, shape))
    described = f"{key!r} has shape {array.shape}"
    if len(shape) != 2:
        if given != wanted:
            raise MelencError(f"{described}, not {shape}")
        return array.reshape(shape)

    frames, channels = shape
    is_flat = given == (math.prod(shape),) != wanted
    orders = [order for order, sizes in zip(LAYOUTS, (wanted, wanted[::-1]), strict=True) if is_flat or given == sizes]
    if array.shape == (1, channels, 1, frames):  # Core ML's
        orders = ["channels-first"]
    if len(orders) == 2 and len(wanted) == 2 and layout is None:
        raise MelencError(f"{described}, which is ambiguous: give the layout, {' or '.join(LAYOUTS)}")
    if orders:
        order = layout if layout in orders else orders[0]
        return array.reshape(shape) if order == "frames-first" else array.reshape(channels, frames).T
    if len(given) == 3 and given[:2].count(frames) == 1 and array.size == frames * channels:  # split into heads
        return np.moveaxis(array.reshape(given), given.index(frames), 0).reshape(shape)

    if len(given) == len(wanted) + 1 and sorted(given[1:]) == sorted(wanted):
        raise MelencError(f"{described}, a batch of {given[0]}; compare one clip at a time")
    hint = ": another mel, or other padding in a convolution?" if channels in given and len(given) == 2 else ""
    raise MelencError(f"{described}, but this mel gives {frames} frames of {channels} channels{hint}")
