import json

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
        ({"model_type": "lite-whisper", "low_rank_config": [{}], "auto_map": {"AutoModel": "x.Y"}}, "LiteASR"),
        ({"model_type": "ultravox", "audio_model_id": "openai/whisper-small"}, "Ultravox.*openai/whisper-small"),
        ({"model_type": "voxtral", "audio_config": {"model_type": "voxtral_realtime_encoder"}}, "realtime"),
        ({"pooling_kernel_size": 4}, "GLM-4-Voice"),
        ({"auto_map": {"AutoModelForSpeechSeq2Seq": "x.Y"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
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


def test_another_mel(tmp_path):
    (write_checkpoint(tmp_path, toy_tensors()) / "preprocessor_config.json").write_text('{"hop_length": 320}')
    with pytest.raises(MelencError, match="hop_length is 320"):
        melenc.load(tmp_path)


def test_another_mel_inside_a_processors_file(tmp_path):
    (write_checkpoint(tmp_path, toy_tensors()) / "processor_config.json").write_text('{"feature_extractor": {}}')
    assert melenc.load(tmp_path).n_mels == 10
    (tmp_path / "processor_config.json").write_text('{"feature_extractor": {"sampling_rate": 8000}}')
    with pytest.raises(MelencError, match="sampling_rate is 8000"):
        melenc.load(tmp_path)


def test_a_clone_without_git_lfs(tmp_path):
    (write_checkpoint(tmp_path, toy_tensors()) / "model.safetensors").write_text("version https://git-lfs.github.com")
    with pytest.raises(MelencError, match="git lfs pull"):
        melenc.load(tmp_path)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_not_ignored(tmp_path, name):
    (write_checkpoint(tmp_path, toy_tensors()) / name).write_text('{"peft_type": "LORA"}')
    with pytest.raises(MelencError, match="has no adapter_"):
        melenc.load(tmp_path)


@pytest.mark.parametrize(
    ("shard", "cause"), [("../model.safetensors", "not a file beside it"), ("gone.safetensors", "has no gone")]
)
def test_bad_shard_indices(tmp_path, shard, cause):
    index = write_checkpoint(tmp_path, toy_tensors()) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"encoder.conv1.weight": shard}}))
    with pytest.raises(MelencError, match=cause):
        melenc.load(index)


def test_the_origin_holds_in_any_working_directory(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "toy", toy_tensors())
    monkeypatch.chdir(tmp_path)
    assert melenc.load("toy", precision="reference").model.origin == (str(tmp_path / "toy"), None)
    with pytest.raises(MelencError, match="revision is for hub names"):
        melenc.load("toy", revision="main")
