"""The oracle: any graph, node by node, in float64."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from threadpoolctl import ThreadpoolController

from . import ops
from .graph import Graph, Node, in_order
from .masks import Mask
from .rewrite import masked

ROWS_AT_ONCE = 128  # their attention scores stay in cache

# BLAS's thread count is the whole process's. Of concurrent calls, the last to end restores what the first one found.
_blas_limits: list[Any] = []
_blas_lock = Lock()
os.register_at_fork(before=_blas_lock.acquire, after_in_parent=_blas_lock.release, after_in_child=_blas_lock.release)

Evaluate = Callable[[Node, Sequence[np.ndarray]], np.ndarray]


def _operands(node: Node, arguments: Iterable[np.ndarray], dtype: DTypeLike) -> list[np.ndarray]:
    return [x if node.op.rearranges or x.dtype.kind in "biu" else x.astype(dtype, copy=False) for x in arguments]


def apply(node: Node, arguments: Iterable[np.ndarray]) -> np.ndarray:
    """A node's value from its inputs' values. An op that computes does so in float64."""
    return node.op.evaluate(*_operands(node, arguments, np.float64), **node.attrs)


class Workers:
    """Threads for the ops that NumPy would run on one. Products are left to BLAS's own threads."""

    def __init__(self, pool: ThreadPoolExecutor, blas: ThreadpoolController) -> None:
        self._pool, self._blas = pool, blas

    def by_rows(self, function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
        """`function(x)`, for a function that treats each row alone and keeps the shape."""
        result, on_errors = np.empty(x.shape, x.dtype), np.geterr()

        def fill(start: int) -> None:
            with np.errstate(**on_errors):
                result[start : start + ROWS_AT_ONCE] = function(x[start : start + ROWS_AT_ONCE])

        with self._blas.limit(limits=1):
            list(self._pool.map(fill, range(0, len(x), ROWS_AT_ONCE)))
        return result

    def apply(self, node: Node, arguments: Sequence[np.ndarray], dtype: DTypeLike = np.float64) -> np.ndarray:
        """As the function `apply`, in any dtype."""
        operands = _operands(node, arguments, dtype)
        rows_are_independent = node.op in (ops.gelu, ops.layer_norm, ops.attention) and not node.attrs.get("mask")
        if rows_are_independent and len(node.shape) == 2:
            return self.by_rows(lambda rows: node.op.evaluate(rows, *operands[1:], **node.attrs), operands[0])
        return node.op.evaluate(*operands, **node.attrs)


@contextmanager
def workers(threads: int) -> Iterator[Workers]:
    blas = ThreadpoolController().select(user_api="blas")
    with _blas_lock:
        _blas_limits.append(blas.limit(limits=threads))
    try:
        with ThreadPoolExecutor(threads) as pool:
            yield Workers(pool, blas)
    finally:
        with _blas_lock:
            _blas_limits.pop().restore_original_limits()


def walk(
    outputs: Iterable[Node], known: Mapping[Node, np.ndarray], evaluate: Evaluate = apply
) -> Iterator[tuple[Node, np.ndarray]]:
    """Yield each node that the outputs need with its value, keeping a value only until its last reader."""
    order = list(in_order(outputs, known.__contains__))
    readers = Counter(source for node in order if node not in known for source in node.inputs)
    values: dict[Node, np.ndarray] = {}
    for node in order:
        if node in known:
            value = known[node]
        else:
            value = evaluate(node, [values[source] for source in node.inputs])
            for source in node.inputs:
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
        if readers[node]:
            values[node] = value
        yield node, value


def value_of(node: Node, known: Mapping[Node, np.ndarray], evaluate: Evaluate = apply) -> np.ndarray:
    return next(value for current, value in walk([node], known, evaluate) if current is node)


def constant_value(node: Node) -> np.ndarray:
    """The value of a constant, in the dtype that it was stored in unless arithmetic made it."""
    return value_of(node, {})


class Reference:
    """The runtime of `precision="reference"`."""

    def __init__(self, graph: Graph, threads: int) -> None:
        self.graph, self.threads = graph, threads

    def run(
        self, feeds: Mapping[str, np.ndarray], names: tuple[str, ...], mask: Mask | None = None
    ) -> dict[str, np.ndarray]:
        graph = masked(self.graph.select(names), mask)
        graph.frames_of(feeds)
        known = {node: feeds[name] for name, node in graph.inputs.items()}
        wanted = set(graph.outputs.values())
        with workers(self.threads) as team:
            values = {node: value for node, value in walk(graph.outputs.values(), known, team.apply) if node in wanted}
        return {name: np.array(values[node], np.float64, order="C") for name, node in graph.outputs.items()}
