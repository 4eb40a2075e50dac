import ml_dtypes
import numpy as np
import pytest
from conftest import error
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import MelencError


def test_bfloat16_weights(tmp_path):
    tensors = toy_tensors(dtype=ml_dtypes.bfloat16)
    wide = write_checkpoint(tmp_path / "wide", {name: value.astype(np.float32) for name, value in tensors.items()})
    features = melenc.load(write_checkpoint(tmp_path / "bf16", tensors)).encode(toy_mel())
    assert error(features, melenc.load(wide, precision="reference").encode(toy_mel())) <= 1e-3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(tmp_path, encoding):
    config = write_checkpoint(tmp_path, toy_tensors()) / "config.json"
    config.write_bytes(config.read_text().replace(",", ",\r\n").encode(encoding))
    assert melenc.load(tmp_path).width == 24


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("layers.1.fc2.weight", None, "no tensor layers.1.fc2.weight"),
        ("layers.0.self_attn.v_proj.bias", None, "no tensor layers.0.self_attn.v_proj.bias"),
        ("layers.1.fc2.weight", np.ones((24, 41), "f"), r"layers.1.fc2.weight has shape \(24, 41\), not \(24, 40\)"),
        ("conv2.bias", np.ones((24, 1), "f"), "conv2.bias has shape"),
        ("embed_positions.weight", np.ones((0, 24), "f"), "embed_positions.weight has shape"),
        ("conv2.bias", np.ones(24, np.int8), "conv2.bias is I8"),
        ("layers.1.fc2.weight", np.full((24, 40), np.inf, "e"), "layers.1.fc2.weight holds NaN or infinity"),
        ("layer_norm.bias", np.full(24, np.nan, "f"), "layer_norm.bias holds NaN"),
        ("layers.0.adapter.weight", np.ones(3, "f"), "layers.0.adapter.weight"),
    ],
)
def test_bad_tensors(tmp_path, name, value, cause):
    tensors = {key: tensor for key, tensor in (toy_tensors() | {name: value}).items() if tensor is not None}
    with pytest.raises(MelencError, match=cause):
        melenc.load(write_checkpoint(tmp_path, tensors))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bert"}, "not a Whisper model's.*bert"),
        ({"activation_function": "relu"}, "relu"),
        ({"encoder_causal_convolution": True}, "encoder_causal_convolution"),
        ({"encoder_attention_heads": 5}, "5 heads"),
        ({"encoder_attention_heads": "2"}, "encoder_attention_heads"),
        ({"encoder_layers": 3}, "no tensor layers.2"),
        ({"encoder_layers": 1}, "layers.1"),
    ],
)
def test_bad_configs(tmp_path, config, cause):
    with pytest.raises(MelencError, match=cause):
        melenc.load(write_checkpoint(tmp_path, toy_tensors(), **config))


@pytest.mark.parametrize(("name", "cause"), [("model.safetensors", "truncated"), ("config.json", "JSON")])
def test_truncated_and_missing_files(tmp_path, name, cause):
    path = write_checkpoint(tmp_path, toy_tensors()) / name
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(MelencError, match=cause):
        melenc.load(tmp_path)
    path.unlink()
    with pytest.raises(MelencError, match=f"has no {name}"):
        melenc.load(tmp_path)


def test_a_missing_folder(tmp_path):
    with pytest.raises(MelencError, match="nowhere is neither"):
        melenc.load(tmp_path / "nowhere")


@pytest.mark.parametrize("options", [{"precision": "best"}, {"device": "tpu"}, {"threads": 0}, {"threads": 1.5}])
def test_bad_options(options):
    with pytest.raises(MelencError, match=f"{next(iter(options))} must be"):
        melenc.load("openai/whisper-tiny", **options)
