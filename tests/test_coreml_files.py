"""Published Core ML graphs."""

import subprocess
import sys

import numpy as np
import pytest
from conftest import LARGE, SPEECH, TINY, error, large_model, loaded, shared

import melenc
from melenc.engine.plan import make_plan
from melenc.inspection import inspect

SEED, SMALLEST = "seeds/audio_encoder.mil", "coreml/whisperkit_tiny.mil"
TURBO = [SEED, "coreml/whispercpp_large-v3-turbo.mil", "coreml/whisperkit_large-v3-v20240930_626MB.mil"]


def with_weights(name, checkpoint, cache):
    """A bundle, a mel, and what transformers computes from it. They are slow to make, so pytest's cache keeps them."""
    text, tool = shared(name), shared("tools/coreml_bundle.py")
    folder = cache.mkdir(text.stem)
    if not (folder / "mel.npy").exists():
        for module in "coremltools", "soundfile", "transformers":
            pytest.importorskip(module)
        subprocess.run([sys.executable, tool, text, checkpoint, folder], check=True, capture_output=True)
    return folder / "AudioEncoder.mlmodelc", np.load(folder / "mel.npy"), np.load(folder / "expected.npy")


def kernel_calls(model):
    steps = make_plan(model.graph, ("output",)).steps
    return [(node.op, node.shape, [x.shape for x in node.inputs], site) for node, site, _ in steps]


@pytest.mark.parametrize(
    ("name", "checkpoint"), [(SMALLEST, TINY), *(pytest.param(name, LARGE, marks=large_model) for name in TURBO)]
)
def test_a_published_encoder_agrees_with_transformers(name, checkpoint, cache):
    bundle, mel, expected = with_weights(name, checkpoint, cache)
    encoder = melenc.load(bundle)
    assert error(encoder.encode(mel[None, :, None])[0], expected) < 1e-3
    assert kernel_calls(encoder.model) == kernel_calls(loaded(checkpoint, "reference").model)


@pytest.mark.parametrize(("name", "checkpoint"), [(SMALLEST, TINY), pytest.param(SEED, LARGE, marks=large_model)])
def test_the_literal_reference_agrees_with_transformers(name, checkpoint, cache):
    bundle, mel, expected = with_weights(name, checkpoint, cache)
    assert error(melenc.load(bundle, precision="reference").encode(mel), expected) < 1e-3


@pytest.mark.parametrize("name", TURBO)
def test_a_bare_graph_is_all_kernels(name):
    found = inspect(shared(name))
    assert found.ops_after == {"dense": 130, "packed_attention": 32, "layer_norm": 1}
    assert found.architecture["input frames"] == "up to 3000"
    assert name != SEED or found.ops_before.total() == 40_975


def log_mel_with_fp16_constants(samples):
    """Whisper's formula on the publisher's tables. In fp16 its floor of 1e-10 becomes an added 2^-24."""
    weights = shared("coreml/MelSpectrogram.mlmodelc/weights/weight.bin")
    *basis, filters = (
        np.float64(np.fromfile(weights, np.float16, rows * columns, offset=record + 64)).reshape(rows, columns).T
        for record, rows, columns in [(64, 201, 400), (160960, 201, 400), (321856, 128, 201)]
    )
    padded = np.pad(np.pad(np.float64(samples), (0, 480_000 - len(samples))), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:-1]
    power = sum((frames @ part) ** 2 for part in basis)
    decades = np.log(power @ filters + 2**-24).T * np.float16(1 / np.log(10))
    return (np.maximum(decades, decades.max() - 8) + 4) / 4


@pytest.mark.parametrize("precision", ["accurate", "reference"])
@pytest.mark.parametrize("clip", SPEECH)
def test_the_mel_program_agrees_with_log_mel(clip, precision):
    samples = melenc.load_audio(shared(f"audio/{clip}"))
    program = melenc.load_graph(shared("coreml/MelSpectrogram.mlmodelc"), precision=precision)
    found = program.run({"audio": np.pad(samples, (0, 480_000 - len(samples)))})["melspectrogram_features"][0, :, 0]
    assert error(found, melenc.log_mel(samples, 128)) < 1e-2
    assert error(found, log_mel_with_fp16_constants(samples)) < (1e-5 if precision == "accurate" else 1e-12)
