"""Finding an encoder's named values in a graph that came without them, from its structure."""

from ..engine import ops
from ..engine.graph import Node, Op, in_order


def _sources(node: Node) -> list[Node]:
    return [source for source in node.inputs if not source.is_constant]


def _residual_stream(output: Node) -> tuple[Node, list[tuple[Node, Node]]]:
    """Where the stream starts, and each (sum, branch) along it."""
    depth: dict[Node, int] = {}
    for node in in_order([output], lambda node: node.is_constant):
        depth[node] = max((depth[source] + 1 for source in _sources(node)), default=0)
    x, sums = output, []
    while len(sources := _sources(x)) == 1:
        x = sources[0]
    while x.op is ops.add and len(sources := _sources(x)) == 2 and len(x.shape) == 2:
        skip, branch = sorted(sources, key=depth.__getitem__)
        sums.append((x, branch))
        x = skip
    return x, sums[::-1]


def _chain(node: Node, *steps: tuple[Op, str]) -> dict[str, Node]:
    """Names for a node, its first input and so on, for as long as they are the expected ops. "" skips one."""
    names = {}
    for op, name in steps:
        if node.op is not op:
            break
        names[name], node = node, node.inputs[0]
    return {name: node for name, node in reversed(names.items()) if name}


def _attention_taps(branch: Node) -> dict[str, Node]:
    names = _chain(branch, (ops.linear, "attention_out"), (ops.attention, "attention"))
    if "attention" not in names:
        return names
    q, k, v = names["attention"].inputs
    return _chain(q, (ops.linear, ""), (ops.layer_norm, "attention_norm")) | {"q": q, "k": k, "v": v} | names


def find_taps(output: Node) -> dict[str, Node]:
    """The names that `whisper.build` gives, in its order, for as much of the graph as has Whisper's form."""
    stem, sums = _residual_stream(output)
    if not sums or len(sums) % 2:
        return {"output": output}
    taps = {"stem": stem}
    for index, ((middle, attention), (block, mlp)) in enumerate(zip(sums[::2], sums[1::2], strict=True)):
        names = _attention_taps(attention) | {"middle": middle}
        names |= _chain(
            mlp, (ops.linear, "mlp_out"), (ops.gelu, "mlp_hidden"), (ops.linear, ""), (ops.layer_norm, "mlp_norm")
        )
        taps |= {f"layers.{index}.{name}": node for name, node in names.items()} | {f"layers.{index}": block}
    return taps | {"output": output}
