"""whisper-tiny's trained weights, in the libraries that write checkpoints."""

import copy
import functools

import pytest
from conftest import TINY, error

import melenc


@functools.cache
def _whisper():
    transformers = pytest.importorskip("transformers")
    return transformers.WhisperForConditionalGeneration.from_pretrained(TINY, dtype="float32")


def whisper():
    return copy.deepcopy(_whisper())


@functools.cache
def processor():
    return pytest.importorskip("transformers").WhisperProcessor.from_pretrained(TINY)


def pipeline():
    parts = {"tokenizer": processor().tokenizer, "feature_extractor": processor().feature_extractor}
    return pytest.importorskip("transformers").pipeline("automatic-speech-recognition", whisper(), **parts)


def small_decoder(**changes):
    """The trained encoder beside a decoder that is quick to write."""
    transformers = pytest.importorskip("transformers")
    config = copy.deepcopy(_whisper().config)
    config.update({"decoder_layers": 1, "vocab_size": 16, "suppress_tokens": None, "begin_suppress_tokens": None})
    config.update({f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")} | changes)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.model.encoder.load_state_dict(encoder_state(config.max_source_positions))
    return model


def encoder_state(positions=1500):
    state = _whisper().model.encoder.state_dict()
    return state | {"embed_positions.weight": state["embed_positions.weight"][:positions]}


def features_of(module, mel, **options):
    import torch

    with torch.no_grad():
        result = module(torch.from_numpy(mel[None]), **options)
    return (result if isinstance(result, torch.Tensor) else result[0])[0].numpy()


def assert_meets_contract(source, mel, expected):
    assert error(melenc.load(source).encode(mel), expected) <= 1e-3
