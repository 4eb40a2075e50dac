"""The files that the sweep reads: one model in every format, recordings, a dump of taps and a case file."""

import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
from encoder import SAMPLE

import melenc

OPENAI_NAMES = {
    "layers.": "blocks.",
    "self_attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "layer_norm": "ln_post",
    "self_attn.q_proj": "attn.query",
    "self_attn.k_proj": "attn.key",
    "self_attn.v_proj": "attn.value",
    "self_attn.out_proj": "attn.out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "embed_positions.weight": "positional_embedding",
}


def _openai_name(name: str) -> str:
    for ours, theirs in OPENAI_NAMES.items():
        name = name.replace(ours, theirs)
    return f"encoder.{name}"


def _write_models(name: str, folder: Path) -> None:
    import ctranslate2
    import peft
    import torch
    from transformers import WhisperForConditionalGeneration

    model: Any = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float16)
    config = model.config
    model.save_pretrained(folder / "safetensors")
    model.save_pretrained(folder / "shards", max_shard_size=2 * model.num_parameters() // 8)
    config.save_pretrained(folder / "pickle")
    torch.save(model.state_dict(), folder / "pickle/pytorch_model.bin")
    ctranslate2.converters.TransformersConverter(name).convert(str(folder / "ctranslate2"), None, "float16", True)

    state = {_openai_name(key): value for key, value in model.model.encoder.state_dict().items()}
    dims = {"n_audio_head": config.encoder_attention_heads, "n_audio_layer": config.encoder_layers, "n_audio_ctx": 1500}
    torch.save({"dims": dims, "model_state_dict": state}, folder / "openai.pt")
    (folder / "mlx").mkdir(exist_ok=True)
    (folder / "mlx/config.json").write_text(json.dumps(dims | {"n_audio_state": config.d_model}))
    weights = {key.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"): x.numpy() for key, x in state.items()}
    np.savez(folder / "mlx/weights.npz", **{key: x.swapaxes(1, 2) if x.ndim == 3 else x for key, x in weights.items()})

    lora = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "lora")


def _write_wav(path: Path, seconds: int) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes((np.resize(melenc.load_audio(SAMPLE), seconds * 16_000) * 32767).astype("<i2").tobytes())


def _write_cases(path: Path, count: int) -> None:
    def tensor(value: np.ndarray) -> dict[str, Any]:
        return {"data": value.ravel().tolist(), "dims": value.shape, "type": "float32"}

    cases = []
    for index, x in enumerate(np.random.default_rng(0).standard_normal((count, 4, 64)).round(3)):
        y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        cases.append({"name": str(index), "inputs": [tensor(x), tensor(np.ones(64))], "outputs": [tensor(y)]})
    path.write_text(json.dumps([{"name": "norms", "operator": "LayerNormalization", "cases": cases}]))


def write_inputs(folder: Path, model: str, times: int) -> None:
    """Fill the folder for one size: `model` in every format, and `times` as much of all else as is usual."""
    _write_models(model, folder)
    _write_wav(folder / "speech.wav", 30 * times)
    (folder / "corpus").mkdir(exist_ok=True)
    for index in range(10 * times):
        _write_wav(folder / f"corpus/{index}.wav", 20)
    _write_cases(folder / "cases.jsonc", 30 * times)
    np.save(folder / "mel.npy", mel := melenc.log_mel(SAMPLE))
    np.savez(folder / "taps.npz", **melenc.load(model, precision="reference").trace(mel))
