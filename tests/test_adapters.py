"""Adapters written by PEFT, against PEFT's own unmerged forward pass."""

import json

import numpy as np
import pytest
from conftest import error
from originals import assert_meets_contract, features_of, small_decoder

import melenc
from melenc import MelencError

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

POSITIONS = 200
LORAS = {
    "usual": {"target_modules": ["q_proj", "v_proj"], "r": 8, "lora_alpha": 32},
    "patterns": {
        "target_modules": ["k_proj", "out_proj", "fc1", "fc2", "conv1", "conv2"],
        "use_rslora": True,
        "rank_pattern": {"fc1": 2},
        "alpha_pattern": {r"layers\.[12]\.fc2": 30, "^model.encoder.conv1": 3},
    },
    "dora": {"target_modules": ["q_proj", "fc2", "conv2"], "use_dora": True},
    "biases": {"target_modules": ["q_proj", "fc1"], "bias": "all", "modules_to_save": ["final_layer_norm"]},
    "lora_bias": {"target_modules": ["v_proj"], "lora_bias": True, "lora_alpha": 20},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    small_decoder(max_source_positions=POSITIONS).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def mel(mel):
    return mel[:, : 2 * POSITIONS].copy()


@pytest.fixture(scope="module")
def plain(base, mel):
    return melenc.load(base).encode(mel)


def trained(base, config):
    import transformers

    model = peft.get_peft_model(transformers.WhisperForConditionalGeneration.from_pretrained(base), config).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 50
    return model


@pytest.mark.parametrize("kind", LORAS)
def test_lora_is_merged(tmp_path, base, mel, plain, kind):
    model = trained(base, peft.LoraConfig(**LORAS[kind]))
    # transformers' forward pass fails on an adapted convolution, which has no `stride`.
    for name in "conv1", "conv2":
        conv = getattr(model.get_encoder(), name)
        conv.stride = getattr(conv, "base_layer", conv).stride
    expected = features_of(model.get_encoder(), mel)
    assert error(plain, expected) > 0.02
    model.save_pretrained(tmp_path, safe_serialization=kind != "dora")
    assert_meets_contract(tmp_path, mel, expected)
    assert_meets_contract(model, mel, expected)
    np.testing.assert_array_equal(features_of(model.get_encoder(), mel), expected)


def test_an_adapter_beside_full_weights(tmp_path, base, mel):
    model = trained(base, peft.LoraConfig(**LORAS["usual"]))
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "gone")
    model.save_pretrained(tmp_path)
    with pytest.raises(MelencError, match=r"base model of the adapter .* is missing"):
        melenc.load(tmp_path)
    for name in "config.json", "model.safetensors":
        (tmp_path / name).symlink_to(base / name)
    for source in tmp_path, tmp_path / "model.safetensors", tmp_path / "adapter_model.safetensors":
        assert_meets_contract(source, mel, features_of(model.get_encoder(), mel))


def test_an_adapter_of_the_decoder_alone(tmp_path, base, mel, plain):
    trained(base, peft.LoraConfig(target_modules=r".*decoder.*\.fc1")).save_pretrained(tmp_path)
    np.testing.assert_array_equal(melenc.load(tmp_path).encode(mel), plain)


def test_the_adapters_state_in_memory(base, mel, plain):
    model = trained(base, peft.LoraConfig(**LORAS["usual"], modules_to_save=["final_layer_norm"]))
    expected = features_of(model.get_encoder(), mel)
    with model.disable_adapter():
        assert_meets_contract(model, mel, plain)
    model.merge_adapter()
    assert_meets_contract(model, mel, expected)


def test_a_patched_model_follows_its_adapter(base, mel, plain):
    model = trained(base, peft.LoraConfig(**LORAS["usual"]))
    expected = features_of(model.get_encoder(), mel)
    melenc.patch(model)
    with model.disable_adapter():
        assert error(features_of(model.get_encoder(), mel), plain) <= 1e-3
    assert error(features_of(model.get_encoder(), mel), expected) <= 1e-3


def test_patching_an_adapted_model_with_its_bases_encoder(base):
    with pytest.raises(MelencError, match="not this model's"):
        melenc.patch(trained(base, peft.LoraConfig(**LORAS["usual"])), melenc.load(base))


def test_other_kinds_are_refused_on_disk_and_merged_by_peft_in_memory(tmp_path, base, mel):
    model = trained(base, peft.IA3Config(target_modules=["v_proj", "fc2"], feedforward_modules=["fc2"]))
    model.save_pretrained(tmp_path)
    with pytest.raises(MelencError, match="'IA3'; only LORA"):
        melenc.load(tmp_path)
    assert_meets_contract(model, mel, features_of(model.get_encoder(), mel))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2], [1, 4]]}, "layer_replication"),
        ({"a_future_variant": True}, "a_future_variant"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_alpha": "32"}, "lora_alpha"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "too intricate"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "."}, "has an adapter too"),
    ],
)
def test_what_cannot_be_merged(tmp_path, monkeypatch, base, change, cause):
    monkeypatch.chdir(tmp_path)
    trained(base, peft.LoraConfig(**LORAS["usual"])).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(MelencError, match=cause):
        melenc.load(tmp_path)


def test_an_adapter_of_the_position_table(tmp_path, base):
    trained(base, peft.LoraConfig(target_modules=["encoder.embed_positions"])).save_pretrained(tmp_path)
    with pytest.raises(MelencError, match=r"lora_embedding_A cannot be merged"):
        melenc.load(tmp_path)
