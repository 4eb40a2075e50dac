"""Patched transformers and faster-whisper models against themselves unpatched, in float32."""

import copy
import pickle

import numpy as np
import pytest
from conftest import SAMPLE, SPEECH, TINY, error, loaded, shared
from originals import features_of, pipeline, processor, small_decoder, whisper

import melenc
from melenc import MelencError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

RATE = 16_000


@pytest.fixture(scope="module")
def speech():
    return [melenc.load_audio(shared(f"audio/{clip}")) for clip in SPEECH]


@pytest.fixture(scope="module")
def long_recording(speech):
    return np.resize(np.concatenate(speech), 70 * RATE)


def forbid(module):
    """Proof that the library's own encoder does not run."""
    module.forward = None
    return module


@pytest.fixture(scope="module")
def pair():
    patched = melenc.patch(whisper())
    forbid(patched.model.encoder.conv1)
    return whisper(), patched


def inputs_for(audio, **options):
    return processor()(audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **options)


def test_a_batch_with_language_detection(pair, speech):
    theirs, ours = (model.generate(**inputs_for(speech)) for model in pair)
    assert ours.tolist() == theirs.tolist()
    assert "ask not what your country" in processor().decode(ours[0])


def test_a_long_recording(pair, long_recording):
    inputs = inputs_for(long_recording, truncation=False, padding="longest")
    theirs, ours = (model.generate(**inputs, return_timestamps=True, language="en") for model in pair)
    assert ours.tolist() == theirs.tolist()
    assert ours.shape[1] > 150


def test_a_pipeline_with_word_timestamps():
    recogniser, samples = pipeline(), melenc.load_audio(SAMPLE)
    options = {"return_timestamps": "word", "generate_kwargs": {"num_beams": 2}}
    expected = recogniser(samples, **options)
    assert melenc.patch(recogniser, loaded(TINY)) is recogniser
    forbid(recogniser.model.model.encoder.conv1)
    assert recogniser(samples, **options) == expected
    assert len(expected["chunks"]) > 5


@pytest.mark.parametrize("options", [{}, {"output_hidden_states": [1, -1]}, {"tie_last_hidden_states": False}])
def test_hidden_states(pair, mel, options):
    with torch.no_grad():
        options = {"output_hidden_states": True, "return_dict": False} | options
        theirs, ours = (model.model.encoder(torch.from_numpy(mel[None]), **options) for model in pair)
    for a, b in zip([ours[0], *ours[1]], [theirs[0], *theirs[1]], strict=True):
        assert a is None if b is None else error(a.numpy(), b.numpy()) <= 1e-3


def test_a_classifier_that_weighs_the_layers(mel):
    model = transformers.WhisperForAudioClassification(small_decoder(use_weighted_layer_sum=True).config).eval()
    model.encoder = small_decoder().model.encoder
    expected = features_of(model, mel)
    assert error(features_of(melenc.patch(model), mel), expected) <= 1e-3


@pytest.fixture
def short(mel):
    return melenc.patch(small_decoder(max_source_positions=100)), torch.from_numpy(mel[None, :, :200].copy())


def test_gradients(short):
    model, mels = short
    labels = torch.tensor([[1, 2]])
    loss = model(mels, labels=labels).loss
    with pytest.raises(MelencError, match="no gradients"):
        loss.backward()
    model.freeze_encoder()
    model.zero_grad()
    model(mels, labels=labels).loss.backward()
    assert model.model.decoder.layers[0].fc1.weight.grad.any()
    with pytest.raises(MelencError, match="no gradients"):
        model(mels.requires_grad_(), labels=labels).loss.backward()


def test_what_cannot_be_given(short):
    model, mels = short
    encoder = model.model.encoder
    with pytest.raises(MelencError, match="no attention weights"):
        encoder(mels, output_attentions=True)
    with pytest.raises(MelencError, match="no attention weights"):
        model.generate(mels, output_attentions=True, return_dict_in_generate=True, max_new_tokens=1)
    with pytest.raises(MelencError, match="whole windows"):
        encoder(mels[..., :100])
    with (
        encoder.layers[1].register_forward_hook(lambda *_: None),
        pytest.raises(MelencError, match=r"on its layers\.1"),
    ):
        encoder(mels)
    encoder.config.dropout = 0.1
    with pytest.raises(MelencError, match="no dropout"):
        encoder.train()(mels)


def test_copies_new_weights_and_other_dtypes(short, tmp_path):
    model, mels = short
    mel, before = mels[0].numpy(), features_of(model.model.encoder, mels[0].numpy())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with torch.no_grad():
            twin.model.encoder.layer_norm.bias += 1
        assert error(features_of(twin.model.encoder, mel), before + 1) <= 1e-6
    model.save_pretrained(tmp_path)
    np.testing.assert_array_equal(melenc.load(tmp_path).encode(mel), before)
    model.load_state_dict(twin.state_dict())
    assert error(features_of(model.model.encoder, mel), before + 1) <= 1e-6
    with torch.inference_mode():
        assert model.bfloat16().model.encoder(mels.bfloat16())[0].dtype == torch.bfloat16


def retrained():
    model = small_decoder()
    torch.manual_seed(0)
    for parameter in model.model.encoder.layers.parameters():
        parameter.data += torch.randn_like(parameter) * parameter.data.std() / 5
    return model


def test_a_given_encoder_must_be_the_models(tiny):
    melenc.patch(small_decoder().bfloat16(), loaded(TINY, "fast"))
    for model, cause in (retrained(), "features differ by"), (small_decoder(max_source_positions=400), "takes mels"):
        with pytest.raises(MelencError, match=cause):
            melenc.patch(model, tiny)
        assert "forward" not in vars(model.model.encoder)
    with pytest.raises(MelencError, match="not str"):
        melenc.patch(TINY)
    with pytest.raises(MelencError, match="must come from melenc"):
        melenc.patch(small_decoder(), TINY)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("ctranslate2"))
    converter = pytest.importorskip("ctranslate2").converters.TransformersConverter(TINY, copy_files=["tokenizer.json"])
    return converter.convert(folder, quantization="float16", force=True)


@pytest.fixture(scope="module")
def faster_pair(converted):
    theirs, ours = (pytest.importorskip("faster_whisper").WhisperModel(converted, compute_type="float32") for _ in "ab")
    return theirs, melenc.patch(ours, melenc.load(converted))


def transcript(model, audio, **options):
    segments, info = model.transcribe(audio, **{"beam_size": 1, "temperature": 0} | options)
    return info.language, [
        (s.text, s.start, s.end, [(w.word, w.start, w.end) for w in s.words or ()]) for s in segments
    ]


def test_faster_whisper(faster_pair, speech, long_recording, mel):
    for audio in *speech, long_recording:
        theirs, ours = (transcript(model, audio) for model in faster_pair)
        assert ours == theirs
        assert ours[1]
    np.testing.assert_array_equal(np.array(faster_pair[1].encode(mel))[0], loaded(TINY).encode(mel))


def test_faster_whisper_in_batches_with_word_timestamps(faster_pair):
    from faster_whisper import BatchedInferencePipeline

    audio, clips = np.resize(melenc.load_audio(SAMPLE), 12 * RATE), [{"start": 0, "end": 6}, {"start": 6, "end": 12}]
    options = {"word_timestamps": True, "clip_timestamps": clips, "beam_size": 2}
    theirs, ours = (transcript(BatchedInferencePipeline(model), audio, **options) for model in faster_pair)
    assert ours == theirs
    assert ours[1][0][3]


def test_faster_whisper_checks_the_encoder(converted):
    library = pytest.importorskip("faster_whisper")
    model = library.WhisperModel(converted, compute_type="int8")
    with pytest.raises(MelencError, match=r"pass melenc\.load"):
        melenc.patch(model)
    with pytest.raises(MelencError, match="features differ by"):
        melenc.patch(model, melenc.load(retrained()))
    melenc.patch(library.BatchedInferencePipeline(model), loaded(TINY, "fast"))
    assert "encode" in vars(model)
