"""What every source of an encoder yields."""

from dataclasses import dataclass

from ..engine.graph import Graph
from ..engine.shapes import concrete


@dataclass(frozen=True)
class Model:
    """An encoder's graph, from the input `mel` (frames, n_mels) to the value `output` (frames, width).

    Its named values include `stem`, `layers.N` and `output`.
    """

    graph: Graph
    max_frames: int

    @property
    def n_mels(self) -> int:
        return concrete(self.graph.inputs["mel"].shape)[1]

    def output_shape(self, frames: int) -> tuple[int, ...]:
        return concrete(self.graph.outputs["output"].shape, frames)
