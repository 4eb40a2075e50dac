"""Which of a backend's values are which nodes of the model."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from ..audio import SAMPLE_RATE
from ..engine import ops, tensor_ops
from ..engine.errors import MelencError
from ..engine.graph import Node, in_order
from ..engine.shapes import concrete
from ..mel import HOP
from ..models.model import Model
from ..tracing import HIDDEN_STATES, hidden_states, tap_names, variables
from .dumps import Reader
from .errors import Error, measure
from .layouts import arranged, numbers

Found = dict[str, tuple[str, Reader]]  # our name -> the backend's key, and its reader


def unviewed(node: Node) -> Node:
    """The node that computed this value, before any change of layout."""
    while node.op in (ops.transpose, tensor_ops.reshape):
        node = node.inputs[0]
    return node


def _meanings(model: Model) -> dict[str, str]:
    """Every name that can be compared, and what it stands for: a Core ML variable may be a tap in another layout."""
    meanings = {name: name for name in (HIDDEN_STATES, *model.graph.named)} | {"last_hidden_state": "output"}
    if model.literal is None:
        return meanings
    taps = {}
    names = {node: name for name, node in variables(model).items()}
    for tap in model.graph.named.keys() & model.literal.named.keys():
        node = model.literal.named[tap]
        while node not in names and node is not unviewed(node):
            node = node.inputs[0]
        taps[node] = tap
    computed = {name: node for name, node in variables(model).items() if not node.is_constant and unviewed(node).inputs}
    return {name: taps.get(node, name) for name, node in computed.items()} | meanings


def match(readers: Mapping[str, Reader], model: Model, names: Any) -> tuple[Found, list[str]]:
    """The taps that a dump holds, and the keys that are ignored."""
    if not isinstance(names, Mapping) or not all(isinstance(ours, str) for ours in names.values()):
        raise MelencError("names must map the backend's keys to taps, as in {'encoder_out': 'output'}")
    renamed, meanings = {str(theirs): ours for theirs, ours in names.items()}, _meanings(model)
    if renamed:
        tap_names(model, renamed.values(), or_variables=True)
    taps = {key: meanings[renamed.get(key, key)] for key in readers if renamed.get(key, key) in meanings}
    found: Found = {}
    used = set()
    # Where two keys mean one tap, the caller's word goes first, then the tap's own name, and the tuple last.
    for key in sorted(taps, key=lambda key: (taps[key] == HIDDEN_STATES, key not in renamed, taps[key] != key)):
        if taps[key] == HIDDEN_STATES:
            found = _hidden_states(key, readers[key], model) | found
        elif taps[key] not in found:
            found[taps[key]] = key, readers[key]
        elif key in renamed:
            raise MelencError(f"names gives both {found[taps[key]][0]!r} and {key!r} as {taps[key]}")
        else:
            continue
        used.add(key)
    ignored = [key for key in readers if key not in used]
    if not found:
        keys = ", ".join(repr(key[:60]) for key in ignored[:5]) + (", ..." if ignored[5:] else "")
        held = f"none of its keys ({keys}) is one" if ignored else "it is empty"
        raise MelencError(f"the dump has no known tap: {held}; rename them to stem, layers.N or output, or give names")
    return found, ignored


def _hidden_states(key: str, read: Reader, model: Model) -> Found:
    read, taps = cache(read), hidden_states(model)
    is_sequence = isinstance(read(), tuple | list) or getattr(read(), "ndim", 0) >= 3
    if not is_sequence or len(read()) != len(taps):
        raise MelencError(
            f"{key} is read as transformers' hidden states, which for this model are {len(taps)} arrays, "
            f"not {len(read()) if is_sequence else 'one value'}; give other taps by name"
        )
    return {tap: (f"{key}[{index}]", partial(lambda i: read()[i], index)) for index, tap in enumerate(taps)}


class Taps(Mapping[Node, np.ndarray]):
    """A backend's values by node, in the order of computing. Each is read anew when asked for, and not kept."""

    def __init__(self, model: Model, mel: np.ndarray, found: Found, layout: str | None) -> None:
        # Only the file's own graph has the variables that are not taps.
        self.is_literal = not found.keys() <= model.graph.named.keys()
        self.graph = graph = model.literal if model.literal and self.is_literal else model.graph
        if missing := found.keys() - graph.named.keys():
            raise MelencError(f"{min(missing)} is no variable of the program, so it cannot be compared along with them")
        self._found, self._layout, self._lengths = found, layout, (mel.shape[1], model.output_shape(mel.shape[1])[0])
        self.feeds = {graph.inputs["mel"]: mel.T}
        self.frames, self.seconds = mel.shape[1], mel.shape[1] * HOP / SAMPLE_RATE
        graph.frames_of({"mel": mel.T})
        names = {graph.named[name]: name for name in found}
        places = {node: place for place, node in enumerate(in_order([*graph.outputs.values(), *names]))}
        self.names = dict(sorted(names.items(), key=lambda tap: (places[unviewed(tap[0])], places[tap[0]])))
        self.dtypes = {node: self._read(node)[1] for node in self}  # a bad array is refused before the long run

    def __iter__(self) -> Iterator[Node]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, node: object) -> bool:
        return node in self.names

    def __getitem__(self, node: Node) -> np.ndarray:
        return self._read(node)[0]

    @property
    def has_output(self) -> bool:
        return unviewed(self.graph.outputs["output"]) in map(unviewed, self)

    def key(self, node: Node) -> str:
        return self._found[self.names[node]][0]

    def span(self, tap: Node) -> list[Node]:
        """The nodes that compute a tap from the taps before it, or from the mel."""

        def is_start(node: Node) -> bool:
            return node is not tap and (node in self or node in self.feeds)

        return [node for node in in_order([tap], is_start) if not is_start(node)]

    def starts(self, span: list[Node]) -> list[Node]:
        """The taps that a span reads."""
        sources = {source for node in span for source in node.inputs}
        return [node for node in self if node in sources]

    def measure(self, value: np.ndarray, reference: np.ndarray) -> Error:
        times = [axis for axis, size in enumerate(value.shape) if size in self._lengths]
        return measure(value, reference, 0 if value.ndim == 2 else max(times, default=None), self.seconds)

    def _read(self, node: Node) -> tuple[np.ndarray, str]:
        key, read = self._found[self.names[node]]
        array, dtype = numbers(read(), repr(key))
        return arranged(array, concrete(node.shape, self.frames), key, self._layout), dtype
