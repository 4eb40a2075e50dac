"""Applying rules to a graph. A rule is a pure function from a node to an equal node, or to None."""

from collections.abc import Callable, Sequence

from . import ops, tensor_ops
from .errors import MelencError
from .graph import Graph, Node
from .masks import Blocks, Mask
from .shapes import Time

Private = Callable[[Node], bool]  # whether a node has a single reader, which may therefore absorb it
Rule = Callable[[Node, Private], Node | None]


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """One sweep from inputs to outputs, trying each rule in turn on each node."""
    new: dict[Node, Node] = {}
    uses: dict[Node, int] = {}
    for old in graph.nodes:
        inputs = tuple(new[source] for source in old.inputs)
        node = old if inputs == old.inputs else old.op(*inputs, **old.attrs)
        for rule in rules:
            node = rule(node, lambda source: uses.get(source) == 1) or node
        new[old] = node
        uses[node] = uses.get(node, 0) + graph.uses[old]
    return Graph({name: new[node] for name, node in graph.outputs.items()})


def masked(graph: Graph, mask: Mask | None) -> Graph:
    """The graph with every attention under a mask."""

    def rule(node: Node, private: Private) -> Node | None:
        if node.op is not ops.attention:
            return None
        frames, output, own = node.shape[0], graph.named.get("output", node).shape[0], mask
        if isinstance(mask, Blocks) and isinstance(frames, Time) and isinstance(output, Time):
            # A block's size counts output frames, and pooling may come between.
            own = Blocks(mask.size * max(1, output.divisor // frames.divisor), mask.left)
        return ops.attention(*node.inputs, **{**node.attrs, "mask": own})

    if mask and any(node.op is tensor_ops.softmax and not node.is_constant for node in graph.nodes):
        raise MelencError("this model takes no mask: some of its attention is in a form that was not recognised")
    return rewrite(graph, [rule]) if mask else graph
