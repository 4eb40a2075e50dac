import io
import struct
import wave

import numpy as np
import pytest
from conftest import SAMPLE, SPEECH, error, shared
from memory_cap import memory_cap
from recordings import CODECS, noise, write_audio
from scipy.signal import resample_poly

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


@pytest.mark.parametrize(("name", "bound"), [("jfk.flac", 1e-4), ("jfk.mp3", 0.01), ("jfk_441khz.m4a", 0.13)])
def test_codecs_agree_to_their_own_noise(name, bound):
    """A shift of one sample, or a downmix with the wrong gain, would cost more than 0.3."""
    assert error(*(melenc.load_audio(shared(f"audio/{file}")) for file in (name, "jfk.wav"))) < bound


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
    [
        (np.full(9, np.nan), "NaN"),
        (np.full(9, -1e30), "reaches 1e.30"),
        (np.ones(9, np.int64), "int64"),
        (np.ones((80, 3000)), "shape"),
        (None, "object"),
        (b"RIFF", "BytesIO"),
    ],
)
def test_bad_samples(samples, cause):
    with pytest.raises(MelencError, match=cause):
        melenc.load_audio(samples)


@pytest.fixture(scope="module")
def speech():
    return melenc.load_audio(SAMPLE)[:48_000]


def chunk(name, content):
    return name + struct.pack("<I", len(content)) + content + b"\0" * (len(content) % 2)


def riff(*chunks):
    return chunk(b"RIFF", b"WAVE" + b"".join(chunks))


PCM = chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, 16000, 32000, 2, 16))


@pytest.mark.parametrize("suffix", CODECS)
def test_every_format_keeps_length_gain_and_timing(tmp_path, speech, suffix):
    """A shift of one sample, or a wrong gain, would cost more than 0.3."""
    stereo = np.stack([resample_poly(speech, 3, 1)] * 2, 1)
    path = write_audio(tmp_path / f"a.{suffix}", stereo, 48000, video_seconds=5 * (suffix == "mp4"))
    samples, speech = melenc.load_audio(path), melenc.load_audio(stereo, sample_rate=48000)
    assert 0 <= len(samples) - len(speech) < 1024  # AAC may fill its last frame
    assert error(samples[: len(speech)], speech) < (1e-3 if suffix in ("wav", "aiff", "flac", "mkv") else 0.2)


@pytest.mark.parametrize(("subtype", "channels"), [("PCM_24", 2), ("PCM_16", 8), ("PCM_S8", 1)])
def test_flac_agrees_with_libsndfile(tmp_path, subtype, channels):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(tmp_path / "a.flac", noise(5 * channels).reshape(-1, channels), 16000, subtype)
    expected = soundfile.read(tmp_path / "a.flac", always_2d=True)[0].mean(1)
    assert error(melenc.load_audio(tmp_path / "a.flac"), expected) < 1e-6


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW"])
def test_wav_agrees_with_libsndfile(tmp_path, subtype):
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(tmp_path / "a.wav", noise(11).reshape(-1, 11), 16000, subtype)
    assert error(melenc.load_audio(tmp_path / "a.wav"), soundfile.read(tmp_path / "a.wav")[0].mean(1)) < 1e-6


def test_wav_with_extra_chunks_or_no_stated_length(speech):
    integers = np.int16(speech * 32767)
    data = chunk(b"data", integers.tobytes())
    latin_1_title = chunk(b"LIST", b"INFO" + chunk(b"INAM", b"caf\xe9\0"))
    for content in (
        riff(chunk(b"JUNK", b"odd"), PCM, latin_1_title, data),
        riff(PCM, data, latin_1_title, chunk(b"cue ", bytes(4)), chunk(b"smpl", b"\x7f" * 999)),
        *(riff(PCM, b"data" + struct.pack("<I", size) + data[8:]) for size in (0, 0x7FFFF000, 0xFFFFFFFF)),
    ):
        assert np.array_equal(melenc.load_audio(io.BytesIO(content)), integers / np.float32(32768))


def test_mp3_with_tags_and_padding(tmp_path, speech):
    clean = write_audio(tmp_path / "a.mp3", speech, id3v2_version="0").read_bytes()
    tagged = write_audio(tmp_path / "b.mp3", speech, tags={"title": "ü" * 9999}, write_id3v1="1").read_bytes()
    expected = melenc.load_audio(io.BytesIO(clean))
    assert tagged.startswith(b"ID3") and not clean.startswith(b"ID3")
    for content in tagged, clean + bytes(3000), clean + b"junk" * 99:
        samples = melenc.load_audio(io.BytesIO(content))
        assert np.array_equal(samples[: len(expected)], expected) and len(samples) < len(expected) + 576
    assert len(melenc.load_audio(io.BytesIO(tagged * 2))) > 1.95 * len(expected)


def test_an_mp3_whose_length_is_a_guess_is_not_taken_for_truncated(tmp_path, speech):
    slow, fast = (write_audio(tmp_path / f"{rate}.mp3", speech, rate, write_xing="0") for rate in (8000, 48000))
    assert len(melenc.load_audio(io.BytesIO(slow.read_bytes() + fast.read_bytes()))) >= 7 * 16000


@pytest.mark.parametrize("kept", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("suffix", CODECS)
def test_a_truncated_file_is_an_error(tmp_path, suffix, kept):
    options = {"movflags": "faststart"} if suffix == "mp4" else {}  # its index then survives the cut
    content = write_audio(tmp_path / f"a.{suffix}", noise(3), **options).read_bytes()
    (tmp_path / f"cut.{suffix}").write_bytes(content[: int(kept * len(content))])
    with pytest.raises(MelencError, match=f"cut.{suffix} cannot be decoded"):
        melenc.load_audio(tmp_path / f"cut.{suffix}")


@pytest.mark.parametrize("suffix", ["flac", "mp3", "ogg", "m4a"])
def test_a_hole_in_a_file_is_an_error(tmp_path, suffix):
    content = bytearray(write_audio(tmp_path / f"a.{suffix}", noise(4)).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    with pytest.raises(MelencError, match="damaged"):
        melenc.load_audio(io.BytesIO(content))


def test_a_video_may_outlast_its_audio(tmp_path, speech):
    assert len(melenc.load_audio(write_audio(tmp_path / "a.mkv", speech, video_seconds=9))) == len(speech)


def test_file_objects():
    class Pipe:
        read = io.BytesIO(SAMPLE.read_bytes()).read

    expected = melenc.load_audio(SAMPLE)
    assert np.array_equal(melenc.load_audio(Pipe()), expected)
    with open(SAMPLE, "rb") as file:
        for _ in range(2):
            assert np.array_equal(melenc.load_audio(file), expected)
    with pytest.raises(MelencError, match="closed"):
        melenc.load_audio(file)
    with open(SAMPLE) as text, pytest.raises(MelencError, match="'rb'"):
        melenc.load_audio(text)


def test_a_header_with_an_absurd_rate_is_refused():
    one_hertz = chunk(b"fmt ", struct.pack("<HHIIHH", 1, 1, 1, 2, 2, 16))
    with pytest.raises(MelencError, match="sample rate is 1,"):
        melenc.load_audio(io.BytesIO(riff(one_hertz, chunk(b"data", bytes(99_000)))))


@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac", "mp3", "ogg", "webm", "m4a"])
@memory_cap()
def test_fuzzed_files_give_samples_or_an_error(tmp_path, suffix):
    clean = np.frombuffer(write_audio(tmp_path / f"a.{suffix}", noise(0.3)).read_bytes(), np.uint8)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(60):
        content = clean[: rng.choice([len(clean), rng.integers(1, len(clean))])].copy()
        content[rng.integers(0, min(len(content), rng.choice([64, 1 << 20])), 3)] = rng.integers(0, 256, 3)
        try:
            samples = melenc.load_audio(io.BytesIO(content.tobytes()))
        except MelencError:
            refused += 1
        else:
            assert samples.dtype == np.float32 and samples.ndim == 1 and np.isfinite(samples).all()
    assert refused
