"""`patch`: a transformers or faster-whisper model that encodes with us. Neither library is imported until then."""

from functools import partial
from typing import Any, TypeVar

import numpy as np

from .agreement import INTEGER, ROUNDED, check_agreement
from .encoder import Encoder
from .engine.errors import MelencError
from .mel import WINDOW_FRAMES
from .models.in_memory import torch_module

FASTER_WHISPER = "faster_whisper.transcribe", "WhisperModel"

Patched = TypeVar("Patched")


def patch(model: Patched, encoder: Encoder | None = None) -> Patched:
    """Make a transformers Whisper model or pipeline, or a faster-whisper `WhisperModel`, encode with melenc.

    The model is changed in place and returned. With no `encoder`, a transformers model gives its own weights.
    A given encoder is checked on one window against the model's own.
    """
    if encoder is not None and not isinstance(encoder, Encoder):
        raise MelencError(f"encoder must come from melenc.load, not be a {type(encoder).__name__}")
    if torch_module(model) is not None:
        from .patched_torch import patch_transformers

        patch_transformers(model, encoder)
        return model
    for candidate in model, getattr(model, "model", None):  # a BatchedInferencePipeline holds its WhisperModel
        if any((base.__module__, base.__name__) == FASTER_WHISPER for base in type(candidate).__mro__):
            _patch_faster_whisper(candidate, encoder)
            return model
    raise MelencError(f"patch takes a Whisper model of transformers or faster-whisper, not {type(model).__name__}")


def _patch_faster_whisper(model: Any, encoder: Encoder | None) -> None:
    from ctranslate2 import DataType, StorageView

    if encoder is None:
        raise MelencError("faster-whisper does not give its weights back: pass melenc.load(its folder or hub name) too")

    def own(mel: np.ndarray) -> np.ndarray:
        features = model.model.encode(StorageView.from_array(mel), to_cpu=True)
        return np.array(features.to(DataType.float32))

    window = model.model.n_mels, WINDOW_FRAMES
    # Even in float32, the weights may have come from an int8 file.
    check_agreement(encoder, own, window, INTEGER if "int" in model.model.compute_type else ROUNDED)
    model.encode = partial(_encode_for_ctranslate, encoder)


def _encode_for_ctranslate(encoder: Encoder, features: np.ndarray) -> Any:
    """CTranslate2 knows features by their shape, and moves them to its own device and dtype."""
    from ctranslate2 import StorageView

    encoded = encoder.encode(features[None] if features.ndim == 2 else features)
    return StorageView.from_array(np.ascontiguousarray(encoded, np.float32))
