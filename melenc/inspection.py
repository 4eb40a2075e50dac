"""What a model is, and what it becomes: the facts behind `melenc inspect`."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .engine import ops, tensor_ops
from .engine.fused import dense, packed_attention
from .engine.fusion import fuse
from .engine.graph import Graph, Node, placeholder, stored
from .engine.lifting import Lifting
from .engine.plan import OPS_WITH_KERNELS
from .engine.shapes import concrete
from .loading import read_model
from .models.coreml.bundle import Bundle, Source, is_coreml, read_bundle
from .models.coreml.encoder import NotAnEncoder, as_encoder
from .models.coreml.syntax import Blob, Function, Inline, Statement, Value, Variable
from .models.model import Model

ENCODINGS = {
    "constexpr_affine_dequantize": "affine",
    "constexpr_blockwise_shift_scale": "blockwise",
    "constexpr_lut_to_dense": "palettised",
    "constexpr_lut_to_sparse": "sparse palettised",
    "constexpr_sparse_blockwise_shift_scale": "sparse blockwise",
    "constexpr_sparse_to_dense": "sparse",
}


@dataclass(frozen=True)
class Inspection:
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    architecture: Mapping[str, str]  # empty if it is not an encoder
    ops_before: Counter[str]
    ops_after: Counter[str]
    ops_in_numpy: Counter[str]
    weight_bytes: Counter[str]
    flops: int  # of the products, at the longest input


def inspect(source: Source) -> Inspection:
    if is_coreml(source):
        return _of_program(read_bundle(source, needs_weights=False))
    model = read_model(source)
    inputs = {"mel": f"({model.n_mels}, T)"}
    outputs = {"output": f"({', '.join(map(str, model.graph.outputs['output'].shape))})"}
    weights: Counter[str] = Counter()
    for node in model.graph.nodes:
        if node.op is stored and node.attrs["name"]:
            value = node.attrs["read"]()
            weights[f"dense {value.dtype}"] += value.nbytes
    return _inspection(inputs, outputs, _counts(_computed(model.graph)), weights, model)


def _of_program(bundle: Bundle) -> Inspection:
    function = bundle.function
    try:
        found: Model | Graph = as_encoder(bundle)
    except NotAnEncoder:
        found = Lifting(bundle.graph()).graph
    inputs = {name: str(declared) for name, declared in function.inputs.items()}
    outputs = {name: str(function.types[name]) for name in function.outputs}
    before = Counter(statement.op for statement in function.statements)
    return _inspection(inputs, outputs, before, _blob_bytes(function), found)


def _inspection(
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    before: Counter[str],
    weights: Counter[str],
    found: Model | Graph,
) -> Inspection:

    graph, frames = (found.graph, found.max_frames) if isinstance(found, Model) else (found, 0)
    after = _computed(fuse(graph))
    in_numpy = _counts(node for node in after if node.op not in OPS_WITH_KERNELS)
    architecture = _architecture(found) if isinstance(found, Model) else {}
    flops = sum(_flops(node, frames) for node in after)
    return Inspection(inputs, outputs, architecture, before, _counts(after), in_numpy, weights, flops)


def _computed(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if not node.is_constant and node.op is not placeholder]


def _counts(nodes: Iterable[Node]) -> Counter[str]:
    return Counter(node.op.name for node in nodes)


def _flops(node: Node, frames: int) -> int:
    """Two for each multiplication in a product."""
    result, *inputs = (concrete(value.shape, frames) for value in (node, *node.inputs))
    if node.op in (dense, ops.linear, ops.conv, tensor_ops.convolve):
        return 2 * math.prod(result) * math.prod(inputs[1][1:])
    if node.op is tensor_ops.matmul:
        return 2 * math.prod(result) * inputs[0][-1]
    return 4 * math.prod(result) * result[0] if node.op is packed_attention else 0


def _architecture(model: Model) -> dict[str, str]:
    named, (frames, width) = model.graph.named, model.output_shape(model.max_frames)
    attentions = [node for node in model.graph.nodes if node.op is ops.attention]
    facts: dict[str, list[object]] = {
        "mels": [model.n_mels],
        "input frames": [f"{'exactly' if model.has_fixed_length else 'up to'} {model.max_frames}"],
        "output frames": [frames],
        "width": [width],
        "blocks": [sum(name.startswith("layers.") and name.count(".") == 1 for name in named)],
        "attentions": [len(attentions)],
        "heads": [node.attrs["heads"] for node in attentions],
        "MLP width": [node.shape[-1] for name, node in named.items() if name.endswith(".mlp_hidden")],
    }
    return {name: " or ".join(dict.fromkeys(map(str, values))) for name, values in facts.items() if values}


def _blob_bytes(function: Function) -> Counter[str]:
    """Each blob once, under the first op that decompresses it."""
    constants: dict[str, Value] = {}
    found: dict[tuple[str, int], tuple[str, int]] = {}
    for statement in function.statements:
        if statement.op == "const":
            constants[statement.results[0][0]] = statement.arguments["val"]
        for value in statement.arguments.values():
            blob = constants.get(value.name) if isinstance(value, Variable) else value
            if isinstance(blob, Blob) and (statement.op in ENCODINGS or blob[1:] not in found):
                found[blob[1:]] = _encoding(statement, function) or f"dense {blob.type.element}", blob.bytes
    totals: Counter[str] = Counter()
    for encoding, size in found.values():
        totals[encoding] += size
    return totals


def _encoding(statement: Statement, function: Function) -> str | None:
    table = statement.arguments.get("lut")
    if not isinstance(table, Variable | Blob | Inline):
        return ENCODINGS.get(statement.op)
    shape = (function.types[table.name] if isinstance(table, Variable) else table.type).shape
    return f"{ENCODINGS[statement.op]}, {shape[-2:][0].bit_length() - 1}-bit"
