"""What every source of an encoder yields."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..engine.graph import Graph
from ..engine.masks import Mask
from ..engine.reference import Reference
from ..engine.runtime import Runtime, make_runtime
from ..engine.shapes import concrete


@dataclass(frozen=True)
class Model:
    """An encoder's graph, from the input `mel` (frames, n_mels) to the value `output` (frames, width).

    Its named values include `stem`, `layers.N` and `output`.
    """

    graph: Graph
    max_frames: int
    # A foreign graph as its file has it, before any rewrite: from `mel` (max_frames, n_mels) to `output`.
    # Its named values are the file's variables, in their own shapes, and the taps.
    literal: Graph | None = None
    origin: tuple[str, str | None] | None = None  # a source and a revision that load it again, from any folder
    masks_padding: bool = False  # a window's padding is hidden from attention (Qwen2-Audio)
    one_mel: bool = False  # the recording is padded to whole windows, which share one mel (Voxtral)

    @property
    def has_fixed_length(self) -> bool:
        return isinstance(self.graph.inputs["mel"].shape[0], int)

    @property
    def n_mels(self) -> int:
        return concrete(self.graph.inputs["mel"].shape)[1]

    def output_shape(self, frames: int) -> tuple[int, ...]:
        return concrete(self.graph.outputs["output"].shape, frames)

    def runtime(self, precision: str, device: str, threads: int) -> Runtime:
        runtime = make_runtime(self.graph, precision, device, threads)
        if precision != "reference" or self.literal is None:
            return runtime
        return _LiteralFirst(Reference(self.literal, threads), runtime)


@dataclass(frozen=True)
class _LiteralFirst:
    """A reference that owes nothing to the rewrites, unless a call needs them: for a mask or another length."""

    literal: Reference
    rewritten: Runtime

    def run(
        self, feeds: Mapping[str, np.ndarray], names: tuple[str, ...], mask: Mask | None = None
    ) -> dict[str, np.ndarray]:
        graph = self.literal.graph
        fits = feeds["mel"].shape == graph.inputs["mel"].shape and all(name in graph.named for name in names)
        return (self.literal if fits and mask is None else self.rewritten).run(feeds, names, mask)
