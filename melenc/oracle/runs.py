"""Four runs of the model side by side, a tap at a time, so that only the current layer is in memory.

Two start from the mel and two restart from each of the backend's taps. In each pair, the float64 run gives the
backend's error and the simulated run gives its tolerance.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from tqdm import tqdm

from ..engine import ops
from ..engine.graph import Node, in_order
from ..engine.reference import Evaluate, Workers, walk
from .diagnosis import Fault, Trial
from .errors import tolerance_from
from .matching import Taps, unviewed
from .ranges import RESIDUAL_STREAM, Range, range_of
from .report import TapResult
from .rounding import FORMATS, Format

QUIET_SECONDS = 3  # a shorter run shows no progress


class Runs:
    def __init__(self, taps: Taps, rounding: Format, team: Workers, progress: bool) -> None:
        self._taps, self._rounding, self._team, self._progress = taps, rounding, team, progress
        named = taps.graph.named
        self._watched = {unviewed(node): name for name, node in named.items() if RESIDUAL_STREAM.fullmatch(name)}
        self._watched |= {unviewed(node): name for node, name in taps.names.items()}
        self._block_ends = {unviewed(node) for name, node in named.items() if re.fullmatch(r"layers\.\d+", name)}
        self._fault: Fault | None = None
        self.ranges: list[Range] = []

    def judge(self) -> list[TapResult]:
        steps = sum(bool(node.inputs) and not node.is_constant for node in in_order(self._taps))
        with self._bar("comparing", total=steps, unit="op") as bar:

            def watching(node: Node, arguments: Sequence[np.ndarray]) -> np.ndarray:
                value = self._team.apply(node, arguments)
                if node in self._watched:
                    self.ranges.append(range_of(self._watched[node], value))
                bar.update(not node.is_constant)
                return value

            return list(self._results(watching))

    def diagnose(self) -> Trial | None:
        """The mistake that explains the first bad tap, once `judge` has found one."""
        with self._bar("diagnosing", unit=" candidates") as bar:
            return self._fault.cause(self._rounding, bar.update) if self._fault else None

    def _bar(self, title: str, **options: Any) -> "tqdm[Any]":
        return tqdm(desc=title, delay=QUIET_SECONDS, mininterval=1, leave=False, disable=not self._progress, **options)

    def _results(self, reference: Evaluate) -> Iterator[TapResult]:
        simulate, all_good = partial(self._rounding.simulate, self._team), True
        restart: dict[Node, np.ndarray] = {}
        rough_restart: dict[Node, np.ndarray] = {}
        following = dict(pairwise(self._taps))
        from_mel = zip(self._run(reference, {}), self._run(simulate, {}), strict=True)
        restarted = zip(self._run(self._team.apply, restart), self._run(simulate, rough_restart), strict=True)
        for node, given in self._taps.items():
            restart.clear()
            rough_restart.clear()
            if np.isfinite(given).all():
                restart[node], rough_restart[node] = given, self._as_held(node, given, following.get(node, node))
            cumulative = next(from_mel)
            local = next(restarted) if len(self._taps) > 1 else cumulative
            result = self._result(node, given, cumulative, local)
            if all_good and not result.ok and restart and not self._taps.is_literal:
                self._fault = Fault(self._taps, node, local[0], result.local_tolerance, self._team)
            all_good &= result.ok
            yield result

    def _as_held(self, node: Node, given: np.ndarray, following: Node) -> np.ndarray:
        """A fused backend may go on from a wider value than it dumps. Attention's own rounding would swamp that."""
        is_as_narrow = FORMATS.get(self._taps.dtypes[node]) == self._rounding != FORMATS["float32"]
        if is_as_narrow and not any(step.op is ops.attention for step in self._taps.span(following)):
            return self._rounding.unrounded(given)
        return given

    def _run(self, evaluate: Evaluate, restart: Mapping[Node, np.ndarray]) -> Iterator[np.ndarray]:
        """Each tap's value in turn. If `restart` holds the tap by then, the run goes on from that value instead."""
        computed = {}

        def step(node: Node, arguments: Sequence[np.ndarray]) -> np.ndarray:
            value = evaluate(node, arguments)
            if node in self._taps:
                computed[node] = value
            return restart.get(node, value)

        return (computed.pop(node) for node, _ in walk(self._taps, self._taps.feeds, step) if node in self._taps)

    def _result(self, node: Node, given: np.ndarray, *pairs: tuple[np.ndarray, np.ndarray]) -> TapResult:
        taps, span, margin = self._taps, self._taps.span(node), self._rounding.margin
        cumulative, local = (taps.measure(given, exact) for exact, _ in pairs)
        is_past_stem = taps.names[node] != "stem"
        limits = [tolerance_from(taps.measure(rough, exact), margin, is_past_stem) for exact, rough in pairs]
        since = ["mel", *(taps.names[start] for start in taps.starts(span))][-1]
        blocks = len(self._block_ends.intersection(span))
        return TapResult(taps.names[node], taps.key(node), taps.dtypes[node], since, blocks, cumulative, local, *limits)
