"""A plan bound to a number of clips and their greatest length: CUDA graphs over memory of its own."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...kernels.cuda.layout import FLOAT, HALF, Matrix, row_bytes
from ...kernels.cuda.rows import Clips, Spans
from .. import ops, reference
from ..errors import MelencError
from ..fused import Dense, dense, head_size, packed_attention
from ..graph import Node
from ..plan import OPS_WITH_KERNELS, Plan, Step
from ..shapes import Time, concrete
from .constants import Constants
from .jobs import HEAD_SIZES, HalfNormed, Jobs, NextNorm
from .memory import Heap, padded
from .ranges import Ranges


def takes_batches(plan: Plan) -> bool:
    """Whether clips can share a run: kernels must do all of it, and every value must be rows of one clip."""
    values = [node for node in plan.graph.nodes if not node.is_constant]
    return (
        all(len(node.shape) == 2 and isinstance(node.shape[1], int) for node in values)
        and all(node.op in OPS_WITH_KERNELS and not node.inputs[0].is_constant for node, _, _ in plan.steps)
        and not any(node.is_constant for node in plan.graph.outputs.values())
    )


def flat_shape(node: Node, frames: int) -> tuple[int, int]:
    """The rows and the width of one clip's value."""
    shape = concrete(node.shape, frames)
    if min(shape, default=1) < 1:
        raise MelencError(f"the input is too short: {node} would be empty")
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def _reads_an_operand(node: Node, format: int) -> bool:
    if node.op is not dense:
        return node.op is packed_attention and head_size(node) in HEAD_SIZES
    product = Dense.of(node)
    return not product.norm and (product.is_linear or (format == HALF and concrete(product.weight.shape)[-1] % 2 == 0))


def _operands(plan: Plan, format: int) -> set[Node]:
    """The values that a kernel can write straight in the format of its reader's operand."""
    operands = set()
    for node, _, _ in plan.steps:
        x = node.inputs[0]
        if _reads_an_operand(node, format):
            is_sum = x.op is dense and Dense.of(x).residual
            if x.op in OPS_WITH_KERNELS and not x.is_constant and not is_sum and plan.graph.uses[x] == 1:
                operands.add(x)
    return operands


def _run_in_numpy(heap: Heap, node: Node, frames: int, matrices: dict[Node, Matrix]) -> None:
    def value(source: Node) -> np.ndarray:
        if source.is_constant:
            return reference.constant_value(source)
        matrix = matrices[source]
        rows = heap.download(matrix.address, (matrix.rows, matrix.columns))
        return rows[:, : flat_shape(source, frames)[1]].reshape(concrete(source.shape, frames))

    heap.upload(padded(reference.apply(node, map(value, node.inputs))), matrices[node].address)


class Program:
    """Before `run`, each clip's inputs go in `clip_of(node, index)`, and its length in frames at `lengths`."""

    def __init__(self, plan: Plan, ranges: Ranges, count: int, frames: int, constants: Constants, jobs: Jobs) -> None:
        self._count, self._frames, self._constants, self._jobs, self.heap = count, frames, constants, jobs, jobs.heap
        self.lengths = self.heap.allocate(4 * count)
        self._operands, self._shared_norms = _operands(plan, jobs.format), ranges.shared_norms
        self._half_normed: dict[Node, HalfNormed | None] = {}  # by their readers
        self._matrices = {node: self._take(node) for node in plan.graph.inputs.values()}
        self._stages: list[Callable[[], None]] = []
        for step in plan.steps:
            self._add(step)
            used = [self._matrices[node] for node in step.frees]
            self.heap.release(*(matrix for matrix in used if matrix != self._matrices[step.node]))
        self._record()

    def run(self) -> None:
        for stage in self._stages:
            stage()

    def clip_of(self, node: Node, index: int) -> Matrix:
        matrix = self._matrix(node)
        rows = matrix.rows // self._count
        return Matrix(matrix.address + index * rows * row_bytes(matrix), rows, matrix.columns, FLOAT)

    def _record(self) -> None:
        if self._jobs.launches:
            self._stages.append(self.heap.gpu.record(self._jobs.launches))
            self._jobs.launches = []

    def _take(self, node: Node) -> Matrix:
        rows, width = flat_shape(node, self._frames)
        return self.heap.take(self._count * rows, width, self._jobs.format if node in self._operands else FLOAT)

    def _matrix(self, node: Node) -> Matrix:
        return self._constants.matrix(node) if node.is_constant else self._matrices[node]

    def _clips(self, node: Node) -> Clips:
        length = node.shape[0]
        offset, divisor = (length.offset, length.divisor) if isinstance(length, Time) else (0, 0)
        return Clips(self._count, flat_shape(node, self._frames)[0], self.lengths, offset, divisor)

    def _add(self, step: Step) -> None:
        node, x = step.node, step.node.inputs[0]
        if node.op is dense:
            self._matrices[node] = self._dense(Dense.of(node), step)
            return
        self._matrices[node] = out = self._take(node)
        if node.op is packed_attention:
            heads, scale, mask = node.attrs["heads"], node.attrs["scale"], node.attrs.get("mask")
            self._jobs.attention(self._matrix(x), self._clips(x), heads, head_size(node), scale, mask, out)
        elif node.op is ops.layer_norm:
            self._normalise(x, node.inputs[1], node.inputs[2], node.attrs["epsilon"], out)
        else:
            self._record()
            self._stages.append(partial(_run_in_numpy, self.heap, node, self._frames, self._matrices))

    def _normalise(self, x: Node, gain: Node, shift: Node, epsilon: float, out: Matrix) -> None:
        width = flat_shape(x, self._frames)[1]
        self._jobs.normalise(self._matrix(x), width, self._matrix(gain), self._matrix(shift), epsilon, out)

    def _dense(self, product: Dense, step: Step) -> Matrix:
        layer, adds = self._constants.layer(product), product.residual is not None
        out = self._residual(product.residual, step) if product.residual else self._take(step.node)
        x = self._half_normed.pop(step.node, None) or self._operand(product, layer.weights.matrix.columns, out.rows)
        if (norm := self._shared_norms.get(step.node)) and norm.reader in self._operands:
            width, epsilon = flat_shape(step.node, self._frames)[1], norm.reader.attrs["epsilon"]
            next_norm = NextNorm(self._constants.gain(norm), norm.scale, width, epsilon)
            self._half_normed[norm.reader] = self._jobs.product(x, layer, product.gelu, out, adds, next_norm)
        else:
            self._jobs.product(x, layer, product.gelu, out, adds)
        if isinstance(x, HalfNormed):
            self.heap.release(x.operand, x.moments)
        elif x != self._matrix(product.x):
            self.heap.release(x)
        return out

    def _operand(self, product: Dense, depth: int, rows: int) -> Matrix:
        x = self._matrix(product.x)
        if x.format != FLOAT and product.is_linear:
            return x
        operand = self.heap.take(rows, depth, self._jobs.format)
        if product.norm:
            self._normalise(product.x, *product.norm, operand)
        else:
            *taps, width = concrete(product.weight.shape)[1:]
            spans = Spans(math.prod(taps), width, width, 1, 0, product.stride, -product.padding[0])
            self._jobs.gather(x, self._clips(product.x), spans, operand)
        return operand

    def _residual(self, residual: Node, step: Step) -> Matrix:
        """A matrix for a product to add to: the residual itself if nothing else needs it, or else a copy."""
        (rows, width), clips = flat_shape(step.node, self._frames), self._clips(residual)
        if clips.rows < rows:
            raise MelencError(f"the input is too long: {rows} frames for {clips.rows} positions")
        if residual in step.frees and clips.rows == rows:
            return self._matrices[residual]
        out = self._take(step.node)
        self._jobs.gather(self._matrix(residual), clips, Spans(1, width, width), out)
        return out
