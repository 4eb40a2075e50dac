"""`Encoder.trace`: the values on the way from a mel to the features."""

import difflib
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import checked_mel
from .engine.errors import MelencError
from .engine.graph import Node
from .engine.reference import Reference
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


def variables(model: Model) -> dict[str, Node]:
    """A Core ML program's own variables. Where one has the name of a tap, the name means the tap."""
    named = model.literal.named if model.literal else {}
    return {name: node for name, node in named.items() if name not in model.graph.named}


def tap_names(model: Model, names: Taps = None, *, or_variables: bool = False) -> tuple[str, ...]:
    """Checked names without repeats, from one name or several. None is the main taps; "hidden_states" is expanded."""
    if names is None:
        return main_taps(model)
    known = {HIDDEN_STATES, *model.graph.named, *(variables(model) if or_variables else ())}
    result: list[str] = []
    for name in names if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]:
        if not isinstance(name, str):
            raise MelencError(f"a tap's name must be a string such as 'layers.0', not {type(name).__name__}")
        if name not in known:
            raise MelencError(f"the model has no tap {name!r}; {_suggestion(model, name, known)}")
        result += hidden_states(model) if name == HIDDEN_STATES else [name]
    if not result:
        raise MelencError("no tap was asked for")
    return tuple(dict.fromkeys(result))


def _suggestion(model: Model, name: str, known: set[str]) -> str:
    main = main_taps(model)
    listing = f"its main taps are {', '.join(main if len(main) < 5 else (*main[:2], '...', *main[-2:]))}"
    close = difflib.get_close_matches(name[:100], known, 1, 0.8)
    return f"the nearest name is {close[0]!r}, and {listing}" if close else listing


def trace(encoder: "Encoder", mel: Any, names: Taps = None) -> dict[str, np.ndarray]:
    """Name -> array for one mel. Nothing after the last of the taps is computed."""
    model, wanted = encoder.model, tap_names(encoder.model, names, or_variables=True)
    feeds = {"mel": checked_mel(mel, model).T}
    taps = tuple(name for name in wanted if name in model.graph.named)
    values = encoder.runtime.run(feeds, taps) if taps else {}
    if model.literal and len(taps) < len(wanted):  # the rewrites leave no kernel that computes a variable
        exact = Reference(model.literal, encoder.threads).run(feeds, tuple(name for name in wanted if name not in taps))
        values |= {name: value.astype(encoder.dtype, copy=False) for name, value in exact.items()}
    return {name: values[name] for name in wanted}
