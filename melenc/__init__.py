"""Whisper-style audio encoders on NumPy and Numba."""

from pathlib import Path as _Path

# In a checkout, models/, engine/ and kernels/ stand beside this folder; installed, they stand inside it.
if not (_Path(__file__).parent / "engine").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

from . import ops, testing
from .audio import load_audio
from .encoder import Encoder
from .engine.errors import MelencError
from .engine.masks import Blocks
from .loading import load
from .mel import log_mel
from .oracle.comparison import compare
from .oracle.report import Report
from .patching import patch
from .programs import Program, load_graph
from .streaming import Stream

__all__ = [
    "Blocks",
    "Encoder",
    "MelencError",
    "Program",
    "Report",
    "Stream",
    "compare",
    "load",
    "load_audio",
    "load_graph",
    "log_mel",
    "ops",
    "patch",
    "testing",
]
