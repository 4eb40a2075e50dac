"""transformers as the backend under test: honest in any dtype, or with one mistake planted in its own modules."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

Plant = Callable[[Any], object]  # changes a WhisperEncoder in place


class WideProducts(torch.overrides.TorchFunctionMode):
    """fp16 products through float32: the same roundings, and ten times faster on a CPU without fp16 arithmetic."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (F.linear, F.conv1d) or args[0].dtype != torch.float16:
            return function(*args, **(kwargs or {}))
        return function(*(x.float() if torch.is_tensor(x) else x for x in args), **(kwargs or {})).half()


@functools.lru_cache(3)
def pretrained(model: str, dtype: str) -> Any:
    from transformers import WhisperModel

    return WhisperModel.from_pretrained(model, dtype=getattr(torch, dtype)).encoder.eval().requires_grad_(False)


def run(model: str, mel: np.ndarray, dtype: str, plant: Plant | None = None) -> dict[str, Any]:
    """`stem`, every block and `output`. The mel may be short."""
    encoder = copy.deepcopy(pretrained(model, dtype))
    frames = mel.shape[1] // 2
    encoder.config.max_source_positions = frames
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:frames])
    if plant:
        plant(encoder)
    taps = {}
    encoder.layers[0].register_forward_pre_hook(lambda _, inputs: taps.update(stem=inputs[0]))
    for index, layer in enumerate(encoder.layers):
        layer.register_forward_hook(lambda _, __, output, name=f"layers.{index}": taps.update({name: output}))
    with WideProducts():
        output = encoder(torch.tensor(mel[None], dtype=getattr(torch, dtype))).last_hidden_state
    return taps | {"output": output}


def each(kind: str, change: Plant) -> Plant:
    """Plant something in every module whose class has this name."""
    return lambda encoder: [change(module) for module in list(encoder.modules()) if type(module).__name__ == kind]


def setting(kind: str, **values: Any) -> Plant:
    return each(kind, lambda module: [setattr(module, name, value) for name, value in values.items()])


def attention(attend: Callable[..., Any], split: Callable[..., Any] | None = None) -> Plant:
    """`attend(q, k, v)` and `split(x, heads)` replace the right ones; heads are (1, heads, frames, size)."""
    split = split or (lambda x, heads: x.unflatten(-1, (heads, -1)).transpose(1, 2))

    def forward(module: Any, hidden_states: Any, **_: Any) -> Any:
        q, k, v = (split(p(hidden_states), module.num_heads) for p in (module.q_proj, module.k_proj, module.v_proj))
        return module.out_proj(attend(q, k, v).transpose(1, 2).flatten(2)), None

    return each("WhisperAttention", lambda module: setattr(module, "forward", functools.partial(forward, module)))


def key_chunks(count: int, weight: float) -> Plant:
    def attend(q: Any, k: Any, v: Any) -> Any:
        return weight * sum(
            F.scaled_dot_product_attention(q, *kv) for kv in zip(k.chunk(count, 2), v.chunk(count, 2), strict=True)
        )

    return attention(attend)


def norms(variance: Callable[[Any], Any]) -> Plant:
    def forward(norm: Any, x: Any) -> Any:
        deviation = x.float() - x.float().mean(-1, keepdim=True)
        return (deviation * torch.rsqrt(variance(deviation).float() + norm.eps) * norm.weight + norm.bias).to(x.dtype)

    return each("LayerNorm", lambda norm: setattr(norm, "forward", functools.partial(forward, norm)))


def _overflowing(deviation: Any) -> Any:
    squares = deviation.square()
    return squares.masked_fill(squares.half().isinf(), torch.inf).mean(-1, keepdim=True)


def int8(encoder: Any) -> None:
    """Honest int8 in every linear layer: symmetric, per row, on weights and activations."""

    def rounded(x: Any) -> Any:
        step = x.abs().amax(-1, keepdim=True) / 127
        return (x / step).round() * step

    def quantise(linear: Any) -> None:
        linear.weight.copy_(rounded(linear.weight))
        linear.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))

    each("Linear", quantise)(encoder)


def honest(model: str, mel: np.ndarray, expect: str) -> dict[str, Any]:
    return run(model, mel, "float32", int8) if expect == "int8" else run(model, mel, expect)


class Mistake(NamedTuple):
    plant: Plant
    first_bad: str | None  # None: the first tap that it changes, which depends on the model
    cause: str | None


MISTAKES = {
    "tanh GELU": Mistake(setting("WhisperEncoderLayer", activation_fn=torch.nn.GELU("tanh")), "layers.0", "tanh GELU"),
    "no attention scale": Mistake(setting("WhisperAttention", scaling=1.0), "layers.0", "attention scale"),
    "scale 0.1, not 0.125": Mistake(setting("WhisperAttention", scaling=0.1), "layers.0", "attention scale"),
    "interleaved heads": Mistake(
        attention(F.scaled_dot_product_attention, lambda x, heads: x.unflatten(-1, (-1, heads)).permute(0, 3, 1, 2)),
        "layers.0",
        "head split",
    ),
    "softmax in 4 key chunks": Mistake(key_chunks(4, 1 / 4), "layers.0", "softmax within key chunks"),
    "epsilon 1e-6": Mistake(setting("LayerNorm", eps=1e-6), "layers.0", "epsilon"),
    "no query bias in block 1": Mistake(
        lambda e: e.layers[1].self_attn.q_proj.bias.zero_(), "layers.1", "missing bias"
    ),
    "no positions": Mistake(lambda e: e.embed_positions.weight.zero_(), "stem", "missing positions"),
    "no last norm": Mistake(lambda e: setattr(e, "layer_norm", torch.nn.Identity()), "output", "missing last norm"),
    "reflected conv padding": Mistake(setting("Conv1d", padding_mode="reflect"), "stem", "conv padding"),
    "variance overflows fp16": Mistake(norms(_overflowing), None, "fp16 overflow in a norm's variance"),
    "fc1 of block 1 1 % too large": Mistake(lambda e: e.layers[1].fc1.weight.mul_(1.01), "layers.1", None),
}
