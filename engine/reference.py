"""The oracle: any graph, node by node, in float64."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from threadpoolctl import threadpool_limits

from .graph import Graph, Node, in_order
from .masks import Mask
from .rewrite import masked


def apply(node: Node, arguments: Iterable[np.ndarray]) -> np.ndarray:
    """A node's value from its inputs' values. An op that computes does so in float64."""
    if not node.op.rearranges:
        arguments = (x if x.dtype.kind in "biu" else x.astype(np.float64, copy=False) for x in arguments)
    return node.op.evaluate(*arguments, **node.attrs)


def walk(outputs: Iterable[Node], known: Mapping[Node, np.ndarray]) -> Iterator[tuple[Node, np.ndarray]]:
    """Yield each node that the outputs need with its value, keeping a value only until its last reader."""
    order = list(in_order(outputs, known.__contains__))
    readers = Counter(source for node in order if node not in known for source in node.inputs)
    values: dict[Node, np.ndarray] = {}
    for node in order:
        if node in known:
            value = known[node]
        else:
            value = apply(node, [values[source] for source in node.inputs])
            for source in node.inputs:
                readers[source] -= 1
                if not readers[source]:
                    del values[source]
        if readers[node]:
            values[node] = value
        yield node, value


def constant_value(node: Node) -> np.ndarray:
    """The value of a constant, in the dtype that it was stored in unless arithmetic made it."""
    return next(value for current, value in walk([node], {}) if current is node)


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
        with threadpool_limits(self.threads):
            values = {node: value for node, value in walk(graph.outputs.values(), known) if node in wanted}
        return {name: np.array(values[node], np.float64, order="C") for name, node in graph.outputs.items()}
