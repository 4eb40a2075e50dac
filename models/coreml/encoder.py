"""A Core ML program as an encoder, with the shapes and taps of a checkpoint's."""

from collections.abc import Mapping

from ...engine import ops
from ...engine.errors import MelencError
from ...engine.graph import Graph, Node, placeholder
from ...engine.lifting import Lifting, with_symbolic_time
from ...engine.shapes import concrete
from ...engine.tensor_ops import reshaped
from ...engine.views import View, transposed
from ..model import Model
from ..taps import find_taps
from .bundle import Bundle, Source, collector_paused, read_bundle


class NotAnEncoder(MelencError):
    def __init__(self, bundle: Bundle, reason: str) -> None:
        super().__init__(f"{bundle.path} is not an encoder: {reason}; melenc.load_graph runs any program")


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _channel_axis(output: Node, form: object, frames: int) -> int:
    """Of two long axes, time is the one that divides the input's frames. If that leaves it open, the layout tells."""
    shape = concrete(output.shape)
    time, channels = _long_axes(shape)[:: -1 if len(shape) == 4 else 1]
    if isinstance(form, View) and (order := form.matrix_order()):
        time, channels = order[:2]
    return time if frames % shape[time] and not frames % shape[channels] else channels


def _as_sequence(node: Node, channels: int) -> Node:
    """A tensor with two long axes, as (frames, channels)."""
    shape = concrete(node.shape)
    first, second = _long_axes(shape)
    return transposed(reshaped(node, shape[first], shape[second]), (1, 0) if channels == first else (0, 1))


def _literal_taps(lifting: Lifting, taps: Mapping[str, Node]) -> dict[str, Node]:
    """The same values in the file's own graph, which holds them in other layouts."""
    tapped, sources = set(taps.values()), {}
    for node, form in lifting.forms.items():
        if isinstance(form, View) and form.base in tapped and (order := form.matrix_order()):
            sources[form.base] = node, order[1]
    return {name: _as_sequence(*sources[node]) for name, node in taps.items() if node in sources}


@collector_paused()
def as_encoder(bundle: Bundle) -> Model:
    inputs = list(bundle.function.inputs.items())
    if len(inputs) != 1 or len(_long_axes(inputs[0][1].shape)) != 2:
        raise NotAnEncoder(bundle, "it does not take one mel of shape (1, n_mels, 1, frames) or (1, n_mels, frames)")
    name, declared = inputs[0]
    n_mels, frames = (size for size in declared.shape if size != 1)
    mel = placeholder(name="mel", shape=(frames, n_mels))
    literal = bundle.graph({name: reshaped(ops.transpose(mel, axes=(1, 0)), *declared.shape)})

    sequences = (node for node in literal.outputs.values() if len(_long_axes(concrete(node.shape))) == 2)
    if (result := next(sequences, None)) is None or result.is_constant:
        raise NotAnEncoder(bundle, "none of its outputs is a sequence of features")
    lifting = Lifting(literal if len(literal.outputs) == 1 else Graph({"output": result}))
    channels = _channel_axis(result, lifting.forms[result], frames)
    output = lifting.rows(result, channels)
    if concrete(output.shape)[0] > frames:
        raise NotAnEncoder(bundle, "its output has more frames than its input")
    graph = Graph({"output": output}, find_taps(output))

    taps = _literal_taps(lifting, graph.named) | {"output": _as_sequence(result, channels)}
    literal = Graph({"output": taps["output"]}, {**literal.named, **taps})
    return Model(with_symbolic_time(graph) or graph, frames, literal)


def read_coreml(source: Source) -> Model:
    return as_encoder(read_bundle(source))
