"""What tensors cannot tell about an encoder, and how a transformers config tells it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..engine.errors import MelencError
from . import whisper
from .model import Model
from .tensors import Tensors, positive

SPEECH_LLMS = {"qwen2_audio": "qwen2_audio_encoder", "voxtral": "voxtral_encoder"}
# Settings under which Whisper's tensor names stand for other mathematics.
OTHER_MATHEMATICS = {
    "encoder_causal_convolution": "GLM-4-Voice's causal convolutions",
    "encoder_causal_attention": "GLM-4-Voice's causal attention",
    "quantize_causal_encoder": "GLM-4-Voice's causal attention",
    "pooling_kernel_size": "GLM-4-Voice's pooling",
    "quantize_vocab_size": "GLM-4-Voice's codebook",
    "low_rank_config": "LiteASR's low-rank layers",
    "is_causal": "causal attention",
    "quantization_config": "a quantisation that transformers applies",
}
WHISPER_MEL = {"sampling_rate": 16_000, "hop_length": 160, "n_fft": 400}


@dataclass(frozen=True)
class Architecture:
    heads: int
    layers: int
    family: str = "whisper"

    def build(self, tensors: Tensors) -> Model:
        is_qwen = self.family == "qwen2_audio_encoder"
        nodes = {name: tensor.node() for name, tensor in tensors.items()}
        model = whisper.build(nodes, self.heads, self.layers, pooled=is_qwen)
        return replace(model, masks_padding=is_qwen, one_mel=self.family == "voxtral_encoder")


def from_config(config: Mapping[str, Any]) -> Architecture:
    """A config may leave out what equals its class's default, so the defaults here are transformers'."""
    if "AutoModel" in str(config.get("auto_map")):
        _refuse_by_name(config)
        raise MelencError(
            "the config's auto_map names code of the model's own, which may not compute what Whisper does"
        )
    family = str(config.get("model_type"))
    if family in SPEECH_LLMS:
        tower = config.get("audio_config") or {}
        if not isinstance(tower, dict):
            raise MelencError("the config's audio_config is not a JSON object")
        config = {"model_type": SPEECH_LLMS[family], **tower}
        family = str(config["model_type"])
    _refuse_by_name(config)
    if (activation := config.get("activation_function", "gelu")) != "gelu":
        raise MelencError(f"the config asks for the activation {activation!r:.80}; only Whisper's 'gelu' is supported")
    heads, layers = (6, 4) if family == "whisper" else (20, 32)
    if family == "voxtral_encoder":
        heads, layers = positive(config, "num_attention_heads", heads), positive(config, "num_hidden_layers", layers)
    heads, layers = positive(config, "encoder_attention_heads", heads), positive(config, "encoder_layers", layers)
    return Architecture(heads, layers, family)


def _refuse_by_name(config: Mapping[str, Any]) -> None:
    for key, meaning in OTHER_MATHEMATICS.items():
        if config.get(key):
            raise MelencError(f"the config sets {key} ({meaning}), which is not supported")
    family = config.get("model_type")
    if family == "ultravox":
        base = config.get("audio_model_id")
        raise MelencError(f"Ultravox's encoder is not supported; the Whisper model it started from is {base!r:.80}")
    if family not in ("whisper", *SPEECH_LLMS, *SPEECH_LLMS.values()):
        raise MelencError(
            f"the config is not a Whisper model's, Qwen2-Audio's or Voxtral's: its type is {family!r:.80}"
        )


def check_front_end(preprocessor: Mapping[str, Any]) -> None:
    for key, usual in WHISPER_MEL.items():
        if (value := preprocessor.get(key, usual)) != usual:
            raise MelencError(f"the model's mel is not Whisper's: its {key} is {value!r:.80}, not {usual}")
