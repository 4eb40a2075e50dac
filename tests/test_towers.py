"""The audio towers of speech LLMs, holding whisper-tiny's encoder, against transformers' own path from samples."""

import json
import types

import numpy as np
import pytest
from conftest import SAMPLE, error
from originals import encoder_state

import melenc

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 4000, "hidden_size": 128, "intermediate_size": 4096, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}


def saved(model, folder):
    """The shards that hold only the language model are left out."""
    model.model.audio_tower.load_state_dict(encoder_state())
    model.save_pretrained(folder, max_shard_size="4MB")
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    unneeded = set(homes.values()) - {shard for name, shard in homes.items() if "audio_tower." in name}
    assert unneeded
    for shard in unneeded:
        (folder / shard).unlink()
    return model.eval(), melenc.load(folder)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    audio = {"num_mel_bins": 80, "d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6}
    config = transformers.Qwen2AudioConfig(
        audio_config=audio | {"encoder_ffn_dim": 1536}, text_config=dict(TEXT), audio_token_index=1
    )
    return saved(transformers.Qwen2AudioForConditionalGeneration(config), tmp_path_factory.mktemp("qwen"))


def qwen_features(model, samples):
    """What reaches the projector when the whole model runs, cut to the number of audio tokens."""
    inputs = transformers.WhisperFeatureExtractor()(
        samples, sampling_rate=16000, return_attention_mask=True, padding="max_length", return_tensors="pt"
    )
    tokens = int(model.model.audio_tower._get_feat_extract_output_lengths(inputs.attention_mask.sum())[1])
    seen = []
    hook = model.model.multi_modal_projector.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad(), hook:
        ids = torch.ones((1, tokens), dtype=torch.long)
        model(input_ids=ids, input_features=inputs.input_features, feature_attention_mask=inputs.attention_mask)
    return seen[0][0, :tokens].numpy()


@pytest.mark.parametrize("length", [64_000, 64_001, 64_321, 560_000])
def test_qwen2_audio(qwen, length):
    model, encoder = qwen
    samples = np.resize(melenc.load_audio(SAMPLE), length)
    expected = np.concatenate([qwen_features(model, samples[at : at + 480_000]) for at in range(0, length, 480_000)])
    assert encoder.frame_rate == 25
    assert error(encoder.encode_audio(samples), expected) <= 1e-3


def test_qwen2_audio_in_memory(qwen):
    model, encoder = qwen
    np.testing.assert_array_equal(melenc.load(model).encode_audio(SAMPLE), encoder.encode_audio(SAMPLE))
    assert encoder.encode_audio(np.zeros(320, np.float32)).shape == (0, 384)
    with pytest.raises(melenc.MelencError, match="patch takes Whisper models"):
        melenc.patch(model)


def test_voxtral(tmp_path):
    audio = {"num_mel_bins": 80, "hidden_size": 384, "num_hidden_layers": 4, "num_attention_heads": 6}
    config = transformers.VoxtralConfig(audio_config=audio | {"intermediate_size": 1536}, text_config=dict(TEXT))
    model, encoder = saved(transformers.VoxtralForConditionalGeneration(config), tmp_path)
    samples = np.resize(melenc.load_audio(SAMPLE), 700_000)
    samples[480_000:] /= 30  # so that a mel for each window would differ
    # The processor's audio path needs no tokenizer.
    processor = types.SimpleNamespace(feature_extractor=transformers.WhisperFeatureExtractor())
    mels = transformers.VoxtralProcessor._retrieve_input_features(
        processor, [samples], **transformers.VoxtralProcessor.audio_kwargs
    )
    with torch.no_grad():
        expected = model.get_audio_features(mels).last_hidden_state.numpy()
    assert error(encoder.encode_audio(samples, trim=False), expected) <= 1e-3
    assert error(melenc.load(model).encode_audio(samples), expected.reshape(-1, 384)[:2188]) <= 1e-3
