"""Both precisions on varied clips, against a 16-bit runtime and through a real decoder."""

import functools
import re
import runpy
import sys

import numpy as np
import pytest
from conftest import (
    LARGE,
    ROOT,
    SMALL,
    SPEECH,
    TINY,
    error,
    large_model,
    loaded,
    pytorch_bf16,
    shared,
    speech_and_reference,
)

import melenc

sizes = pytest.mark.parametrize("model", [TINY, SMALL, pytest.param(LARGE, marks=large_model)])


@functools.cache
def varied_mels_and_references():
    sys.path.append(str(ROOT / "benchmarks"))
    varied_clips = runpy.run_path(str(ROOT / "benchmarks/clips.py"))["varied_clips"]
    clips = varied_clips([melenc.load_audio(shared(f"audio/{clip}")) for clip in SPEECH])
    mels = np.stack([melenc.log_mel(clip) for clip in clips.values()])
    return mels, loaded(TINY, "reference").encode(mels)


def test_accurate_holds_on_every_varied_clip():
    mels, references = varied_mels_and_references()
    assert len(mels) >= 20
    assert max(map(error, loaded(TINY).encode(mels), references)) <= 1e-3


def test_fast_errs_no_more_than_bf16_on_the_varied_clips():
    mels, references = varied_mels_and_references()
    assert error(loaded(TINY, "fast").encode(mels), references) <= error(pytorch_bf16(TINY, mels), references)


@sizes
def test_fast_errs_no_more_than_bf16_on_speech(model):
    mels, references = map(np.stack, zip(*(speech_and_reference(model, clip) for clip in SPEECH), strict=True))
    assert error(loaded(model, "fast").encode(mels), references) <= error(pytorch_bf16(model, mels), references)


@sizes
def test_the_decoder_gives_the_same_words(model):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
    tokenizer = transformers.WhisperTokenizer.from_pretrained(model)
    mels, references = zip(*(speech_and_reference(model, clip) for clip in SPEECH), strict=True)

    def words(features):
        encoded = transformers.modeling_outputs.BaseModelOutput(torch.from_numpy(np.float32(features)))
        texts = tokenizer.batch_decode(
            whisper.generate(encoder_outputs=encoded, language="en"), skip_special_tokens=True
        )
        return [re.findall(r"[\w']+", text.lower()) for text in texts]

    expected = words(references)
    assert expected[0][:5] == ["and", "so", "my", "fellow", "americans"]
    for precision in "accurate", "fast":
        assert words(loaded(model, precision).encode(list(mels))) == expected


@pytest.mark.parametrize("precision", ["accurate", "fast"])
def test_bits_depend_on_neither_threads_nor_batch(mel, precision):
    mel = mel[:, :901]
    alone = loaded(TINY, precision).encode(mel)
    assert np.array_equal(loaded(TINY, precision).encode(np.stack([mel] * 5)), [alone] * 5)
    for threads in 1, 3, 64:
        assert np.array_equal(melenc.load(TINY, precision=precision, threads=threads).encode(mel), alone)


@pytest.mark.parametrize("precision", ["accurate", "fast"])
def test_every_product_has_a_task_for_each_of_64_threads(mel, precision):
    jobs = []
    encoder = melenc.load(TINY, precision=precision, threads=64)
    encoder.runtime.run({"mel": mel.T}, ("output",), after_job=jobs.append)
    assert min(job.tasks for job in jobs if type(job).__name__ in ("Matmul", "Attend")) >= 64
