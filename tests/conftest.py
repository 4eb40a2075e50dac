import functools
import os
from pathlib import Path

import numpy as np
import pytest

import melenc

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("MELENC_TEST_DATA", ROOT.parent / "shared"))
SAMPLE = ROOT / "samples/speech.flac"
TINY, SMALL, LARGE = (f"openai/whisper-{size}" for size in ("tiny", "small", "large-v3-turbo"))
SPEECH = ("jfk.wav", "198-209-0000.hq.ogg", "3436-172162-0000.hq.ogg")

large_model = pytest.mark.skipif(not os.environ.get("MELENC_TEST_LARGE"), reason="large model: set MELENC_TEST_LARGE=1")


def shared(name):
    """Other people's data, which is not in the repository."""
    if not (SHARED / name).exists():
        pytest.skip(f"no test data: {name} (set MELENC_TEST_DATA)")
    return SHARED / name


def error(result, reference):
    assert result.shape == reference.shape
    return np.linalg.norm(np.float64(result) - reference) / np.linalg.norm(reference)


@functools.cache
def loaded(model, precision="accurate"):
    return melenc.load(model, precision=precision)


@functools.cache
def speech_and_reference(model, clip):
    mel = melenc.log_mel(shared(f"audio/{clip}") if clip else SAMPLE, loaded(model, "reference").n_mels)
    return mel, loaded(model, "reference").encode(mel)


def pytorch_bf16(model, mels):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    encoder = transformers.WhisperModel.from_pretrained(model, dtype=torch.bfloat16).encoder
    with torch.no_grad():
        return np.stack([encoder(torch.from_numpy(mel)[None].bfloat16())[0][0].float().numpy() for mel in mels])


@pytest.fixture(scope="session")
def tiny():
    return loaded(TINY)


@pytest.fixture(scope="session")
def mel():
    return melenc.log_mel(SAMPLE)
