"""`Encoder.encode`: one mel, a batch or a list, with lengths and a mask."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import as_array, check_values, shaped_mel
from .engine.errors import MelencError
from .engine.masks import Blocks

if TYPE_CHECKING:
    from .encoder import Encoder


def encode(encoder: "Encoder", mel: Any, lengths: Any, mask: Blocks | None) -> np.ndarray | list[np.ndarray]:
    if mask is not None and not isinstance(mask, Blocks):
        raise MelencError(f"mask must be a melenc.Blocks or None, not {type(mask).__name__}; see lengths= for padding")
    model, is_list = encoder.model, isinstance(mel, list | tuple)
    mel = [shaped_mel(one, model, batches=False) for one in mel] if is_list else shaped_mel(mel, model)
    is_single = not is_list and mel.ndim == 2
    mels = [mel] if is_single else list(mel)
    clips = [one[:, :length] for one, length in zip(mels, _checked_lengths(lengths, mels), strict=True)]
    for clip in clips:
        check_values(clip)

    def features(index: int) -> np.ndarray:
        shape = model.output_shape(mels[index].shape[1])
        if clips[index].size == 0:
            return np.zeros(shape, encoder.dtype)
        result = encoder.runtime.run({"mel": clips[index].T}, ("output",), mask)["output"]
        return result if result.shape == shape else np.pad(result, ((0, shape[0] - len(result)), (0, 0)))

    if is_single:
        return features(0)
    if is_list:
        return [features(index) for index in range(len(mels))]
    batch = np.empty((len(mels), *model.output_shape(mel.shape[-1])), encoder.dtype)
    for index in range(len(mels)):
        batch[index] = features(index)
    return batch


def run_windows(
    encoder: "Encoder", windows: Iterable[Callable[[], np.ndarray]], names: tuple[str, ...]
) -> Iterator[dict[str, np.ndarray]]:
    """The named values of each window in turn. A window is a function that computes its (n_mels, frames) mel.

    For a GPU, the mels are computed ahead on several threads and encoded in batches.
    """
    for window in windows:
        yield encoder.runtime.run({"mel": window().T}, names)


def _checked_lengths(lengths: Any, mels: list[np.ndarray]) -> list[int]:
    frames = [mel.shape[1] for mel in mels]
    if lengths is None:
        return frames
    lengths = np.atleast_1d(as_array(lengths, "lengths"))
    if lengths.shape != (len(mels),) or (lengths.size and lengths.dtype.kind not in "iu"):
        raise MelencError(f"lengths must be {len(mels)} whole numbers, not {lengths.dtype} of shape {lengths.shape}")
    for length, most in zip(lengths, frames, strict=True):
        if not 0 <= length <= most:
            raise MelencError(f"a length of {length} is outside its mel's {most} frames")
    return list(map(int, lengths))
