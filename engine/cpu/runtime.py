"""The CPU runtime: shared weights, and a reused workspace for each concurrent call."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from ...kernels import scatter  # noqa: F401  compiled with the rest, for streams
from ...kernels.native import KERNELS, Job, compiled
from ..fused import Dense, dense
from ..graph import Graph
from ..masks import Mask
from ..plan import OPS_WITH_KERNELS, Plan, make_plan
from .constants import Constants
from .memory import Arena, aligned
from .policy import Policy
from .program import Program
from .threads import Team

PLANS_KEPT, PROGRAMS_KEPT = 16, 8


class Workspace:
    """Memory for one call at a time, and the programs most recently bound to it."""

    def __init__(self, constants: Constants, threads: int) -> None:
        self._constants, self._team = constants, Team(threads)
        self._programs: dict[tuple[Plan, int, Policy], Program] = {}
        self.memory = aligned(0)

    def program(self, plan: Plan, frames: int, policy: Policy) -> Program:
        key = plan, frames, policy
        program = self._programs.pop(key, None)
        while program is None:
            arena = Arena(self.memory)
            program = Program(plan, frames, policy, self._constants, arena, self._team)
            if arena.needed > len(self.memory):
                self._programs.clear()
                program, self.memory = None, aligned(arena.needed)
        self._programs[key] = program
        if len(self._programs) > PROGRAMS_KEPT:
            del self._programs[next(iter(self._programs))]
        return program


class CpuRuntime:
    def __init__(self, graph: Graph, policy: Policy, threads: int) -> None:
        for kernel in KERNELS.values():  # all of them, so that no later model finds one missing from the cache
            compiled(kernel)
        self.policy, self.threads = policy, threads
        self.plan = functools.lru_cache(PLANS_KEPT)(functools.partial(make_plan, graph))
        self.constants = Constants()
        self._idle: list[Workspace] = []
        self._load(self.plan(tuple(graph.outputs), None))

    def _load(self, plan: Plan) -> None:
        """Read every constant now: a bad one is reported at load, and the model's file is not needed again."""
        team = Team(self.threads)
        for node, site, _ in plan.steps:
            weight = Dense.of(node).weight if node.op is dense else None
            for source in node.inputs:
                if source is weight:
                    self.constants.weights(source, self.policy(site, plan.centring), team)
                elif source.is_constant and node.op in OPS_WITH_KERNELS:
                    self.constants.floats(source)

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        names: tuple[str, ...],
        mask: Mask | None = None,
        after_job: Callable[[Job], None] | None = None,
    ) -> dict[str, np.ndarray]:
        plan = self.plan(names, mask)
        frames = plan.graph.frames_of(feeds)
        # No lock, so a fork can find none held. A workspace whose call raised is not reused.
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self.constants, self.threads)
        results = workspace.program(plan, frames, self.policy).run(feeds, after_job)
        self._idle.append(workspace)
        return results
