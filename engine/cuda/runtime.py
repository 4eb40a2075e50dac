"""The GPU runtime: batches run in pieces, each a CUDA graph from a bounded cache."""

import functools
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ...kernels.cuda import ampere, hopper, rows
from ...kernels.cuda.layout import FLOAT, HALF, SPLIT, Matrix
from ...kernels.native import ceil_div, round_up
from ..errors import MelencError
from ..fused import Dense, dense
from ..graph import Graph
from ..masks import Mask
from ..plan import OPS_WITH_KERNELS, Plan, make_plan
from ..shapes import concrete
from .arrays import View
from .constants import Constants
from .gpu import Gpu, OutOfMemory, the_gpu
from .jobs import Jobs
from .memory import Dock, Docks, Heap, Report
from .program import Program, flat_shape, takes_batches
from .ranges import USUAL_INPUT, Ranges

PLANS_KEPT, PROGRAMS_KEPT, PROGRAM_BYTES_KEPT = 16, 32, 2**31
LENGTH_STEP = 256  # clips are padded to a multiple of this many frames, so that many lengths share a graph
# The most frames and clips in a piece. Those from the host are smaller, so that transfers soon overlap with work.
HOST_PIECE, DEVICE_PIECE, MOST_CLIPS = 12_000, 48_000, 64
FLOAT32 = rows.FLOAT_TYPES.index(np.dtype(np.float32))
LARGEST_FLOAT = float(np.finfo(np.float32).max)

Feeds = Mapping[str, Any]  # arrays, or views of arrays on the GPU


class Piece(NamedTuple):
    clips: list[Feeds]
    lengths: list[int]
    frames: int  # what the clips are padded to


def instruction_set(gpu: Gpu) -> ModuleType:
    wanted = os.environ.get("MELENC_CUDA_ISA", "")
    if wanted not in ("", "ampere"):
        raise MelencError(f"MELENC_CUDA_ISA must be ampere or unset, not {wanted!r}")
    return hopper if gpu.capability == (9, 0) and not wanted else ampere


class CudaRuntime:
    def __init__(self, graph: Graph, precision: str) -> None:
        self.gpu = the_gpu()
        self.isa, self._format = instruction_set(self.gpu), SPLIT if precision == "accurate" else HALF
        self.plan = functools.lru_cache(PLANS_KEPT)(functools.partial(make_plan, graph))
        self._takes_batches = functools.lru_cache(PLANS_KEPT)(takes_batches)
        self._programs: dict[tuple[Plan, int, int], Program] = {}
        self.docks = Docks(self.gpu)
        self._constants = Constants(Heap(self.gpu), exact=precision == "accurate")
        # A shared norm rounds a row before its mean is taken off, which only `fast` can afford.
        ranges = functools.partial(Ranges, columns=self._constants.columns, share_norms=self._format == HALF)
        self._ranges = functools.lru_cache(PLANS_KEPT)(ranges)
        self._load(self.plan(tuple(graph.outputs), None))

    def _load(self, plan: Plan) -> None:
        """Read every constant now: a bad one, or too little memory, is reported at load."""
        for node in (step.node for step in plan.steps if step.node.op in OPS_WITH_KERNELS):
            weights = Dense.of(node)[1:3] if node.op is dense else ()
            with self.gpu.turn():
                if weights:
                    self._constants.layer(Dense.of(node))
                for source in node.inputs:
                    if source.is_constant and source not in weights:
                        self._constants.matrix(source)

    def run(
        self, feeds: Mapping[str, np.ndarray], names: tuple[str, ...], mask: Mask | None = None
    ) -> dict[str, np.ndarray]:
        [results] = ({name: x.copy() for name, x in lent.items()} for lent in self.run_each([feeds], names, mask))
        return results

    def run_each(
        self, clips: Iterable[Feeds], names: tuple[str, ...], mask: Mask | None = None, most_frames: int = 0
    ) -> Iterator[dict[str, np.ndarray]]:
        """Each clip's values, lent until the next are asked for. Clips may be padded up to `most_frames`.

        While the caller reads one piece, the next is running.
        """
        plan = self.plan(names, mask)
        running: deque[tuple[Dock, list[dict[str, np.ndarray]]]] = deque()
        for piece in self._pieces(plan, clips, HOST_PIECE, most_frames):
            running.append(self._submit(plan, piece))
            if len(running) > 2:
                yield from self._collect(*running.popleft())
        while running:
            yield from self._collect(*running.popleft())

    def run_on_device(
        self, mels: Sequence[View], targets: Sequence[Matrix], mask: Mask | None, most_frames: int, limit: float
    ) -> float:
        """Queue each mel's `output` into its target, with zeros after it.

        It returns one of their values that is NaN or beyond ±limit, or else 0. It does so once they have been read,
        unless the model could overflow on them: then it waits for the results, and checks those.
        """
        plan, dock = self.plan(("output",), mask), self.docks.take(0)
        node, pairs = plan.graph.outputs["output"], list(zip(mels, targets, strict=True))
        watches = dock.watch(Report.BAD_INPUT, limit), dock.watch(Report.UNUSUAL_INPUT, USUAL_INPUT)
        remaining, is_safe = (target for mel, target in pairs if mel.shape[0]), True
        for piece in self._pieces(plan, ({"mel": mel} for mel in mels if mel.shape[0]), DEVICE_PIECE, most_frames):
            with self.gpu.turn():
                program = self._feed(plan, piece, watches)
                dock.mark(self.gpu.stream)
                is_safe = self._ranges(plan).is_safe
                program.run()
                for index, length in enumerate(piece.lengths):
                    x = _rows_of(program.clip_of(node, index), *flat_shape(node, length))
                    self._copy(rows.Copy(x, next(remaining), dock.watch(Report.OVERFLOW, LARGEST_FLOAT)))
        for target in (target for mel, target in pairs if not mel.shape[0]):
            with self.gpu.turn():
                self._copy(rows.Copy(_rows_of(target, 0, 0), target))
        dock.wait()
        if dock.reports[Report.UNUSUAL_INPUT] or not is_safe:
            with self.gpu.turn():
                dock.mark(self.gpu.stream)
            dock.wait()
        if not (bad_value := float(dock.reports[Report.BAD_INPUT])):
            _refuse_overflow(dock)
        self.docks.put_back(dock)  # copies that are still queued cannot have an overflow to report
        return bad_value

    def _pieces(self, plan: Plan, clips: Iterable[Feeds], budget: int, most_frames: int) -> Iterator[Piece]:
        batches, piece = self._takes_batches(plan), Piece([], [], 0)
        for clip in clips:
            length = plan.graph.frames_of(clip)
            frames = max(length, min(round_up(length, LENGTH_STEP), most_frames)) if batches else length
            count = len(piece.clips) + 1
            # A graph of fixed length has no T, and counts as a window.
            size = count * (max(frames, piece.frames) or HOST_PIECE // 4)
            if piece.clips and (not batches or count > MOST_CLIPS or size > budget):
                yield piece
                piece = Piece([], [], 0)
            piece = Piece([*piece.clips, clip], [*piece.lengths, length], max(frames, piece.frames))
        if piece.clips:
            yield piece

    def _program(self, plan: Plan, count: int, frames: int) -> Program:
        def bind() -> Program:
            jobs = Jobs(self.isa, self._format, Heap(self.gpu))
            return Program(plan, self._ranges(plan), count, frames, self._constants, jobs)

        programs, key = self._programs, (plan, count, frames)
        if key in programs:
            programs[key] = programs.pop(key)
            return programs[key]
        try:
            program = bind()
        except OutOfMemory:
            program = None
        if program is None:  # only here has the exception let go of what the first attempt took
            programs.clear()
            self.gpu.do_chores()
            program = bind()
        room = PROGRAM_BYTES_KEPT - program.heap.size
        while programs and (len(programs) >= PROGRAMS_KEPT or sum(p.heap.size for p in programs.values()) > room):
            del programs[next(iter(programs))]
        programs[key] = program
        return program

    def _copy(self, job: rows.Copy) -> None:
        x, out = job.x, job.out
        is_aligned = not (x.address | x.row_step | out.address | 4 * (x.columns | out.columns)) % 16
        run = 4 if is_aligned and x.dtype == FLOAT32 and x.column_step == 4 else 1
        self.gpu.launch(rows.copy(self.isa, run), ceil_div(out.rows * out.columns, run * rows.THREADS), job)

    def _feed(self, plan: Plan, piece: Piece, watches: tuple[rows.Watch, rows.Watch]) -> Program:
        program = self._program(plan, len(piece.clips), piece.frames)
        for index, (clip, length) in enumerate(zip(piece.clips, piece.lengths, strict=True)):
            for name, node in plan.graph.inputs.items():
                view = clip[name]
                x = rows.Strided(view.address, rows.FLOAT_TYPES.index(view.dtype), *view.shape, *view.strides)
                out, note = program.clip_of(node, index), program.lengths + 4 * index
                self._copy(rows.Copy(x, out, *watches, length, note))
        return program

    def _submit(self, plan: Plan, piece: Piece) -> tuple[Dock, list[dict[str, np.ndarray]]]:
        """Queue a piece from the host. The arrays that are returned fill once the dock's mark has passed."""
        inputs, outputs = plan.graph.inputs, plan.graph.outputs
        nodes = [*inputs.values(), *outputs.values()]
        dock = self.docks.take(sum(math.prod(flat_shape(node, length)) for length in piece.lengths for node in nodes))
        views: list[Any] = []
        results: list[dict[str, np.ndarray]] = []
        used = 0
        for clip, length in zip(piece.clips, piece.lengths, strict=True):
            views.append({})
            for name, node in inputs.items():
                x = clip[name].reshape(flat_shape(node, length))
                # A mel arrives transposed, and the GPU is the faster to turn it.
                is_transposed = abs(x.strides[0]) < abs(x.strides[1])
                staged = dock.host[used : used + x.size].reshape(x.shape, order="F" if is_transposed else "C")
                staged[...] = x
                views[-1][name] = View(dock.address + 4 * used, staged.dtype, x.shape, staged.strides)
                used += x.size
        with self.gpu.turn():
            dock.send(sent := used)
            program = self._feed(plan, piece._replace(clips=views), (rows.Watch(), rows.Watch()))
            program.run()
            for index, length in enumerate(piece.lengths):
                results.append({})
                for name, node in outputs.items():
                    count, width = flat_shape(node, length)
                    x = _rows_of(program.clip_of(node, index), count, width)
                    out = Matrix(dock.address + 4 * used, count, width, FLOAT)
                    self._copy(rows.Copy(x, out, dock.watch(Report.OVERFLOW, LARGEST_FLOAT)))
                    results[-1][name] = dock.host[used : used + count * width].reshape(concrete(node.shape, length))
                    used += count * width
            dock.fetch(sent, used - sent)
        return dock, results

    def _collect(self, dock: Dock, results: list[dict[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
        dock.wait()
        _refuse_overflow(dock)
        yield from results
        self.docks.put_back(dock)


def _refuse_overflow(dock: Dock) -> None:
    if dock.reports[Report.OVERFLOW]:
        raise MelencError("the model's values overflow fp16 on the GPU for this input; device='cpu' has more range")


def _rows_of(matrix: Matrix, count: int, width: int) -> rows.Strided:
    return rows.Strided(matrix.address, FLOAT32, count, width, 4 * matrix.columns, 4)
