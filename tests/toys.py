"""Small random checkpoints of any shape."""

import json

import numpy as np
from safetensors.numpy import save_file


def toy_tensors(n_mels=10, width=24, hidden=40, layers=2, positions=30, dtype=np.float16, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"conv1": (width, n_mels, 3), "conv2": (width, width, 3), "layer_norm": (width,)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.self_attn.{p}_proj": (width, width) for p in ("q", "k", "v", "out")}
        shapes |= {f"layers.{layer}.{norm}_layer_norm": (width,) for norm in ("self_attn", "final")}
        shapes |= {f"layers.{layer}.fc1": (hidden, width), f"layers.{layer}.fc2": (width, hidden)}
    tensors = {"embed_positions.weight": rng.standard_normal((positions, width))}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5
        if "k_proj" not in name:
            tensors[f"{name}.bias"] = rng.standard_normal(shape[0]) / 4
    return {name: value.astype(dtype) for name, value in tensors.items()}


def write_checkpoint(folder, tensors, heads=2, **config):
    folder.mkdir(parents=True, exist_ok=True)
    layers = sum(name.endswith("fc1.bias") for name in tensors)
    config = {"model_type": "whisper", "encoder_attention_heads": heads, "encoder_layers": layers, **config}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({f"model.encoder.{name}": value for name, value in tensors.items()}, folder / "model.safetensors")
    return folder


def toy_mel(n_mels=10, frames=60, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (n_mels, frames)).astype(np.float32)
