"""Whisper's encoder as a graph, from tensors under transformers' names."""

from collections.abc import Mapping

import numpy as np

from ..engine import ops
from ..engine.errors import MelencError
from ..engine.graph import Graph, Node, constant, placeholder
from ..engine.pooling import average_pool
from ..engine.shapes import Time, concrete
from .model import Model

EPSILON = 1e-5
STRIDE = 2


class _Builder:
    def __init__(self, tensors: Mapping[str, Node], heads: int) -> None:
        self._tensors, self._heads = tensors, heads
        self.unused = set(tensors)
        self.named: dict[str, Node] = {}

    def tensor(self, name: str, *shape: int | None) -> Node:
        """A tensor of this shape; None stands for any size."""
        if name not in self._tensors:
            raise MelencError(f"the checkpoint has no tensor {name}")
        node = self._tensors[name]
        fits = all(size in (None, actual) and actual != 0 for size, actual in zip(shape, node.shape, strict=False))
        if len(node.shape) != len(shape) or not fits:
            expected = ", ".join("n" if size is None else str(size) for size in shape)
            raise MelencError(f"the checkpoint's {name} has shape {node.shape}, not ({expected})")
        self.unused.discard(name)
        return node

    def tap(self, name: str, node: Node) -> Node:
        self.named[name] = node
        return node

    def conv(self, x: Node, name: str, width: int, stride: int) -> Node:
        weight = ops.transpose(self.tensor(f"{name}.weight", width, _width(x), 3), axes=(0, 2, 1))
        return ops.conv(x, weight, self.tensor(f"{name}.bias", width), stride=stride, padding=(1, 1))

    def linear(self, x: Node, name: str, width: int | None) -> Node:
        weight = self.tensor(f"{name}.weight", width, _width(x))
        columns = concrete(weight.shape)[0]
        if name.endswith("k_proj") and f"{name}.bias" not in self._tensors:
            return ops.linear(x, weight, constant(np.zeros(columns, np.float16)))
        return ops.linear(x, weight, self.tensor(f"{name}.bias", columns))

    def norm(self, x: Node, name: str) -> Node:
        gain, shift = self.tensor(f"{name}.weight", _width(x)), self.tensor(f"{name}.bias", _width(x))
        return ops.layer_norm(x, gain, shift, epsilon=EPSILON)

    def block(self, x: Node, name: str) -> Node:
        width = _width(x)
        h = self.tap(f"{name}.attention_norm", self.norm(x, f"{name}.self_attn_layer_norm"))
        q, k, v = (self.tap(f"{name}.{p}", self.linear(h, f"{name}.self_attn.{p}_proj", width)) for p in "qkv")
        h = ops.attention(q, k, v, heads=self._heads, scale=(width // self._heads) ** -0.5)
        h = self.linear(self.tap(f"{name}.attention", h), f"{name}.self_attn.out_proj", width)
        x = self.tap(f"{name}.middle", ops.add(x, self.tap(f"{name}.attention_out", h)))
        h = self.tap(f"{name}.mlp_norm", self.norm(x, f"{name}.final_layer_norm"))
        h = self.tap(f"{name}.mlp_hidden", ops.gelu(self.linear(h, f"{name}.fc1", None)))
        return self.tap(name, ops.add(x, self.tap(f"{name}.mlp_out", self.linear(h, f"{name}.fc2", width))))


def _width(x: Node) -> int:
    return concrete(x.shape)[-1]


def build(tensors: Mapping[str, Node], heads: int, layers: int, *, pooled: bool = False) -> Model:
    """The encoder that these tensors make. All other sizes come from their shapes.

    Qwen2-Audio's is `pooled`: it averages pairs of frames before the last norm.
    """
    builder = _Builder(tensors, heads)
    width, n_mels, _ = concrete(builder.tensor("conv1.weight", None, None, 3).shape)
    if width % heads:
        raise MelencError(f"the checkpoint's width, {width}, cannot be divided among {heads} heads")
    positions = builder.tensor("embed_positions.weight", None, width)
    if pooled and positions.shape[0] == 1:
        raise MelencError("the checkpoint has one position, too few to pool")

    x = placeholder(name="mel", shape=(Time(), n_mels))
    x = ops.gelu(builder.conv(x, "conv1", width, stride=1))
    x = ops.gelu(builder.conv(x, "conv2", width, stride=STRIDE))
    x = builder.tap("stem", ops.add_positions(x, positions))
    for index in range(layers):
        x = builder.block(x, f"layers.{index}")
    x = builder.tap("output", builder.norm(average_pool(x, size=2) if pooled else x, "layer_norm"))

    if builder.unused:
        raise MelencError(f"the checkpoint's encoder has a tensor that Whisper's has not: {min(builder.unused)}")
    return Model(Graph({"output": x}, builder.named), STRIDE * concrete(positions.shape)[0])
