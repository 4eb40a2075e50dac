"""The rewrites that turn an encoder block into five nodes: four `dense` and one `packed_attention`."""

from . import ops
from .fused import Dense, Norm, dense, packed_attention
from .graph import Graph, Node
from .rewrite import Private, rewrite


def product_to_dense(node: Node, private: Private) -> Node | None:
    if node.op not in (ops.linear, ops.conv) or node.is_constant:
        return None
    x, weight, bias = node.inputs
    return Dense(x, weight, bias, **node.attrs).node() if weight.is_constant and bias.is_constant else None


def _open_dense(node: Node, private: Private) -> Dense | None:
    """The node as a product whose epilogue can still be extended."""
    return Dense.of(node) if node.op is dense and private(node) and not node.attrs["add"] else None


def absorb_gelu(node: Node, private: Private) -> Node | None:
    if node.op is ops.gelu and (product := _open_dense(node.inputs[0], private)) and not product.gelu:
        return product._replace(gelu=True).node()
    return None


def absorb_residual(node: Node, private: Private) -> Node | None:
    if node.op is ops.add_positions:
        orders = [node.inputs]
    elif node.op is ops.add and node.inputs[0].shape == node.inputs[1].shape:
        orders = [node.inputs, node.inputs[::-1]]
    else:
        return None
    for source, residual in orders:
        if product := _open_dense(source, private):
            return product._replace(residual=residual).node()
    return None


def merge_projections(node: Node, private: Private) -> Node | None:
    """Queries, keys and values come from one product if they can, and are joined afterwards if not."""
    if node.op is not ops.attention:
        return None
    parts = [part for source in node.inputs if (part := _open_dense(source, private))]
    if len(parts) == 3 and all(part == Dense(parts[0].x, part.weight, part.bias) and part.is_linear for part in parts):
        weight = ops.concat(*(part.weight for part in parts), axis=0)
        bias = ops.concat(*(part.bias for part in parts), axis=0)
        return packed_attention(Dense(parts[0].x, weight, bias).node(), **node.attrs)
    return packed_attention(ops.concat(*node.inputs, axis=1), **node.attrs)


def absorb_norm(node: Node, private: Private) -> Node | None:
    if node.op is not dense:
        return None
    product = Dense.of(node)
    if product.x.op is not ops.layer_norm or not private(product.x) or product.norm or not product.is_linear:
        return None
    x, gain, shift = product.x.inputs
    return product._replace(x=x, norm=Norm(gain, shift, product.x.attrs["epsilon"])).node()


def fuse(graph: Graph) -> Graph:
    # A norm has three readers until the projections are merged.
    graph = rewrite(graph, [product_to_dense, absorb_gelu, absorb_residual, merge_projections])
    return rewrite(graph, [absorb_norm])
