"""Every reader, on small files with seeded damage: the outcome is features or one line of MelencError."""

import json
import random
import struct
import sys
from contextlib import suppress

import numpy as np
import pytest
from memory_cap import ALLOWANCE, memory_cap
from safetensors.numpy import save_file
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import MelencError

ROUNDS = 120
ODD_VALUES = (None, True, -1, 0, 3, 2**70, 1.5, float("nan"), "", "x\ny", "\0", [], [[]], {}, {"a": None}, {"(": 1})
TENSORS = toy_tensors(n_mels=2, width=4, hidden=4, layers=1, positions=4)
DIMS = {"n_audio_head": 2, "n_audio_layer": 1, "n_audio_ctx": 4, "n_audio_state": 4}


def respelt(replacements):
    result = {}
    for name, value in TENSORS.items():
        for old, new in replacements.items():
            name = name.replace(old, new)
        result[f"encoder.{name}"] = value
    return result


OPENAI = {"layers": "blocks", "self_attn_layer_norm": "attn_ln", "final_layer_norm": "mlp_ln", "layer_norm": "ln_post"}
OPENAI |= {"self_attn": "attn", "q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out"}
OPENAI |= {"embed_positions.weight": "positional_embedding"}


def shards_and_adapter(folder):
    write_checkpoint(folder, TENSORS).joinpath("model.safetensors").rename(folder / "1.safetensors")
    homes = {f"model.encoder.{name}": "1.safetensors" for name in TENSORS}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    config = {"peft_type": "LORA", "lora_alpha": 2, "alpha_pattern": {"fc1": 3}, "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"init_lora_weights": True}))
    parts = {f"model.encoder.layers.0.fc1.lora_{side}.weight": np.ones((4, 4), "f") for side in "AB"}
    save_file(parts, folder / "adapter_model.safetensors")
    return folder


def mlx(folder):
    tensors = respelt(OPENAI | {"fc": "mlp"})
    del tensors["encoder.positional_embedding"]
    tensors = {name: value.swapaxes(1, 2) if value.ndim == 3 else value for name, value in tensors.items()}
    hidden = {"mlp1.weight": np.ones((32, 4), "f"), "mlp1.bias": np.ones(32, "f"), "mlp2.weight": np.ones((4, 4), "I")}
    hidden |= {"mlp2.scales": np.ones((4, 1), "f"), "mlp2.biases": np.ones((4, 1), "f")}
    np.savez(folder / "weights.npz", **tensors | {f"encoder.blocks.0.{name}": x for name, x in hidden.items()})
    (folder / "config.json").write_text(json.dumps(DIMS | {"quantization": {"bits": 4, "group_size": 32}}))
    return folder


def openai(folder):
    torch = pytest.importorskip("torch")
    state = {name: torch.tensor(x) for name, x in respelt(OPENAI | {"fc1": "mlp.0", "fc2": "mlp.2"}).items()}
    torch.save({"dims": DIMS, "model_state_dict": state}, folder / "toy.pt")
    return folder / "toy.pt"


def ctranslate(folder):
    def string(text):
        return struct.pack("<H", len(text) + 1) + text.encode() + b"\0"

    names = {"layers.": "layer_", "self_attn_layer_norm": "self_attention.layer_norm", "final_": "ffn."}
    names |= {"self_attn.q_proj": "self_attention.linear_0", "self_attn.out_proj": "self_attention.linear_1"}
    names |= {"fc1": "ffn.linear_0", "fc2": "ffn.linear_1", "norm.weight": "norm.gamma", "norm.bias": "norm.beta"}
    tensors = {name: x for name, x in respelt(names).items() if "_proj" not in name}
    tensors = {name: np.concatenate([x] * 3) if "attention.linear_0" in name else x for name, x in tensors.items()}
    tensors |= {"encoder.num_heads": np.int16(2), "encoder.conv2.weight": np.ones((4, 4, 3), np.int8)}
    tensors |= {"encoder.conv2.weight_scale": np.ones(4, np.float32)}
    data = struct.pack("<I", 6) + string("WhisperSpec") + struct.pack("<II", 3, len(tensors))
    for name, x in tensors.items():
        data += string(name.replace(".", "/")) + struct.pack(f"<B{x.ndim}I", x.ndim, *x.shape)
        data += struct.pack("<BI", "fbhie".index(x.dtype.char), x.nbytes) + x.tobytes()
    (folder / "model.bin").write_bytes(data + bytes(4))
    return folder


def with_odd_value(value, rng):
    if not isinstance(value, dict) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value))
    return value | {key: with_odd_value(value[key], rng)}


def damaged(path, rng):
    data = bytearray(path.read_bytes())
    if path.suffix == ".json" and rng.random() < 0.8:
        return json.dumps(with_odd_value(json.loads(data), rng)).encode()
    if rng.random() < 0.15:
        return data[: rng.randrange(len(data))]
    for _ in range(rng.choice([1, 1, 3])):
        data[rng.randrange(len(data))] = rng.choice([0, 10, 255, rng.randrange(256), rng.randrange(48, 58)])
    return data


@pytest.mark.parametrize("write", [shards_and_adapter, mlx, openai, ctranslate])
@memory_cap()
def test_damaged_files(tmp_path, write):
    source, rng, refused = write(tmp_path), random.Random(0), 0
    assert melenc.load(source).encode(toy_mel(2, 8)).shape == (4, 4)
    for _ in range(ROUNDS):
        path = rng.choice(sorted(tmp_path.iterdir()))
        original = path.read_bytes()
        path.write_bytes(damaged(path, rng))
        try:
            encoder = melenc.load(source)
            assert encoder.encode(toy_mel(encoder.n_mels, encoder.max_frames)).shape[1] == 4
        except MelencError as error:
            assert "\n" not in str(error)
            refused += 1
        path.write_bytes(original)
    assert 0 < refused < ROUNDS


def test_a_file_that_changes_after_loading(tmp_path):
    encoder = melenc.load(ctranslate(tmp_path), precision="reference")
    (tmp_path / "model.bin").write_bytes(bytes(10_000))
    with pytest.raises(MelencError, match="has changed since"):
        encoder.encode(toy_mel(2, 8))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_the_memory_cap_is_felt_through_a_melenc_error_and_then_lifted():
    with pytest.raises(AssertionError, match="out of memory"), memory_cap(), suppress(MelencError):
        try:
            np.empty(ALLOWANCE + (1 << 28), np.uint8)
        except MemoryError:
            raise MelencError("cannot be read") from None
    assert np.empty(ALLOWANCE + (1 << 28), np.uint8).size
