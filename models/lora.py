"""PEFT's LoRA adapters, merged into the encoder's weights. What cannot be merged is refused, never skipped."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..engine.errors import MelencError
from .tensors import LONGEST_NAME, Tensor, Tensors, computed, positive

# Settings that are handled below, or that only decide which tensors there are and how they were trained.
KNOWN_SETTINGS = frozenset(
    "alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules "  # noqa: SIM905
    "fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform lora_alpha lora_bias "
    "lora_dropout megatron_core modules_to_save peft_type peft_version qalora_group_size r rank_pattern revision "
    "runtime_config target_modules task_type trainable_token_indices use_dora use_rslora".split()
)
# The other initialisations (PiSSA, OLoRA, LoftQ...) also change the base weights, and the adapter does not hold that.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")
MOST_PATTERNS, MOST_REPEATS = 2000, 3

_ENCODER_TENSOR = r"(?:conv[12]|embed_positions|layer_norm|layers\.\d+)\..*"
_IN_ENCODER = re.compile(r"(?:.*?\.)?(?:encoder|audio_tower)\.(.*)")
_IN_TEXT_MODEL = re.compile(r"(?:.*\.)?(?:decoder|language_model)\..*")
_PART = re.compile(r"(.*)\.(lora_A\.weight|lora_B\.weight|lora_B\.bias|lora_magnitude_vector)")


def check_adapter(config: Mapping[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise MelencError(f"the adapter's peft_type is {config.get('peft_type')!r:.80}; only LORA can be merged")
    refused = sorted(key for key, value in config.items() if value and key not in KNOWN_SETTINGS)
    if config.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS:
        refused.insert(0, "init_lora_weights")
    if refused:
        setting = f"{refused[0]!r:.80}: {config[refused[0]]!r:.80}"
        raise MelencError(f"an adapter with {setting} cannot be merged; save PEFT's merge_and_unload() and load that")


def merged(base: Tensors, adapter: Tensors, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The encoder's tensors with the adapter's in them."""
    if not adapter:
        raise MelencError("the adapter holds no tensors")
    result = dict(base)
    is_bare = any(name == tensor.name for name, tensor in base.items())
    layers: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in adapter.items():
        path = key.removeprefix("base_model.model.")
        name = _name_in_encoder(path, is_bare)
        if name is None or ".original_module." in name:  # which its trained copy replaces
            continue
        if part := _PART.fullmatch(name):
            layers[part[1], path.removesuffix(f".{part[2]}")][part[2]] = tensor.floating()
        else:  # a trained bias, or one of `modules_to_save`
            name = name.replace(".base_layer.", ".").replace(".modules_to_save.", ".")
            result[name] = tensor.require_shape(*_target(base, name, key).shape)
    alphas = _alphas(config)
    for (layer, path), parts in layers.items():
        alpha = next(alpha for pattern, alpha in alphas.items() if pattern.match(path))
        result |= _merged_layer(result, layer, parts, alpha, config)
    return result


def _name_in_encoder(path: str, is_bare: bool) -> str | None:
    if inside := _IN_ENCODER.fullmatch(path):
        return inside[1]
    if is_bare and re.fullmatch(_ENCODER_TENSOR, path):
        return path
    if re.search(_ENCODER_TENSOR, path) and not _IN_TEXT_MODEL.fullmatch(path):
        raise MelencError(f"the adapter's {path} may be the encoder's, but its name does not say so")
    return None


def _target(tensors: Tensors, name: str, source: str) -> Tensor:
    if name not in tensors:
        raise MelencError(f"the adapter's {source} cannot be merged: the encoder has no {name}")
    return tensors[name].floating()


def _alphas(config: Mapping[str, Any]) -> dict[re.Pattern[str], float]:
    """The first of these patterns to match a module's path gives its alpha. The last matches all."""
    patterns = config.get("alpha_pattern") or {}
    if not isinstance(patterns, dict) or len(patterns) > MOST_PATTERNS:
        raise MelencError(f"the adapter's alpha_pattern must be a JSON object of at most {MOST_PATTERNS} entries")
    alphas: dict[re.Pattern[str], float] = {}
    for pattern, alpha in (*patterns.items(), (".*", config.get("lora_alpha", 8))):
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise MelencError(f"the adapter's lora_alpha must be a number, not {alpha!r:.80}")
        alphas.setdefault(_compiled(pattern), alpha)
    return alphas


def _compiled(pattern: str) -> re.Pattern[str]:
    # Nested or many repeats could backtrack for ever.
    repeats = sum(map(pattern.count, "*+?{("))
    if len(pattern) > LONGEST_NAME or repeats > MOST_REPEATS or re.search(r"\)[*+{]", pattern):
        raise MelencError(f"the adapter's alpha_pattern {pattern!r:.80} is too intricate a regular expression")
    try:
        return re.compile(rf"(?:.*\.)?(?:{pattern})$")
    except (re.error, OverflowError) as error:
        raise MelencError(f"the adapter's alpha_pattern {pattern!r} is no regular expression: {error}") from error


def _merged_layer(
    tensors: Tensors, layer: str, parts: Tensors, alpha: float, config: Mapping[str, Any]
) -> dict[str, Tensor]:
    """W + scale · B A. DoRA then gives each row its trained length."""
    expected = {"lora_A.weight", "lora_B.weight"}
    expected |= {"lora_magnitude_vector"} if config.get("use_dora") else set()
    expected |= {"lora_B.bias"} if config.get("lora_bias") else set()
    if parts.keys() != expected:
        raise MelencError(f"the adapter's {layer} has {sorted(parts)}, but its config calls for {sorted(expected)}")
    down, up = parts["lora_A.weight"], parts["lora_B.weight"]
    weight = _target(tensors, f"{layer}.weight", down.name)
    if len(weight.shape) < 2 or len(down.shape) < 2:
        raise MelencError(f"the adapter's {down.name} or the weight that it changes is not a matrix")
    rows, rank, taps = weight.shape[0], positive({"r": down.shape[0]}, "r"), (1,) * (len(weight.shape) - 2)
    operands = [weight, up.require_shape(rows, rank, *taps), down.require_shape(rank, *weight.shape[1:])]
    if magnitude := parts.get("lora_magnitude_vector"):
        operands.append(magnitude.require_shape(*((1, rows, 1) if taps else (rows,))))
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)

    def merge(weight: np.ndarray, up: np.ndarray, down: np.ndarray, length: np.ndarray | None = None) -> np.ndarray:
        total = weight.reshape(rows, -1) + (scale * up.reshape(rows, rank)) @ down.reshape(rank, -1)
        return np.asarray(
            total if length is None else total * (length.ravel() / np.linalg.norm(total, axis=1))[:, None]
        )

    result = {f"{layer}.weight": computed(f"{weight.name} with its adapter", weight.shape, merge, *operands)}
    if shift := parts.get("lora_B.bias"):
        # k_proj has no bias, and one there moves all of a query's scores alike; it is kept for the `k` tap.
        biases = [tensors[f"{layer}.bias"].floating().require_shape(rows)] if f"{layer}.bias" in tensors else []
        operands = [shift.require_shape(rows), *biases]
        result[f"{layer}.bias"] = computed(shift.name, (rows,), lambda shift, bias=0: bias + scale * shift, *operands)
    return result
