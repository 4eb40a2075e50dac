"""`Encoder.encode`: one mel, a batch or a list, on the host or on the GPU, with lengths and a mask."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from .arrays import LARGEST_MEL, as_array, check_values, shaped_mel
from .engine.errors import MelencError
from .engine.masks import Blocks
from .engine.runtime import DLPACK_CUDA, run_each
from .models.model import Model

if TYPE_CHECKING:
    from .encoder import Encoder
    from .engine.cuda.runtime import CudaRuntime


def encode(encoder: "Encoder", mel: Any, lengths: Any, mask: Blocks | None) -> Any:
    if mask is not None and not isinstance(mask, Blocks):
        raise MelencError(f"mask must be a melenc.Blocks or None, not {type(mask).__name__}; see lengths= for padding")
    is_list = isinstance(mel, list | tuple)
    arrays = list(mel) if is_list else [mel]
    on_gpu = [_is_on_gpu(array) for array in arrays]
    if any(on_gpu) and encoder.device != "cuda":
        raise MelencError("the mel is on a GPU, but the encoder is not: load it with device='cuda'")
    if any(on_gpu) and not all(on_gpu):
        raise MelencError("some mels of the list are on the GPU and some are not")
    results = (_encode_on_gpu if any(on_gpu) else _encode_on_host)(encoder, arrays, is_list, lengths, mask)
    return results if is_list else results[0]


def _is_on_gpu(array: Any) -> bool:
    try:
        return bool(array.__dlpack_device__()[0] == DLPACK_CUDA)
    except (AttributeError, BufferError, TypeError, ValueError):  # it is no DLPack array
        return False


def _encode_on_host(
    encoder: "Encoder", arrays: list[Any], is_list: bool, lengths: Any, mask: Blocks | None
) -> list[Any]:
    model = encoder.model
    arrays = [shaped_mel(array, model, batches=not is_list) for array in arrays]
    mels = [mel for array in arrays for mel in ([array] if array.ndim == 2 else array)]
    lengths = _checked_lengths(model, lengths, [mel.shape[1] for mel in mels])
    clips = [mel[:, :length] for mel, length in zip(mels, lengths, strict=True) if length]
    for clip in clips:
        check_values(clip)
    runs = run_each(encoder.runtime, ({"mel": clip.T} for clip in clips), ("output",), mask, model.max_frames)
    if len(arrays) == len(clips) == 1 and arrays[0].shape == clips[0].shape:  # a CPU's result then needs no copy
        return [np.require(values["output"], requirements="O") for values in runs]
    results = [np.zeros((*array.shape[:-2], *model.output_shape(array.shape[-1])), encoder.dtype) for array in arrays]
    slots = [slot for result in results for slot in ([result] if result.ndim == 2 else result)]
    for values, slot in zip(runs, (slot for slot, length in zip(slots, lengths, strict=True) if length), strict=True):
        slot[: len(values["output"])] = values["output"]
    return results


def _encode_on_gpu(
    encoder: "Encoder", arrays: list[Any], is_list: bool, lengths: Any, mask: Blocks | None
) -> list[Any]:
    from .engine.cuda.arrays import DeviceArray, view_of

    model, runtime = encoder.model, cast("CudaRuntime", encoder.runtime)
    views = [view_of(array, runtime.gpu) for array in arrays]
    shapes = [shaped_mel(view.stand_in(), model, batches=not is_list).shape for view in views]
    mels = [mel for view in views for mel in view.transposed_mels()]
    lengths = _checked_lengths(model, lengths, [mel.shape[0] for mel in mels])
    results = [DeviceArray(runtime.gpu, (*shape[:-2], *model.output_shape(shape[-1]))) for shape in shapes]
    clips = [mel._replace(shape=(length, mel.shape[1])) for mel, length in zip(mels, lengths, strict=True)]
    slots = [slot for result in results for slot in result.matrices()]
    if bad_value := runtime.run_on_device(clips, slots, mask, model.max_frames, LARGEST_MEL):
        check_values(np.array(bad_value))
    return results


def _checked_lengths(model: Model, lengths: Any, frames: list[int]) -> list[int]:
    """A length that is too short for one output frame counts as 0."""
    if lengths is None:
        return frames
    lengths = np.atleast_1d(as_array(lengths, "lengths"))
    if lengths.shape != (len(frames),) or (lengths.size and lengths.dtype.kind not in "iu"):
        raise MelencError(f"lengths must be {len(frames)} whole numbers, not {lengths.dtype} of shape {lengths.shape}")
    for length, most in zip(lengths, frames, strict=True):
        if not 0 <= length <= most:
            raise MelencError(f"a length of {length} is outside its mel's {most} frames")
    return [length if model.output_shape(length)[0] > 0 else 0 for length in map(int, lengths)]
