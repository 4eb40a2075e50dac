"""Whisper-style audio encoders on NumPy and Numba."""

from importlib import import_module as _import_module
from pathlib import Path as _Path
from typing import TYPE_CHECKING, Any

# In a checkout, models/, engine/ and kernels/ stand beside this folder; installed, they stand inside it.
if not (_Path(__file__).parent / "engine").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))

if TYPE_CHECKING:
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

# Each name is imported when it is first used, so that a program pays only for the parts that it calls.
_HOMES = {
    "Blocks": "engine.masks",
    "Encoder": "encoder",
    "MelencError": "engine.errors",
    "Program": "programs",
    "Report": "oracle.report",
    "Stream": "streaming",
    "compare": "oracle.comparison",
    "load": "loading",
    "load_audio": "audio",
    "load_graph": "programs",
    "log_mel": "mel",
    "ops": "ops",
    "patch": "patching",
    "testing": "testing",
}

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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _import_module(f".{_HOMES[name]}", __name__)
    globals()[name] = module if _HOMES[name] == name else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
