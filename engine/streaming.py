"""An encoder cut in two, so that it can run a few frames at a time.

The stem looks at neighbouring frames, and is run again on the few that two steps share. After the positions are
added only attention looks at other frames, and it finds them in a cache.
"""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from . import ops, tensor_ops
from .caching import ReferenceOperators, Row, Scoring
from .errors import MelencError
from .graph import Graph, Node, placeholder
from .pooling import average_pool
from .reference import Reference, constant_value
from .rewrite import Private, rewrite
from .shapes import Time, concrete

# Besides the elementwise ops, those whose result at a frame depends on that frame alone.
FRAMEWISE = (ops.gelu, ops.layer_norm, ops.linear, ops.concat, tensor_ops.scale)


class Reach(NamedTuple):
    """Frame t depends on the input from `t * stride - before` to `t * stride + after`."""

    stride: int = 1
    before: int = 0
    after: int = 0


class Halves(NamedTuple):
    graph: Graph  # it names "stem", made from the input "mel", and "output", made from the input "frames"
    positions: Node  # frames = stem + positions
    reach: Reach  # of the stem
    pooling: int  # how many of the stem's frames make one of the output


class Step(NamedTuple):
    """Some frames of a window, and the keys that each sees."""

    start: int
    first_keys: np.ndarray
    last_keys: np.ndarray


class Stepper(Protocol):
    """Runs the two halves, and owns one stream's caches."""

    positions: np.ndarray

    def stem(self, mel: np.ndarray) -> np.ndarray: ...

    def body(self, frames: np.ndarray, step: Step) -> np.ndarray:
        """Steps follow each other without gaps, and one that starts at 0 begins a new window."""


def _unstreamable(cause: str) -> MelencError:
    return MelencError(f"this model cannot be streamed: {cause}")


def _check_framewise(node: Node) -> None:
    if not (node.op in FRAMEWISE or node.op.infer is ops.broadcast) or not isinstance(node.shape[0], Time):
        raise _unstreamable(f"{node} may mix frames")


def _reach(stem: Node) -> Reach:
    reaches: dict[Node, Reach] = {}
    for node in Graph({"stem": stem}).nodes:
        if node.is_constant:
            continue
        sources = [reaches[source] for source in node.inputs if not source.is_constant]
        stride, before, after = map(max, zip(Reach(), *sources, strict=True))
        if node.op is ops.conv:
            taps, padding = concrete(node.inputs[1].shape)[1], node.attrs["padding"][0]
            before, after = before + padding * stride, after + (taps - 1 - padding) * stride
            stride *= node.attrs["stride"]
        elif node.op is not placeholder:
            _check_framewise(node)
        reaches[node] = Reach(stride, before, after)
    return reaches[stem]


def halves_of(graph: Graph) -> Halves:
    joints = [node for node in graph.nodes if node.op is ops.add_positions]
    if len(joints) != 1 or not joints[0].inputs[1].is_constant or not isinstance(joints[0].shape[0], Time):
        raise _unstreamable("it takes one length only, or has no position table")
    stem, positions = joints[0].inputs
    frames = placeholder(name="frames", shape=(Time(), stem.shape[1]))
    body = rewrite(graph.select(["output"]), [lambda node, private: frames if node is joints[0] else None])
    pooling = 1
    for node in body.nodes:
        if node.op is average_pool:
            pooling *= node.attrs["size"]
        elif not (node.is_constant or node is frames or (node.op is ops.attention and pooling == 1)):
            _check_framewise(node)
    return Halves(Graph(body.outputs, {"stem": stem, **body.outputs}), positions, _reach(stem), pooling)


class ReferenceStepper:
    """The float64 definitions, with each attention replaced by one that keeps a cache."""

    def __init__(self, halves: Halves, threads: int) -> None:
        self.positions = constant_value(halves.positions).astype(np.float64)
        body = rewrite(halves.graph, [self._with_cache])
        self._reference = Reference(Graph(body.outputs, {**halves.graph.named, **body.outputs}), threads)

    def stem(self, mel: np.ndarray) -> np.ndarray:
        return self._reference.run({"mel": mel}, ("stem",))["stem"]

    def body(self, frames: np.ndarray, step: Step) -> np.ndarray:
        self._step = step
        return self._reference.run({"frames": frames}, ("output",))["output"]

    def _with_cache(self, node: Node, private: Private) -> Node | None:
        if node.op is not ops.attention:
            return None
        cache = np.zeros((2, len(self.positions), concrete(node.shape)[1]))

        def evaluate(query: np.ndarray, key: np.ndarray, value: np.ndarray, heads: int, scale: float) -> np.ndarray:
            out, end = np.empty(query.shape), self._step.start + len(query)
            arrays = query, key, value, *cache[:, :end], out
            q, k, v, keys, values, result = (x.reshape(len(x), heads, -1).swapaxes(0, 1) for x in arrays)
            ReferenceOperators().attend([Row(q, k, v, keys, values, result, *self._step)], Scoring(scale), None)
            return out

        cached = replace(ops.attention, name="cached_attention", evaluate=evaluate)
        return cached(*node.inputs, heads=node.attrs["heads"], scale=node.attrs["scale"])
