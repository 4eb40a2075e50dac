"""What to run and in which order, for any device: the fused nodes, where each sits, and when values die."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from . import ops
from .fused import Dense, dense, packed_attention
from .fusion import fuse
from .graph import Graph, Node, placeholder
from .masks import Blocks, Mask
from .rewrite import masked

OPS_WITH_KERNELS = (dense, packed_attention, ops.layer_norm)  # any other node runs its NumPy definition

Role = Literal["stem", "qkv", "attention", "out", "up", "down", "other"]


class Site(NamedTuple):
    """A node's place in the encoder, found from the graph's structure. A precision chooses formats by it."""

    role: Role
    block: int
    blocks: int


class Step(NamedTuple):
    node: Node
    site: Site
    frees: tuple[Node, ...]  # the values that no later step reads


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    steps: tuple[Step, ...]
    centring: bool  # whether products may use the mean over all frames, which a causal mask forbids


def _attentions_upstream(graph: Graph) -> dict[Node, int]:
    counts: dict[Node, int] = {}
    for node in graph.nodes:
        before = max((counts[source] for source in node.inputs), default=0)
        counts[node] = before + (node.op in (ops.attention, packed_attention))
    return counts


def _role(node: Node, attentions: int) -> Role:
    if node.op is not dense:
        return "attention" if node.op is packed_attention else "other"
    product = Dense.of(node)
    if product.x.op is packed_attention:
        return "out"
    if product.norm or product.x.op is ops.layer_norm:
        return "up" if product.gelu else "qkv"
    return "down" if attentions else "stem"


def make_plan(model: Graph, names: tuple[str, ...], mask: Mask | None = None) -> Plan:
    """The plan for some named values. Sites count the whole model's blocks, so an early exit changes no result."""
    blocks = max(_attentions_upstream(model).values())
    graph = fuse(masked(model.select(names), mask))
    attentions, readers = _attentions_upstream(graph), graph.uses.copy()
    steps = []
    for node in graph.nodes:
        if node.is_constant or node.op is placeholder:
            continue
        role = _role(node, attentions[node])
        block = attentions[node] if role == "qkv" else max(0, attentions[node] - 1)
        readers.subtract(node.inputs)
        frees = tuple(source for source in dict.fromkeys(node.inputs) if not readers[source] and not source.is_constant)
        steps.append(Step(node, Site(role, block, blocks), frees))
    return Plan(graph, tuple(steps), centring=not isinstance(mask, Blocks))
