import copy
import dataclasses
import pickle
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from conftest import SAMPLE, SPEECH, TINY, error, shared
from mil import ToyEncoder
from recordings import noise, write_audio
from scipy.signal import resample_poly
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import MelencError
from melenc.engine.masks import FirstKeys

WINDOW, TOY_WINDOW = 480_000, 9600


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return melenc.load(write_checkpoint(tmp_path_factory.mktemp("toy"), toy_tensors()), threads=2)


def variant(encoder, threads=2, **fields):
    return melenc.Encoder(dataclasses.replace(encoder.model, **fields), "accurate", "cpu", threads)


@pytest.fixture(scope="module")
def seventy_seconds():
    """Loud, then quiet, so that a mel per window and a mel per file differ."""
    samples = np.resize(np.concatenate([melenc.load_audio(shared(f"audio/{clip}")) for clip in SPEECH]), 1_120_077)
    samples[WINDOW:] /= 30
    return samples


@pytest.fixture(scope="module")
def theirs():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.WhisperModel.from_pretrained(TINY, dtype=torch.float32).encoder.requires_grad_(False)
    return lambda mel: [x[0].numpy() for x in model(torch.tensor(mel[None]), output_hidden_states=True).hidden_states]


def test_each_window_agrees_with_transformers(tiny, seventy_seconds, theirs):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor()
    states = tiny.encode_audio(seventy_seconds, taps="hidden_states", trim=False)
    for index in range(3):
        mel = extractor(seventy_seconds[index * WINDOW :][:WINDOW], sampling_rate=16000).input_features[0]
        for ours, expected in zip(states.values(), theirs(mel), strict=True):
            assert error(ours[index], expected) <= 1e-3


def test_a_mel_per_file_agrees_with_faster_whisper(tiny, seventy_seconds, theirs):
    faster_whisper = pytest.importorskip("faster_whisper")
    mel = faster_whisper.feature_extractor.FeatureExtractor()(seventy_seconds)[:, :-1]  # as its `transcribe` does
    windows = tiny.encode_audio(seventy_seconds, mel="file", trim=False)
    for index in range(3):
        assert error(windows[index], theirs(faster_whisper.audio.pad_or_trim(mel[:, index * 3000 :]))[-1]) <= 1e-3
    assert error(tiny.encode_audio(seventy_seconds, trim=False)[2], windows[2]) > 0.1


@pytest.mark.parametrize("name", ["jfk.flac", "jfk.mp3"])
def test_codecs_agree_as_closely_as_through_libsndfile_and_scipy(tiny, name):
    def decode(path):
        samples, rate = pytest.importorskip("soundfile").read(path, always_2d=True)
        return resample_poly(samples.mean(1), 16000, rate)

    paths = [shared(f"audio/{file}") for file in (name, "jfk.wav")]
    allowed = error(*(tiny.encode_audio(decode(path)) for path in paths))
    assert error(*map(tiny.encode_audio, paths)) <= 1.01 * allowed


LENGTHS = [1, 159, 160, 321, TOY_WINDOW - 1, TOY_WINDOW, TOY_WINDOW + 1, TOY_WINDOW + 170, 8 * TOY_WINDOW + 4321]


@pytest.mark.parametrize("count", LENGTHS)
def test_streamed_mels_equal_mels_of_the_whole(toy, count):
    samples = noise(6)[:count] * np.geomspace(1e-5, 1, count, dtype=np.float32)
    padded = np.pad(samples, (0, -count % TOY_WINDOW))
    own = [melenc.log_mel(window, 10, pad=False) for window in padded.reshape(-1, TOY_WINDOW)]
    shared_mel = melenc.log_mel(np.pad(samples, (0, 160)), 10, pad=False)[:, :-1]
    shared_mel = np.pad(shared_mel, ((0, 0), (0, 60 * len(own) - count // 160)))
    for encoder, mode, mels in (
        (toy, None, own),
        (toy, "file", np.split(shared_mel, len(own), 1)),
        (variant(toy, one_mel=True), None, np.split(melenc.log_mel(padded, 10, pad=False), len(own), 1)),
    ):
        expected = np.stack(toy.encode(mels))
        assert error(encoder.encode_audio(samples, mel=mode, trim=False), expected) < 1e-3
        assert error(encoder.encode_audio(samples, mel=mode), expected.reshape(-1, 24)[: -(-count // 320)]) < 1e-3


@pytest.mark.parametrize("mode", ["window", "file"])
@pytest.mark.parametrize("threads", [1, 12])
def test_the_thread_count_changes_no_bit(toy, mode, threads):
    features = variant(toy, threads).encode_audio(noise(5), mel=mode)
    assert np.array_equal(features, toy.encode_audio(noise(5), mel=mode))


def test_taps_pool_and_dtype(toy):
    samples = noise(1.5)
    taps = toy.encode_audio(samples, taps=["layers.0", "stem"])
    assert list(taps) == ["layers.0", "stem"] and taps["stem"].shape == (75, 24)
    first = toy.trace(melenc.log_mel(samples[:TOY_WINDOW], 10, pad=False), "layers.0")["layers.0"]
    assert np.array_equal(taps["layers.0"][:30], first)
    for trim in True, False:
        frames = toy.encode_audio(samples, trim=trim)
        assert error(toy.encode_audio(samples, trim=trim, pool="mean"), frames.reshape(-1, 24).mean(0)) < 1e-6
        halves = toy.encode_audio(samples, trim=trim, dtype="float16")
        assert halves.dtype == np.float16 and np.array_equal(halves, frames.astype(np.float16))


def test_a_tap_stops_early(toy, monkeypatch):
    asked, run = [], toy.runtime.run
    monkeypatch.setattr(toy.runtime, "run", lambda feeds, names, mask: asked.append(names) or run(feeds, names, mask))
    toy.encode_audio(noise(0.1), taps=["stem"])
    assert asked == [("stem",)]


@pytest.mark.parametrize("mode", ["window", "file"])
def test_own_length_keeps_the_shape(toy, mode):
    for count in LENGTHS:
        assert toy.encode_audio(noise(6)[:count], pad=False, mel=mode).shape == (-(-count // 320), 24)


def test_own_length_encodes_the_unpadded_mel(tiny):
    samples = melenc.load_audio(SAMPLE)[:32_000]
    assert np.array_equal(tiny.encode_audio(samples, pad=False), tiny.encode(melenc.log_mel(samples, pad=False)))


def test_a_model_that_masks_its_padding(toy):
    mel = melenc.log_mel(np.pad(noise(0.25), (0, TOY_WINDOW - 4000)), 10, pad=False)
    expected = toy.runtime.run({"mel": mel.T}, ("output",), FirstKeys(13))["output"][:13]
    assert np.array_equal(variant(toy, masks_padding=True).encode_audio(noise(0.25)), expected)
    assert error(toy.encode_audio(noise(0.25)), expected) > 0.01


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"taps": ["layers.9"]}, "layers.9"),
        ({"pool": "max"}, "pool must"),
        ({"dtype": "int8"}, "dtype must"),
        ({"dtype": "nonsense"}, "dtype must"),
        ({"mel": "clip"}, "mel must"),
        ({"trim": False, "pad": False}, "whole windows"),
        ({"pool": "mean"}, "no mean"),
        ({"sample_rate": 0}, "sample_rate"),
    ],
)
def test_bad_options(toy, options, cause):
    with pytest.raises(MelencError, match=cause):
        toy.encode_audio(np.zeros(0), **options)


def test_float16_never_overflows_silently(tmp_path):
    tensors = toy_tensors(dtype=np.float32)
    tensors["layer_norm.bias"][0] = 1e5
    with pytest.raises(MelencError, match="too much for float16"):
        melenc.load(write_checkpoint(tmp_path, tensors)).encode_audio(noise(0.1), dtype=np.float16)


def test_a_failure_leaves_no_thread(toy):
    with pytest.raises(MelencError, match="NaN"):
        toy.encode_audio(np.append(noise(9), np.nan))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("melenc-")]


@pytest.mark.parametrize("mode", ["window", "file"])
def test_memory_does_not_grow_with_the_file(tmp_path, toy, mode, monkeypatch):
    monkeypatch.setattr("melenc.windows.SPOOL_BYTES", 1)
    path = write_audio(tmp_path / "a.wav", noise(180))
    toy.encode_audio(SAMPLE, mel=mode)
    tracemalloc.start()
    toy.encode_audio(path, mel=mode, pool="mean")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 180 * 16000 * 4 / 4


def test_a_pickle_is_a_reference(tiny, mel):
    data = pickle.dumps(tiny)
    assert len(data) < 1000
    assert np.array_equal(pickle.loads(data).encode(mel[:, :100]), tiny.encode(mel[:, :100]))


def test_a_pickle_works_from_any_folder_and_notices_other_weights(tmp_path, monkeypatch):
    write_checkpoint(tmp_path / "model", toy_tensors())
    monkeypatch.chdir(tmp_path)
    data = pickle.dumps(melenc.load("model", precision="reference", threads=3))
    monkeypatch.chdir("/")
    assert (pickle.loads(data).precision, pickle.loads(data).threads) == ("reference", 3)
    for change in {"tensors": toy_tensors(seed=1)}, {"tensors": toy_tensors(), "heads": 3}:
        write_checkpoint(tmp_path / "model", **change)
        with pytest.raises(MelencError, match="no longer the model"):
            pickle.loads(data)


def test_core_ml_models_encode_audio_and_unpickle_in_another_process(tmp_path):
    encoders = []
    for name, spelling in {"lifted": {"weights": "outliers"}, "fixed": {"fault": "swapped heads"}}.items():
        toy = ToyEncoder(toy_tensors(width=32), toy_mel(), **spelling)
        (tmp_path / name).mkdir()
        encoder = melenc.load(toy.save(tmp_path / name, toy.output), precision="reference")
        assert {value.shape for value in encoder.encode_audio(noise(0.81), taps="hidden_states").values()} == {(41, 32)}
        encoders.append(encoder)
    with pytest.raises(MelencError, match="60"):
        encoder.encode_audio(noise(0.1), pad=False)
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(encoders), check=True)


def test_a_model_from_memory_can_be_copied_but_not_pickled(toy):
    encoder = variant(toy, origin=None)
    assert copy.deepcopy(encoder) is copy.copy(encoder) is encoder
    with pytest.raises(MelencError, match="in memory"):
        pickle.dumps(encoder)
