"""Each format, written by its own library from trained weights, against that library in float32."""

import dataclasses
import json
import zipfile

import numpy as np
import pytest
from conftest import SAMPLE, error
from originals import assert_meets_contract, encoder_state, features_of, pipeline, small_decoder

import melenc
from melenc import MelencError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DIMS = {"n_mels": 80, "n_audio_ctx": 1500, "n_audio_state": 384, "n_audio_head": 6, "n_audio_layer": 4}
DIMS |= {"n_vocab": 16, "n_text_ctx": 8, "n_text_state": 384, "n_text_head": 6, "n_text_layer": 2}


@pytest.fixture(scope="module")
def expected(mel):
    return features_of(small_decoder().model.encoder, mel)


def fine_tuned():
    """Weights that are not fp16 values, the position table among them."""
    model = small_decoder()
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data *= 1 + torch.randn_like(parameter) / 100
    return model


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_shards_and_models_in_memory(tmp_path, mel, dtype):
    model = fine_tuned().to(getattr(torch, dtype))
    model.save_pretrained(tmp_path, max_shard_size="5MB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    from_memory = melenc.load(model).encode(mel)
    np.testing.assert_array_equal(melenc.load(tmp_path).encode(mel), from_memory)
    assert error(from_memory, features_of(model.float().model.encoder, mel)) <= 1e-3


def test_a_classifier_and_an_encoder_saved_alone(tmp_path, mel, expected):
    model = transformers.WhisperForAudioClassification(small_decoder().config)
    model.encoder.load_state_dict(encoder_state())
    model.save_pretrained(tmp_path / "classifier")
    model.encoder.save_pretrained(tmp_path / "encoder")
    for source in tmp_path / "classifier", tmp_path / "encoder/model.safetensors", model:
        assert_meets_contract(source, mel, expected)


def test_400_positions(tmp_path):
    model = small_decoder(max_source_positions=400)
    model.save_pretrained(tmp_path)
    samples = np.resize(melenc.load_audio(SAMPLE), 11 * 16000)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=8)
    mels = extractor([samples[: 8 * 16000], samples[8 * 16000 :]], sampling_rate=16000, return_tensors="np")
    expected = np.concatenate([features_of(model.model.encoder, mel) for mel in mels.input_features])
    assert error(melenc.load(tmp_path).encode_audio(samples), expected[:550]) <= 1e-3


def test_modules_that_compute_something_else():
    class Causal(torch.nn.Conv1d):
        def forward(self, x):
            return super().forward(torch.nn.functional.pad(x, (2, 0)))

    model = small_decoder()
    model.model.encoder.conv1 = Causal(80, 384, 3)
    with pytest.raises(MelencError, match="conv1 is a Causal"):
        melenc.load(model)
    with pytest.raises(MelencError, match="meta device"):
        melenc.load(small_decoder().to("meta"))
    with pytest.raises(MelencError, match="Linear must hold one of WhisperEncoder"):
        melenc.load(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("form", ["zip", "legacy", "views", "rezipped", "bfloat16"])
def test_pytorch_model_bin(tmp_path, mel, expected, form):
    model, path = small_decoder(), tmp_path / "pytorch_model.bin"
    model.config.save_pretrained(tmp_path)
    state = model.bfloat16().state_dict() if form == "bfloat16" else model.state_dict()
    if form == "views":  # transposed, and not at the start of their storage
        state = {name: torch.stack([x.transpose(0, -1)] * 2)[1].transpose(0, -1) for name, x in state.items()}
    torch.save(state, path, _use_new_zipfile_serialization=form != "legacy")
    if form == "rezipped":
        with zipfile.ZipFile(path.rename(tmp_path / "old")) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    assert_meets_contract(
        tmp_path, mel, features_of(model.float().model.encoder, mel) if form == "bfloat16" else expected
    )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_code_in_a_pickle_is_not_run(tmp_path):
    torch.save({"model_state_dict": {}, "dims": Trap(tmp_path / "ran")}, tmp_path / "trap.pt")
    with pytest.raises(MelencError, match="never run"):
        melenc.load(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def openai_model():
    """OpenAI's own class, filled module by module."""
    library = pytest.importorskip("whisper.model")
    model, source = library.Whisper(library.ModelDimensions(**DIMS)).eval(), small_decoder().model.encoder
    ours = model.encoder
    pairs = [(ours.conv1, source.conv1), (ours.conv2, source.conv2), (ours.ln_post, source.layer_norm)]
    for block, layer in zip(ours.blocks, source.layers, strict=True):
        a, b = block.attn, layer.self_attn
        pairs += [(a.query, b.q_proj), (a.key, b.k_proj), (a.value, b.v_proj), (a.out, b.out_proj)]
        pairs += [(block.attn_ln, layer.self_attn_layer_norm), (block.mlp_ln, layer.final_layer_norm)]
        pairs += [(block.mlp[0], layer.fc1), (block.mlp[2], layer.fc2)]
    for target, origin in pairs:
        target.load_state_dict(origin.state_dict())
    ours.positional_embedding.copy_(source.embed_positions.weight)
    return model


def test_openai(tmp_path, mel, expected, openai_model):
    state = {name: tensor.half() for name, tensor in openai_model.state_dict().items()}
    torch.save({"dims": dataclasses.asdict(openai_model.dims), "model_state_dict": state}, tmp_path / "tiny.pt")
    theirs = features_of(pytest.importorskip("whisper").load_model(str(tmp_path / "tiny.pt"), "cpu").encoder, mel)
    assert error(theirs, expected) <= 1e-3
    assert_meets_contract(tmp_path / "tiny.pt", mel, theirs)


@pytest.mark.parametrize(
    ("file", "dtype", "bits"),
    [
        ("weights.npz", "float16", None),
        ("weights.npz", "bfloat16", None),
        ("weights.safetensors", "float16", 4),
        ("weights.npz", "float32", 3),
    ],
)
def test_mlx(tmp_path, mel, openai_model, file, dtype, bits):
    mx, library = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_whisper.load_models")
    from mlx import nn, utils

    # MLX is slow on a CPU, so the window is short.
    config, mel = DIMS | {"n_audio_ctx": 40}, mel[:, :80]
    model = library.whisper.Whisper(library.whisper.ModelDimensions(**config))
    weights = [
        (name.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"), mx.array((x.mT if x.ndim == 3 else x).numpy()))
        for name, x in openai_model.encoder.named_parameters()
        for x in [x.detach()]
    ]
    model.encoder.load_weights(weights)
    model.set_dtype(getattr(mx, dtype))
    if bits:
        config["quantization"] = {"group_size": 64, "bits": bits}
        nn.quantize(model, **config["quantization"])
    flat = dict(utils.tree_flatten(model.parameters()))
    mx.savez(str(tmp_path / file), **flat) if file.endswith("npz") else mx.save_safetensors(str(tmp_path / file), flat)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "whisper"}))

    theirs = library.load_model(str(tmp_path), mx.float32)
    theirs.set_dtype(mx.float32)
    assert_meets_contract(tmp_path, mel, np.array(theirs.encoder(mx.array(mel.T[None])))[0])


@pytest.mark.parametrize("quantization", ["float32", "float16", "bfloat16", "int8", "int16"])
def test_ctranslate2(tmp_path, mel, quantization):
    ctranslate2 = pytest.importorskip("ctranslate2")
    from ctranslate2.converters.transformers import WhisperLoader

    model = small_decoder()
    # The converter stores equal tensors once, and the rest as aliases.
    model.model.encoder.layers[3].fc2.bias.data = model.model.encoder.layers[0].fc2.bias.data.clone()
    spec = WhisperLoader().get_model_spec(model)
    spec.register_vocabulary([str(token) for token in range(16)])
    spec.validate()
    spec.optimize(quantization)
    spec.save(str(tmp_path))
    theirs = ctranslate2.models.Whisper(str(tmp_path), compute_type="float32")
    expected = np.array(theirs.encode(ctranslate2.StorageView.from_array(mel[None])))[0]
    assert_meets_contract(tmp_path if quantization == "int8" else tmp_path / "model.bin", mel, expected)


def test_a_pipeline(mel, tiny):
    np.testing.assert_array_equal(melenc.load(pipeline()).encode(mel), tiny.encode(mel))
