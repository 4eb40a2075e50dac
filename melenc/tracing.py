"""`Encoder.trace`: the values on the way from a mel to the features."""

import difflib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import checked_mel
from .engine.errors import MelencError
from .models.model import Model

if TYPE_CHECKING:
    from .encoder import Encoder

HIDDEN_STATES = "hidden_states"

Taps = str | Iterable[str] | None


def main_taps(model: Model) -> tuple[str, ...]:
    """`stem`, every `layers.N` and `output`, in that order."""
    blocks = sum(bool(re.fullmatch(r"layers\.\d+", name)) for name in model.graph.named)
    names = ("stem", *(f"layers.{index}" for index in range(blocks)), "output")
    return tuple(name for name in names if name in model.graph.named)


def hidden_states(model: Model) -> tuple[str, ...]:
    """The taps in transformers' tuple, where the normalised output stands in for the last block."""
    names = main_taps(model)
    return *names[:-2], names[-1]


def tap_names(model: Model, names: Taps = None) -> tuple[str, ...]:
    """Checked names without repeats, from one name or several. None is the main taps; "hidden_states" is expanded."""
    if names is None:
        return main_taps(model)
    result: list[str] = []
    for name in names if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]:
        if not isinstance(name, str):
            raise MelencError(f"a tap's name must be a string such as 'layers.0', not {type(name).__name__}")
        if name != HIDDEN_STATES and name not in model.graph.named:
            raise MelencError(f"the model has no tap {name!r}; {_suggestion(model, name)}")
        result += hidden_states(model) if name == HIDDEN_STATES else [name]
    if not result:
        raise MelencError("no tap was asked for")
    return tuple(dict.fromkeys(result))


def _suggestion(model: Model, name: str) -> str:
    main = main_taps(model)
    listing = f"its main taps are {', '.join(main if len(main) < 5 else (*main[:2], '...', *main[-2:]))}"
    close = difflib.get_close_matches(name[:100], [HIDDEN_STATES, *model.graph.named], 1, 0.8)
    return f"the nearest name is {close[0]!r}, and {listing}" if close else listing


def trace(encoder: "Encoder", mel: Any, names: Taps = None) -> dict[str, np.ndarray]:
    """Name -> array for one mel. Nothing after the last of the taps is computed."""
    taps = tap_names(encoder.model, names)
    return encoder.runtime.run({"mel": checked_mel(mel, encoder.model).T}, taps)
