"""Finding the mistake that turns the reference into the backend, between its last good taps and its first bad one."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ..engine.graph import Node
from ..engine.reference import Workers, value_of, walk
from .errors import Tolerance, tolerance_from
from .matching import Taps
from .mistakes import Knob, Mistake, families
from .rounding import Format

RESEMBLANCE = 0.2  # the cosine between a probe's effect and the fault, above which its family is searched
WIDEST_FAMILY = 20  # no probe has this many times the effect of another mistake in its family
MOST_LEFT = 0.6  # a cause must leave no more than this share of the fault, however wide the tolerance
CONCLUSIVE = 0.1  # a mistake that leaves less, and is within the tolerance, ends the search
FITTING_STEPS, LEAST_GAIN = 8, 0.97
MOST_NODES_KEPT = 64  # of the span: a block's worth


class Trial(NamedTuple):
    cause: str
    mistake: Mistake
    left: float  # the share of the fault's norm that it does not explain
    used: float  # the share of the tolerance that is then used


class Fault:
    """A bad tap, which can be computed again from the good taps before it with a mistake planted."""

    def __init__(self, taps: Taps, node: Node, reference: np.ndarray, tolerance: Tolerance, team: Workers) -> None:
        """`reference` and `tolerance` are the tap's local ones."""
        self._node, self._given, self._reference, self._tolerance = node, taps[node], reference, tolerance
        self._team, self._measure = team, taps.measure
        self._difference = np.subtract(self._given, reference, dtype=np.float64).ravel()
        self._span = taps.span(node)
        self._known = taps.feeds | {start: taps[start] for start in taps.starts(self._span)}
        self._unchanged, self._in_float32 = self._known, partial(team.apply, dtype=np.float32)
        self._families = families(taps.graph, self._span, taps.frames)

    def cause(self, rounding: Format, on_trial: Callable[[], object]) -> Trial | None:
        if len(self._span) <= MOST_NODES_KEPT:  # then a trial computes only what its mistake changes
            steps = walk([self._node], self._known, self._in_float32)
            self._unchanged = {node: value for node, value in steps if not node.is_constant}
        best = None
        for trial in self._search():
            on_trial()
            if trial.left < MOST_LEFT and (best is None or trial.left < best.left):
                best = trial
                if trial.left < CONCLUSIVE and trial.used <= 1:
                    break
        return best if best and (best.used <= 1 or self._passes_under(best.mistake, rounding)) else None

    def _search(self) -> Iterator[Trial]:
        """A probe of every family, then the rest of those that resemble the fault."""
        leads = []
        for family in self._families:
            probe, effect = self._try(family.cause, family.mistakes[0])
            yield probe
            size, fault = np.linalg.norm(effect), np.linalg.norm(self._difference)
            cosine = float(effect @ self._difference / size / fault)
            resemblance = abs(cosine) if family.knob and not family.knob.logarithmic else cosine
            if resemblance > RESEMBLANCE and (family.knob or size < fault * WIDEST_FAMILY):
                leads.append((resemblance / len(family.mistakes), family, effect if family.knob else None))
        for _, family, probed in sorted(leads, key=lambda lead: -lead[0]):  # the most promise for the cost first
            yield from (self._try(family.cause, mistake)[0] for mistake in family.mistakes[1:])
            if family.knob and probed is not None and (fitted := self._fit(family.cause, family.knob, probed)):
                yield fitted

    def _fit(self, cause: str, knob: Knob, probed: np.ndarray) -> Trial | None:
        """The usual wrong values, then secant steps from the two best for as long as they promise a gain."""
        position, value_at = (math.log, math.exp) if knob.logarithmic else (float, float)
        points = [(position(knob.right), np.zeros_like(probed)), (position(knob.tried_first[0]), probed)]
        waiting, trials = list(knob.tried_first[1:]), {}
        for _ in range(len(waiting) + FITTING_STEPS):
            points = sorted(points, key=lambda point: float(np.linalg.norm(self._difference - point[1])))[:2]
            if waiting:
                value = waiting.pop(0)
            else:
                (best, effect), (other, other_effect) = points
                left, direction = self._difference - effect, other_effect - effect
                step = float(left @ direction / (direction @ direction))
                if not np.linalg.norm(left - step * direction) < LEAST_GAIN * np.linalg.norm(left):
                    break
                value = value_at(best + float(np.clip(step * (other - best), -2, 2)))
            trials[value], effect = self._try(cause, knob.mistake(value))
            points.append((position(value), effect))
        value = min(trials, key=lambda value: trials[value].left, default=knob.right)
        return trials.get(value) if knob.is_telling(value) else None

    def _try(self, cause: str, mistake: Mistake) -> tuple[Trial, np.ndarray]:
        """The trial, and the change that the mistake makes. Float32 halves the time and is close enough."""
        value = value_of(self._planted(mistake), self._unchanged, self._in_float32)
        effect = np.subtract(value, self._reference, dtype=np.float64).ravel()
        left = float(np.linalg.norm(self._difference - effect) / np.linalg.norm(self._difference))
        return Trial(cause, mistake, left, self._tolerance.used_by(self._measure(self._given, value))), effect

    def _passes_under(self, mistake: Mistake, rounding: Format) -> bool:
        """A mistake can amplify rounding, as a missing scale does, so its tolerance is derived anew."""
        node = self._planted(mistake)
        exact = value_of(node, self._known, self._team.apply)
        simulated = value_of(node, self._known, partial(rounding.simulate, self._team))
        tolerance = tolerance_from(self._measure(simulated, exact), rounding.margin)
        return tolerance.used_by(self._measure(self._given, exact)) <= 1

    def _planted(self, mistake: Mistake) -> Node:
        wrong = set(mistake.nodes)
        new: dict[Node, Node] = {}
        for node in self._span:
            inputs = tuple(new.get(source, source) for source in node.inputs)
            if node in wrong:
                new[node] = mistake.change(node, inputs)
            elif inputs != node.inputs:
                new[node] = node.op(*inputs, **node.attrs)
        return new[self._node]
