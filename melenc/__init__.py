"""Whisper-style audio encoders on NumPy and Numba."""

from pathlib import Path as _Path

# In a checkout, models/, engine/ and kernels/ stand beside this folder; installed, they stand inside it.
if not (_Path(__file__).parent / "engine").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from .audio import load_audio
from .encoder import Encoder
from .engine.errors import MelencError
from .engine.masks import Blocks
from .loading import load
from .mel import log_mel

__all__ = ["Blocks", "Encoder", "MelencError", "load", "load_audio", "log_mel"]
