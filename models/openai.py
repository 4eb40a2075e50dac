"""OpenAI's own checkpoints: `dims` beside a state dict under the original names."""

from collections.abc import Mapping
from typing import Any

from ..engine.errors import MelencError
from .architecture import Architecture
from .tensors import Tensor, Tensors, positive, renamed

NAMES = {
    r"^blocks\.": "layers.",
    r"\.attn\.query\.": ".self_attn.q_proj.",
    r"\.attn\.key\.": ".self_attn.k_proj.",
    r"\.attn\.value\.": ".self_attn.v_proj.",
    r"\.attn\.out\.": ".self_attn.out_proj.",
    r"\.attn_ln\.": ".self_attn_layer_norm.",
    r"\.mlp_ln\.": ".final_layer_norm.",
    r"\.mlp\.0\.": ".fc1.",
    r"\.mlp\.2\.": ".fc2.",
    r"^ln_post\.": "layer_norm.",
    r"^positional_embedding$": "embed_positions.weight",
}
DIMS = {"n_mels", "n_vocab"} | {
    f"n_{side}_{size}" for side in ("audio", "text") for size in ("ctx", "state", "head", "layer")
}


def from_dims(dims: Any) -> Architecture:
    if not isinstance(dims, Mapping):
        raise MelencError(f"the checkpoint's dims is a {type(dims).__name__}, not a dict")
    # OpenAI's loader and MLX's refuse other keys too: they mark a model that computes something else.
    if unknown := sorted(map(str, dims.keys() - DIMS)):
        raise MelencError(f"the checkpoint's dims has {unknown[0]!r:.80}, which Whisper's has not")
    return Architecture(positive(dims, "n_audio_head"), positive(dims, "n_audio_layer"))


def from_openai(tensors: Tensors, dims: Any) -> tuple[dict[str, Tensor], Architecture]:
    return renamed(tensors, NAMES), from_dims(dims)
