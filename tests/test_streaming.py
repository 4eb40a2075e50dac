"""`lengths=`, `mask=` and streams."""

import functools
import tracemalloc

import numpy as np
import pytest
from conftest import LARGE, SAMPLE, SMALL, SPEECH, TINY, error, large_model, loaded, shared
from test_coreml_files import SMALLEST, with_weights
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import Blocks, MelencError
from melenc.engine import ops
from melenc.engine.graph import Graph, constant, placeholder
from melenc.engine.pooling import average_pool
from melenc.engine.shapes import Time
from melenc.live_mel import LiveMel
from melenc.models.model import Model

PRECISIONS = ["reference", "accurate", "fast"]
TOY_FRAMES = 1400  # long enough for several blocks of packed keys
precisions = pytest.mark.parametrize("precision", PRECISIONS)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("toy"), toy_tensors(positions=TOY_FRAMES // 2))
    return functools.cache(lambda precision="accurate": melenc.load(folder, precision=precision))


def cut(x, seed, pieces=9):
    return np.split(x, np.sort(np.random.default_rng(seed).integers(0, x.shape[-1] + 1, pieces)), axis=-1)


def streamed(encoder, mask, pieces):
    stream = encoder.stream(mask)
    return np.concatenate([*(stream.push(x) if x.ndim == 2 else stream.push_audio(x) for x in pieces), stream.flush()])


def by_windows(encoder, mel, mask):
    windows = np.split(mel, range(encoder.max_frames, mel.shape[1], encoder.max_frames), axis=1)
    return np.concatenate(encoder.encode(windows, mask=mask))


def assert_same(result, expected):
    """To the bit from the kernels; BLAS may order a float64 sum by the matrix's size."""
    assert result.dtype == expected.dtype
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-10 if result.dtype == np.float64 else 0)


@functools.cache
def masked_in_transformers(model, mask, dtype):
    """A recording's mel, and its features from transformers' own layers under a mask that is written out here."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    dtype = getattr(torch, dtype)
    encoder = transformers.WhisperModel.from_pretrained(model, dtype=dtype).encoder
    mel = melenc.log_mel(shared(f"audio/{SPEECH[0]}"), encoder.num_mel_bins, pad=False)
    with torch.no_grad():
        gelu = torch.nn.functional.gelu
        x = gelu(encoder.conv2(gelu(encoder.conv1(torch.from_numpy(mel).to(dtype)[None])))).mT
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        block = torch.arange(x.shape[1]) // mask.size
        behind = block[:, None] - block
        seen = (behind >= 0) & (behind <= (len(block) if mask.left is None else mask.left))
        for layer in encoder.layers:
            x = layer(x, torch.where(seen, 0, -torch.inf).to(dtype)[None, None])
        return mel, encoder.layer_norm(x)[0].double().numpy()


@pytest.mark.parametrize("mask", [Blocks(50), Blocks(32, left=2), Blocks(75, left=0)], ids=repr)
def test_the_masked_reference_agrees_with_transformers(mask):
    mel, expected = masked_in_transformers(TINY, mask, "float64")
    assert np.abs(loaded(TINY, "reference").encode(mel, mask=mask) - expected).max() <= 1e-8


@pytest.mark.parametrize("precision", ["accurate", "fast"])
@pytest.mark.parametrize("model", [TINY, SMALL, pytest.param(LARGE, marks=large_model)])
def test_masks_and_streams_keep_the_contract(model, precision):
    mask, encoder = Blocks(50, left=4), loaded(model, precision)
    mel = melenc.log_mel(shared(f"audio/{SPEECH[0]}"), encoder.n_mels, pad=False)
    reference = loaded(model, "reference").encode(mel, mask=mask)
    bound = 1e-3 if precision == "accurate" else error(masked_in_transformers(model, mask, "bfloat16")[1], reference)
    features = encoder.encode(mel, mask=mask)
    assert error(features, reference) <= bound
    assert_same(streamed(encoder, mask, cut(mel, 0)), features)


@precisions
@pytest.mark.parametrize("mask", [None, Blocks(8, left=1)], ids=repr)
def test_what_lies_past_a_length_has_no_effect(toy, precision, mask):
    encoder, lengths = toy(precision), [0, 1, 37, 60]
    batch = np.stack([toy_mel(seed=seed) for seed in range(4)])
    for row, length in zip(batch, lengths, strict=True):
        row[:, length:] = np.nan
    features = encoder.encode(batch, lengths=lengths, mask=mask)
    assert features.shape == (4, 30, 24)
    for row, result, length in zip(batch, features, lengths, strict=True):
        frames = -(-length // 2)
        assert not result[frames:].any()
        assert not length or np.array_equal(result[:frames], encoder.encode(row[:, :length], mask=mask))


@precisions
def test_later_frames_do_not_change_a_finished_block(toy, precision):
    mel, other = toy_mel(frames=400), toy_mel(frames=400)
    other[:, 101:] *= 5
    first, second = toy(precision).encode([mel, other], mask=Blocks(25))
    assert_same(first[:50], second[:50])
    assert error(first[50:75], second[50:75]) > 0.1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"lengths": [61, 1]}, "outside"),
        ({"lengths": [-1, 1]}, "outside"),
        ({"lengths": [1]}, "2 whole numbers"),
        ({"lengths": [1.5, 2]}, "whole numbers"),
        ({"mask": np.ones(60)}, "Blocks"),
    ],
)
def test_bad_lengths_and_masks(toy, arguments, cause):
    with pytest.raises(MelencError, match=cause):
        toy().encode(np.stack([toy_mel()] * 2), **arguments)


@pytest.mark.parametrize("arguments", [(0,), (-1,), (2.5,), ("5",), (5, -1), (5, 1.5)])
def test_bad_blocks(arguments):
    with pytest.raises(MelencError):
        Blocks(*arguments)


@precisions
@pytest.mark.parametrize("seed", range(12))
def test_a_stream_equals_the_masked_encode_however_it_is_cut(toy, precision, seed):
    rng = np.random.default_rng(seed)
    mask = Blocks([1, 7, 50, 64, 300, 10**12][seed % 6], [None, 0, 3, 10**12][seed % 4])
    mel = toy_mel(frames=rng.choice([0, TOY_FRAMES, 2 * TOY_FRAMES]) + rng.integers(1, TOY_FRAMES), seed=seed)
    assert_same(streamed(toy(precision), mask, cut(mel, seed, 30)), by_windows(toy(precision), mel, mask))


@pytest.mark.parametrize("frames", [1, 2, 20, 21, TOY_FRAMES, TOY_FRAMES + 1])
def test_a_stream_may_end_anywhere(toy, frames):
    mel = toy_mel(frames=frames)
    assert_same(streamed(toy(), Blocks(10), [mel]), by_windows(toy(), mel, Blocks(10)))


def test_a_block_comes_out_as_soon_as_its_last_input_is_in(toy):
    stream, mel = toy().stream(Blocks(300)), toy_mel(frames=TOY_FRAMES + 601)
    counts = {index + 1: len(stream.push(frame[:, None])) for index, frame in enumerate(mel.T)}
    assert {heard: count for heard, count in counts.items() if count} == {601: 300, 1201: 300, 1400: 100, 2001: 300}
    assert stream.flush().shape == (1, 24)
    assert toy().stream(Blocks(5)).flush().shape == (0, 24)


def test_streams_of_one_encoder_are_independent(toy):
    mask, mels = Blocks(9), [toy_mel(frames=200, seed=seed) for seed in range(2)]
    streams, results = [toy().stream(mask) for _ in mels], [[], []]
    for start in range(0, 200, 25):
        for stream, mel, result in zip(streams, mels, results, strict=True):
            result.append(stream.push(mel[:, start : start + 25]))
    for stream, mel, result in zip(streams, mels, results, strict=True):
        assert_same(np.concatenate([*result, stream.flush()]), toy().encode(mel, mask=mask))


def test_memory_does_not_grow(toy):
    stream, samples = toy().stream(Blocks(50)), np.resize(melenc.load_audio(SAMPLE), TOY_FRAMES * 160)

    def held_after(windows):
        for _ in range(windows):
            stream.push_audio(samples)
        return tracemalloc.get_traced_memory()[0]

    held_after(3)
    tracemalloc.start()
    early, late = held_after(3), held_after(20)
    tracemalloc.stop()
    assert late - early < TOY_FRAMES * 10 * 4  # less than one window's mel


def live_mel(pieces, window=3000):
    live = LiveMel(80, window)
    return np.concatenate([*(mel for piece in pieces for mel in live.push(piece)), live.flush()], axis=1)


@pytest.mark.parametrize("count", [0, 8, 159, 160, 200, 201, 319, 320, 359, 360, 799, 800, 801, 16_039])
def test_live_mel_is_the_ordinary_one_where_no_floor_applies(count):
    noise = np.random.default_rng(count).standard_normal(count).astype(np.float32)
    np.testing.assert_allclose(live_mel(cut(noise, count)), melenc.log_mel(noise, pad=False), atol=1e-6)


def test_live_mel_is_floored_by_its_windows_running_maximum():
    noise = np.random.default_rng(0).standard_normal(16_000).astype(np.float32)
    samples = np.concatenate([noise / 3000, noise * 100, noise / 3000, noise / 3000])
    mel, quiet = live_mel([samples], window=300), melenc.log_mel(noise / 3000, pad=False)
    np.testing.assert_allclose(mel[:, :98], quiet[:, :98], atol=1e-6)
    np.testing.assert_allclose(mel[:, 205:300], mel.max() - 2, atol=1e-6)
    np.testing.assert_allclose(mel[:, 302:], quiet[:, 2:], atol=1e-6)
    for seed in range(3):
        assert np.array_equal(live_mel(cut(samples, seed, 200), window=300), mel)


def test_push_audio_gives_a_block_with_its_last_sample(toy):
    noise = np.random.default_rng(0).standard_normal(25_000).astype(np.float32)
    encoder = toy("accurate")
    stream, plain, live = encoder.stream(Blocks(7)), encoder.stream(Blocks(7)), LiveMel(10, encoder.max_frames)
    for piece in noise.reshape(-1, 40):
        assert len(stream.push_audio(piece)) == sum(len(plain.push(mel)) for mel in live.push(piece))


def test_push_audio_is_the_same_whatever_the_cuts(tiny):
    samples, mask = melenc.load_audio(SAMPLE)[:50_000], Blocks(25)
    expected = tiny.encode(live_mel([samples]), mask=mask)
    for seed in range(2):
        assert_same(streamed(tiny, mask, cut(samples, seed, 40)), expected)
    pcm = np.int16(samples * 32767)
    assert_same(streamed(tiny, mask, cut(pcm, 0)), streamed(tiny, mask, [pcm / 32768]))


def test_a_refused_push_changes_nothing(toy):
    stream, mel = toy().stream(Blocks(5)), toy_mel()
    first = stream.push(mel[:, :17])
    late_nan = np.hstack([toy_mel(frames=2 * TOY_FRAMES), np.full((10, 1), np.nan)])
    for bad, cause in (late_nan, "NaN"), (mel[:9], "9 bins"), (mel[0], "shape"), (mel.astype(int), "float"):
        with pytest.raises(MelencError, match=cause):
            stream.push(bad)
    for bad, cause in (np.zeros(9), "started with push"), (np.zeros((9, 2)), "mono"), (SAMPLE, "mono"):
        with pytest.raises(MelencError, match=cause):
            stream.push_audio(bad)
    assert_same(np.concatenate([first, stream.push(mel[:, 17:]), stream.flush()]), toy().encode(mel, mask=Blocks(5)))
    for call in lambda: stream.push(mel), lambda: stream.push_audio(np.zeros(9)), stream.flush:
        with pytest.raises(MelencError, match="flushed"):
            call()
    with pytest.raises(MelencError, match="Blocks"):
        toy().stream(50)


def test_an_interrupted_stream_refuses_to_go_on(toy, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    stream = toy().stream(Blocks(5))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("melenc.engine.cpu.threads.JobTable.run", interrupt)
        stream.push(toy_mel())
    with pytest.raises(MelencError, match="interrupted"):
        stream.push(toy_mel())


def test_a_runtime_that_cannot_stream_says_so(toy, monkeypatch):
    monkeypatch.setattr(toy(), "runtime", object())
    with pytest.raises(MelencError, match="CPU only"):
        toy().stream(Blocks(5))


@pytest.mark.parametrize("precision", ["reference", "accurate"])
def test_a_core_ml_encoder_streams(mel, precision, cache):
    encoder, mel = melenc.load(with_weights(SMALLEST, TINY, cache)[0], precision=precision), mel[:, :230]
    assert_same(streamed(encoder, Blocks(50), cut(mel, 0)), encoder.encode(mel, mask=Blocks(50)))


def built(precision, stem, body):
    """An encoder of width 8 from a hand-made graph."""
    rng = np.random.default_rng(0)

    def conv(x, taps, stride, padding):
        weight, bias = (constant(rng.standard_normal(shape) / 4) for shape in ((8, taps, 8), 8))
        return ops.conv(x, weight, bias, stride=stride, padding=padding)

    x = stem(placeholder(name="mel", shape=(Time(), 8)), conv)
    x = ops.add_positions(x, constant(rng.standard_normal((30, 8))))
    outputs = {"output": body(ops.attention(x, x, x, heads=2, scale=0.5), conv)}
    return melenc.Encoder(Model(Graph(outputs, outputs), 90), precision, "cpu", 2)


@pytest.mark.parametrize("precision", ["reference", "accurate"])
def test_the_stems_reach_comes_from_the_graph(precision):
    encoder = built(precision, lambda x, conv: conv(conv(x, 5, 3, (4, 0)), 4, 1, (1, 2)), lambda x, conv: x)
    mel = toy_mel(8, 200)
    assert_same(streamed(encoder, Blocks(4), cut(mel, 0, 60)), by_windows(encoder, mel, Blocks(4)))


@pytest.mark.parametrize("precision", ["reference", "accurate"])
@pytest.mark.parametrize("frames", [90 + 39, 90 + 45])
def test_blocks_count_output_frames_where_a_model_pools(precision, frames):
    encoder = built(precision, lambda x, conv: conv(x, 3, 3, (1, 1)), lambda x, conv: average_pool(x, size=2))
    mel = toy_mel(8, frames)
    assert len(encoder.stream(Blocks(3)).push(mel[:, :20])) == 3
    assert_same(streamed(encoder, Blocks(3), cut(mel, 0)), by_windows(encoder, mel, Blocks(3)))


def test_a_graph_that_mixes_frames_after_its_stem_is_refused():
    encoder = built("reference", lambda x, conv: conv(x, 3, 3, (1, 1)), lambda x, conv: conv(x, 3, 1, (1, 1)))
    with pytest.raises(MelencError, match="cannot be streamed: conv"):
        encoder.stream(Blocks(4))
