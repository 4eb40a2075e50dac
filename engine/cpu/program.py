"""A plan bound to one input length and one workspace: tables of kernel jobs with every address filled in."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from ...kernels import rows
from ...kernels.native import Job
from .. import ops, reference
from ..errors import MelencError
from ..fused import Dense, Norm, packed_attention
from ..graph import Node
from ..plan import OPS_WITH_KERNELS, Plan, Step
from ..shapes import concrete
from . import jobs
from .constants import Constants
from .memory import Arena
from .policy import Arithmetic, Policy
from .threads import JobTable, Team


class Program:
    def __init__(self, plan: Plan, frames: int, policy: Policy, constants: Constants, arena: Arena, team: Team) -> None:
        self._graph, self._centring, self._frames, self._policy = plan.graph, plan.centring, frames, policy
        self._constants, self._arena, self._team = constants, arena, team
        self._buffers = {node: self._allocate(node) for node in plan.graph.inputs.values()}
        # Nothing here refers back to the program: a cycle would keep an outgrown workspace in memory.
        self._stages: list[JobTable | Node] = []
        pending: list[Job] = []
        for step in plan.steps:
            self._buffers[step.node] = self._allocate(step.node)
            if step.node.op in OPS_WITH_KERNELS:
                pending += self._jobs(step)
            else:
                self._stages += [*([JobTable(pending)] if pending else []), step.node]
                pending = []
            arena.release(*(self._buffers[node] for node in step.frees))
        self._stages += [JobTable(pending)] if pending else []

    def run(
        self, feeds: Mapping[str, np.ndarray], after_job: Callable[[Job], None] | None = None
    ) -> dict[str, np.ndarray]:
        for name, node in self._graph.inputs.items():
            self._value(node)[...] = feeds[name]
        for stage in self._stages:
            if isinstance(stage, JobTable):
                stage.run(self._team, after_job)
            else:
                self._run_in_numpy(stage)
        return {name: self._value(node).copy() for name, node in self._graph.outputs.items()}

    def _allocate(self, node: Node) -> np.ndarray:
        shape = concrete(node.shape, self._frames)
        if min(shape, default=1) < 1:
            raise MelencError(f"the input is too short: {node} would be empty")
        return self._arena.take(math.prod(shape))

    def _value(self, node: Node) -> np.ndarray:
        if node.is_constant:
            return self._constants.floats(node)
        return self._buffers[node].reshape(concrete(node.shape, self._frames))

    def _run_in_numpy(self, node: Node) -> None:
        arguments = (reference.constant_value(x) if x.is_constant else self._value(x) for x in node.inputs)
        self._value(node)[...] = reference.apply(node, arguments)

    def _rows(self, x: Node, norm: Norm | None) -> rows.Rows:
        plain = jobs.rows_of(self._value(x))
        if norm is None:
            return plain
        gain, shift = self._value(norm.gain), self._value(norm.shift)
        return plain._replace(normalise=True, epsilon=float(norm.epsilon), gain=gain, shift=shift)

    def _jobs(self, step: Step) -> list[Job]:
        node, out = step.node, self._value(step.node)
        if node.op is ops.layer_norm:
            x, gain, shift = node.inputs
            return [rows.Norm(self._rows(x, Norm(gain, shift, node.attrs["epsilon"])), out)]
        make = self._attention_jobs if node.op is packed_attention else self._dense_jobs
        return make(node, out, self._policy(step.site, self._centring))

    def _attention_jobs(self, node: Node, out: np.ndarray, wanted: Arithmetic) -> list[Job]:
        qkv, heads, scale = self._value(node.inputs[0]), node.attrs["heads"], float(node.attrs["scale"])
        return jobs.self_attention(qkv, heads, scale, node.attrs.get("mask"), out, wanted.supported(), self._arena)

    def _dense_jobs(self, node: Node, out: np.ndarray, wanted: Arithmetic) -> list[Job]:
        product = Dense.of(node)
        source = self._rows(product.x, product.norm)
        source = source._replace(
            length=len(out),
            width=math.prod(concrete(product.weight.shape)[1:]),
            stride=product.stride * source.width,
            start=-product.padding[0] * source.width,
        )
        weights = self._constants.weights(product.weight, wanted, self._team)
        residual = self._value(product.residual) if product.residual else None
        if residual is not None and len(residual) < len(out):
            raise MelencError(f"the input is too long: {len(out)} frames for {len(residual)} positions")
        bias, threads = self._value(product.bias), self._team.threads
        return jobs.product(
            source, weights, bias, product.gelu, residual, out, wanted.supported(), self._arena, threads
        )
