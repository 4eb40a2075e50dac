import numpy as np
import pytest
from conftest import LARGE, SAMPLE, SMALL, SPEECH, TINY, error, large_model, loaded, speech_and_reference
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import MelencError


@pytest.mark.parametrize("clip", [None, *SPEECH])
@pytest.mark.parametrize("model", [TINY, SMALL, pytest.param(LARGE, marks=large_model)])
def test_accurate_keeps_its_contract(model, clip):
    mel, reference = speech_and_reference(model, clip)
    features = loaded(model).encode(mel)
    assert (features.dtype, reference.dtype) == (np.float32, np.float64)
    assert error(features, reference) <= 1e-3


def test_reference_agrees_with_transformers_in_float64():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    encoder = transformers.WhisperModel.from_pretrained(TINY, dtype=torch.float64).encoder
    for clip in SPEECH:
        mel, reference = speech_and_reference(TINY, clip)
        with torch.no_grad():
            expected = encoder(torch.from_numpy(mel).double()[None]).last_hidden_state[0].numpy()
        assert np.abs(reference - expected).max() <= 1e-8


def test_sizes_come_from_the_model(tiny):
    assert (tiny.n_mels, tiny.width, tiny.max_frames, tiny.frame_rate) == (80, 384, 3000, 50)


@pytest.mark.parametrize("frames", [1, 2, 101, 1100, 2999])
def test_any_length_is_encoded_as_it_is(tiny, mel, frames):
    features = tiny.encode(mel[:, :frames])
    assert features.shape == (-(-frames // 2), 384)
    assert error(features, loaded(TINY, "reference").encode(mel[:, :frames])) <= 1e-3


@pytest.mark.parametrize(("width", "heads", "dtype"), [(24, 2, np.float16), (30, 3, np.float32), (200, 2, np.float64)])
def test_other_shapes(tmp_path, width, heads, dtype):
    folder = write_checkpoint(tmp_path, toy_tensors(7, width, positions=17, dtype=dtype), heads)
    encoder, mel = melenc.load(folder), toy_mel(7, 34)
    assert (encoder.n_mels, encoder.width, encoder.max_frames) == (7, width, 34)
    assert error(encoder.encode(mel), melenc.load(folder, precision="reference").encode(mel)) <= 1e-3


def test_a_float32_fine_tune_keeps_the_contract(tmp_path, mel):
    rng, tensors = np.random.default_rng(0), {}
    for name, value in load_file(hf_hub_download(TINY, "model.safetensors")).items():
        if name.startswith("model.encoder."):
            tensors[name.removeprefix("model.encoder.")] = np.float32(value * rng.normal(1, 0.01, value.shape))
    folder = write_checkpoint(tmp_path, tensors, heads=6)
    assert error(melenc.load(folder).encode(mel), melenc.load(folder, precision="reference").encode(mel)) <= 1e-3


def test_batches_lists_and_threads_give_the_same_bits(tiny, mel):
    mel = mel[:, :700]
    alone = tiny.encode(mel)
    assert np.array_equal(tiny.encode(np.stack([mel, mel * 0, mel]))[[0, 2]], [alone, alone])
    short, same = tiny.encode([mel[:, :11], mel])
    assert short.shape == (6, 384) and np.array_equal(same, alone)
    for threads in 1, 7:
        assert np.array_equal(melenc.load(TINY, threads=threads).encode(mel), alone)


def test_arrays_of_any_float_type_and_layout(tiny, mel):
    mel = np.float16(mel[:, :100])
    expected, read_only = tiny.encode(np.float32(mel)), mel.copy()
    read_only.flags.writeable = False
    for variant in np.float64(mel), np.asfortranarray(mel), mel.repeat(2, 1)[:, ::2], mel.astype(">f4"), read_only:
        assert np.array_equal(tiny.encode(variant), expected)


@pytest.mark.parametrize(
    ("mel", "cause"),
    [
        (np.zeros((128, 100)), "128 bins, but the model takes 80"),
        (np.zeros((3000, 80)), "transposed"),
        (np.zeros(80), r"shape \(80,\)"),
        (np.zeros((1, 1, 1, 80, 9)), "has shape"),
        (np.zeros((80, 9), int), "not int64"),
        (np.zeros((80, 9), complex), "not complex128"),
        (np.zeros((80, 0)), "empty"),
        (np.zeros((80, 3001)), "3001 frames.*encode_audio"),
        (np.full((80, 9), np.nan), "NaN"),
        (np.full((80, 9), -np.inf), "infinity"),
        (np.full((80, 9), 1e30), "not a log-mel"),
        ([np.zeros((80, 9)), np.zeros((2, 80, 9))], "has shape"),
        ("talk.wav", "must be float"),
    ],
)
def test_bad_mels(tiny, mel, cause):
    with pytest.raises(MelencError, match=cause):
        tiny.encode(mel)


def test_encode_audio_takes_windows_and_trims(tiny):
    samples = np.resize(melenc.load_audio(SAMPLE), 480_000 + 16_001)
    samples[480_000:] /= 100
    windows = tiny.encode_audio(samples, trim=False)
    assert np.array_equal(windows, tiny.encode([melenc.log_mel(part) for part in np.split(samples, [480_000])]))
    assert np.array_equal(tiny.encode_audio(samples), windows.reshape(-1, 384)[:1551])


@pytest.mark.parametrize("count", [0, 8, 200, 799, 800, 801])
def test_encode_audio_on_a_few_samples(tiny, count):
    assert tiny.encode_audio(np.ones(count)).shape == (-(-count // 320), 384)
