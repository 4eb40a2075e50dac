import wave

import numpy as np
import pytest
from conftest import SAMPLE, SPEECH, error, shared

import melenc
from melenc import MelencError


def write_wav(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(np.int16(samples * 32768).tobytes())
    return path


def tone(rate, hertz=440):
    return np.sin(2 * np.pi * hertz * np.arange(rate) / rate) / 2


@pytest.mark.parametrize("n_mels", [80, 128])
@pytest.mark.parametrize("clip", [*SPEECH, "loud edges", "silence"])
def test_log_mel_agrees_with_transformers(n_mels, clip):
    extractor = pytest.importorskip("transformers").WhisperFeatureExtractor(feature_size=n_mels)
    samples = melenc.load_audio(shared(f"audio/{clip}")) if clip in SPEECH else np.zeros(480_000, np.float32)
    if clip == "loud edges":
        samples[:30], samples[-30:] = 0.5, 1
    mel = melenc.log_mel(samples, n_mels)
    assert (mel.shape, mel.dtype) == ((n_mels, 3000), np.float32)
    assert np.abs(mel - extractor(samples, sampling_rate=16000).input_features[0]).max() <= 1e-4


@pytest.mark.parametrize("count", [0, 8, 200, 799, 800, 801, 480_160])
def test_unpadded_frame_counts(count):
    mel = melenc.log_mel(np.resize(tone(16000), count), pad=False)
    assert mel.shape == (80, count // 160) and np.isfinite(mel).all()


def test_long_audio_is_never_cut_silently():
    with pytest.raises(MelencError, match="encode_audio"):
        melenc.log_mel(np.zeros(480_001))


@pytest.mark.parametrize(("rate", "channels"), [(16000, 1), (8000, 1), (44100, 2), (48000, 6)])
def test_files_and_samples_become_the_mean_at_16_khz(tmp_path, rate, channels):
    samples = np.zeros((rate, channels))
    samples[:, -1] = tone(rate)
    from_file = melenc.load_audio(write_wav(tmp_path / "a:b.wav", samples, rate))
    assert (from_file.shape, from_file.dtype) == ((16000,), np.float32)
    assert error(from_file[100:-100], tone(16000)[100:-100] / channels) < 1e-3
    for array in np.int16(samples * 32768), np.int16(samples.T * 32768):
        assert error(melenc.load_audio(array, sample_rate=rate), from_file) < 1e-6


@pytest.mark.parametrize(("name", "noise"), [("jfk.flac", 1e-4), ("jfk.mp3", 0.01), ("jfk_441khz.m4a", 0.13)])
def test_codecs_agree_to_their_own_noise(name, noise):
    """A shift of one sample, or a downmix with the wrong gain, would cost more than 0.3."""
    assert error(*(melenc.load_audio(shared(f"audio/{file}")) for file in (name, "jfk.wav"))) < noise


def test_a_playlist_opens_nothing(tmp_path):
    (tmp_path / "inner.flac").write_bytes(SAMPLE.read_bytes())
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile inner.flac\n")
    with pytest.raises(MelencError, match="cannot be decoded"):
        melenc.load_audio(tmp_path / "list.wav")


@pytest.mark.parametrize(("content", "cause"), [(b"", "cannot be"), (b"words\n" * 99, "as audio"), (None, "No such")])
def test_files_that_are_not_audio(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(MelencError, match=rf"a\.wav.*{cause}"):
        melenc.load_audio(tmp_path / "a.wav")


@pytest.mark.parametrize(
    ("samples", "cause"),
    [(np.full(9, np.nan), "NaN"), (np.ones(9, np.int64), "int64"), (np.ones((80, 3000)), "shape"), (None, "object")],
)
def test_bad_samples(samples, cause):
    with pytest.raises(MelencError, match=cause):
        melenc.load_audio(samples)
