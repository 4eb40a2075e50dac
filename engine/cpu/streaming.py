"""A stream's steps on the CPU kernels.

The cache holds keys and values as the attention kernel reads them, packed in blocks, so a step packs only the
blocks that it adds to. The last of them is still open, and its rows are also kept as they came:

    new rows --scatter--> open rows --pack--> fresh blocks --scatter--> cache --attend--> result

Positions reach the kernels through arrays, so a program is bound once and serves every step of its size.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ...kernels import attention
from ...kernels.isa import Format
from ...kernels.native import Job, ceil_div, round_up
from ...kernels.operands import GRAIN
from ...kernels.scatter import scatter_job
from ..fused import packed_attention
from ..graph import Node
from ..masks import Blocks
from ..plan import Plan, make_plan
from ..shapes import concrete
from ..streaming import Halves, Step
from .binding import in_arena
from .memory import Arena, aligned
from .policy import Arithmetic
from .program import Program
from .runtime import CpuRuntime
from .threads import Team

PROGRAMS_KEPT = 32


class _Cursor(NamedTuple):
    """Where the current step lies. Kernels read these arrays as they run."""

    row: np.ndarray  # its first row among the open ones
    block: np.ndarray  # the cache's block that those start with
    first_keys: np.ndarray
    last_keys: np.ndarray


class _Cache:
    """One attention's keys and values."""

    def __init__(self, node: Node, capacity: int, block: int, longest_step: int) -> None:
        heads, width = node.attrs["heads"], concrete(node.shape)[1]
        layout = attention.Packed(None, heads, capacity, width // heads, block, Format.FLOAT32, Format.FLOAT32)
        self.packed = layout._replace(words=aligned(attention.packed_words(layout)))
        # Rows past the last frame are packed too. No query sees them, but their weight of 0 must not meet a NaN.
        self.open_rows = np.zeros((round_up(block - 1 + longest_step, block), 2 * width), np.float32)
        self._scale = float(node.attrs["scale"])

    def jobs(self, qkv: np.ndarray, out: np.ndarray, cursor: _Cursor, open_keys: int, arena: Arena) -> list[Job]:
        packed, (frames, width) = self.packed, out.shape
        heads, size, no_centre = packed.heads, packed.head_size, np.zeros(width, np.float32)
        fresh = packed._replace(keys=open_keys)
        fresh = fresh._replace(words=arena.take(attention.packed_words(fresh)))
        arena.release(fresh.words)
        fresh_blocks = fresh.words.reshape(1, heads, ceil_div(open_keys, packed.block), -1)
        keys, values = (attention.Heads(part, size, 2 * width) for part in np.split(self.open_rows, 2, axis=1))
        queries, result = attention.Heads(qkv, size, 3 * width), attention.Heads(out, size, width)
        ranges = cursor.first_keys, cursor.last_keys
        return [
            scatter_job(self.open_rows[None, None], qkv[None, None, :, width:], cursor.row),
            attention.PackKeys(keys, values, no_centre, no_centre, fresh),
            scatter_job(packed.words.reshape(1, heads, -1, fresh_blocks.shape[3]), fresh_blocks, cursor.block),
            attention.Attend(queries, heads, frames, self._scale, *ranges, packed, no_centre, result),
        ]


class _StepProgram(Program):
    """A program whose attentions add to their caches: `frames` frames, among the first `open_keys` open rows."""

    def __init__(self, stepper: "CpuStepper", plan: Plan, frames: int, open_keys: int, arena: Arena) -> None:
        self._caches, self._cursor, self._open_keys = stepper.caches, stepper.cursor, open_keys
        super().__init__(plan, frames, stepper.runtime.policy, stepper.runtime.constants, arena, stepper.team)

    def _attention_jobs(self, node: Node, out: np.ndarray, wanted: Arithmetic) -> list[Job]:
        return self._caches[node].jobs(self._value(node.inputs[0]), out, self._cursor, self._open_keys, self._arena)


class CpuStepper:
    def __init__(self, halves: Halves, runtime: CpuRuntime, mask: Blocks, longest_step: int) -> None:
        self.runtime, self.team = runtime, Team(runtime.threads)
        self.positions = runtime.constants.floats(halves.positions)
        self._plans = {name: make_plan(halves.graph, (name,), mask) for name in ("stem", "output")}
        steps = [step for step in self._plans["output"].steps if step.node.op is packed_attention]
        # With the blocks of a masked `encode`, every sum runs in the same order as there.
        self._block = max((runtime.policy(step.site, False).block for step in steps), default=1)
        self.caches = {step.node: _Cache(step.node, len(self.positions), self._block, longest_step) for step in steps}
        self.cursor = _Cursor(*np.zeros((2, 1), np.int64), *np.zeros((2, longest_step), np.int32))
        self._programs: dict[tuple[str, int, int], Program] = {}

    def stem(self, mel: np.ndarray) -> np.ndarray:
        return self._program("stem", len(mel), 0).run({"mel": mel})["stem"]

    def body(self, frames: np.ndarray, step: Step) -> np.ndarray:
        cursor, count = self.cursor, len(frames)
        cursor.block[0], cursor.row[0] = divmod(step.start, self._block)
        cursor.first_keys[:count], cursor.last_keys[:count] = step.first_keys, step.last_keys
        end = step.start % self._block + count
        output = self._program("output", count, round_up(end, GRAIN)).run({"frames": frames})["output"]
        if closed := end - end % self._block:
            for cache in self.caches.values():
                cache.open_rows[: end - closed] = cache.open_rows[closed:end]
        return output

    def _program(self, name: str, frames: int, open_keys: int) -> Program:
        key = name, frames, open_keys
        if key not in self._programs:
            if len(self._programs) == PROGRAMS_KEPT:
                del self._programs[next(iter(self._programs))]
            self._programs[key] = in_arena(partial(_StepProgram, self, self._plans[name], frames, open_keys))
        return self._programs[key]
