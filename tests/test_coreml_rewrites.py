"""Core ML encoders: every spelling ends as a checkpoint's graph, and a near miss computes what it says."""

import cProfile
import json
import pstats
from collections import Counter

import numpy as np
import pytest
from conftest import error
from mil import ToyEncoder, Writer
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import MelencError
from melenc.cli import main
from melenc.engine import ops, tensor_ops
from melenc.engine.graph import constant, fingerprint, placeholder
from melenc.engine.plan import make_plan
from melenc.engine.reference import Reference, value_of
from melenc.engine.views import View
from melenc.inspection import inspect
from melenc.models.coreml.encoder import read_coreml

TENSORS, MEL = toy_tensors(width=32), toy_mel()  # heads of 16, whose scale fp16 holds exactly
FAMILIES = {
    "632MB": {"weights": "outliers"},
    "tiny": {"norm": "spelt"},
    "626MB": {"weights": "outliers", "attention": "matmul"},
    "947MB": {"weights": "low rank"},
    "whisper.cpp": {"norm": "affine", "attention": "split"},
}


def saved(folder, **spelling):
    toy = ToyEncoder(TENSORS, MEL, **spelling)
    return toy, toy.save(folder, toy.output)


def calls(model):
    return [(node.op.name, node.shape, site) for node, site, _ in make_plan(model.graph, ("output",)).steps]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_becomes_the_checkpoint(family, tmp_path):
    toy, bundle = saved(tmp_path, **FAMILIES[family])
    checkpoint = melenc.load(write_checkpoint(tmp_path / "checkpoint", toy.tensors), precision="reference")
    reference, accurate = melenc.load(bundle, precision="reference"), melenc.load(bundle)
    assert calls(accurate.model) == calls(checkpoint.model)
    assert (accurate.n_mels, accurate.width, accurate.max_frames, accurate.frame_rate) == (10, 32, 60, 50)
    assert error(reference.encode(MEL), toy.expected) < 1e-12  # the rewrites' float32 sums would show
    assert error(accurate.encode(MEL[None, :, None])[0], toy.expected) < 1e-3
    assert error(melenc.load(bundle, precision="fast").encode(MEL), toy.expected) < 5e-2

    names = [name for name in checkpoint.model.graph.named if family != "whisper.cpp" or not name.endswith(".q")]
    assert list(accurate.model.graph.named) == list(checkpoint.model.graph.named)
    for mel in MEL, MEL[:, :37], MEL[:, :1]:
        expected = checkpoint.trace(mel, names)
        for name, value in reference.trace(mel, names).items():
            assert error(value, expected[name]) < 1e-6, name
    mask = melenc.Blocks(4)
    for encoder in reference, accurate:
        assert error(encoder.encode(MEL, mask=mask), checkpoint.encode(MEL, mask=mask)) < 1e-3


CHUNK_FAULTS = "one head's scale,missing chunk,swapped chunks,swapped heads,swapped keys,swapped values,half the keys"
UNMATCHED = [
    *({"fault": fault} for fault in [*CHUNK_FAULTS.split(","), "softmax axis", "late scale", "norm over time"]),
    *({"fault": fault, "norm": "spelt"} for fault in ("mean over time", "not a square")),
    *({"fault": fault, "attention": "matmul"} for fault in ("interleaved heads", "weights transposed")),
]
STILL_ANY_LENGTH = [
    *({"fault": fault} for fault in ("another scale", "statistics", "tanh gelu")),
    {"fault": "outliers shifted", "weights": "outliers"},
]


@pytest.mark.parametrize("spelling", UNMATCHED + STILL_ANY_LENGTH, ids=lambda spelling: spelling["fault"])
def test_a_near_miss_computes_what_it_says(spelling, tmp_path):
    toy, bundle = saved(tmp_path, **spelling)
    encoder = melenc.load(bundle)
    assert error(melenc.load(bundle, precision="reference").encode(MEL), toy.expected) < 1e-12
    assert error(Reference(encoder.model.graph, 1).run({"mel": MEL.T}, ("output",))["output"], toy.expected) < 1e-6
    assert error(encoder.encode(MEL), toy.expected) < 1e-3
    assert encoder.model.has_fixed_length == (spelling in UNMATCHED)
    assert Counter(name for name, *_ in calls(encoder.model))["dense"] >= 10


def test_an_unmatched_graph_keeps_its_taps_and_refuses_other_lengths_and_masks(tmp_path):
    _, bundle = saved(tmp_path, fault="swapped heads")
    for precision in "accurate", "reference":
        encoder = melenc.load(bundle, precision=precision)
        assert list(encoder.trace(MEL)) == ["stem", "layers.0", "layers.1", "output"]
        with pytest.raises(MelencError, match="exactly 60"):
            encoder.encode(MEL[:, :40])
        with pytest.raises(MelencError, match="60"):
            encoder.encode(MEL[None], lengths=[40])
        with pytest.raises(MelencError, match="pad cannot be off"):
            encoder.encode_audio(np.zeros(800), pad=False)
        with pytest.raises(MelencError, match="no mask"):
            encoder.encode(MEL, mask=melenc.Blocks(5))
    assert inspect(bundle).ops_in_numpy["softmax"] == 12


def test_the_files_own_variables_can_be_had(tmp_path):
    toy, bundle = saved(tmp_path)
    traced = melenc.load(bundle).trace(MEL, [toy.output.name])
    assert error(traced[toy.output.name], toy.output.value) < 1e-7
    program = melenc.load_graph(bundle)
    assert (program.inputs, program.outputs) == ({"features": (1, 10, 1, 60)}, {toy.output.name: (1, 32, 1, 30)})
    assert error(program.run({"features": MEL[None, :, None]})[toy.output.name], toy.output.value) < 1e-5


@pytest.mark.parametrize("seed", range(30))
def test_any_convolution_reaches_the_kernels_unharmed(seed, tmp_path):
    rng, toy = np.random.default_rng(seed), ToyEncoder(TENSORS, MEL)
    taps, stride, out = (int(n) for n in rng.integers(1, [9, 12, 40]))
    toy.inputs, toy.lines = [], []
    weight, bias = (np.float16(rng.standard_normal(shape)) for shape in ((out, 10, 1, taps), out))
    y = toy.conv(toy.input("x", MEL[None, :, None]), toy.const(weight), bias, stride, rng.integers(0, 20, 2).tolist())
    assert error(melenc.load_graph(toy.save(tmp_path, y)).run({"x": MEL[None, :, None]})[y.name], y.value) < 1e-5


def _random_layout_change(rng, view, x):
    kind, axis = rng.integers(4), int(rng.integers(x.ndim))
    if kind == 0:
        axes = tuple(rng.permutation(x.ndim).tolist())
        return view.transposed(axes), x.transpose(axes)
    if kind == 1:
        first = int(rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0]))
        shape = tuple(rng.permutation([first, x.size // first, 1]).tolist())
        return view.reshaped(shape), x.reshape(shape)
    cuts = [range(x.shape[axis])[rng.integers(x.shape[axis]) :: rng.integers(1, 3)]]
    if kind == 3:
        cuts = [range(start, start + 1) for start in range(x.shape[axis])][:: rng.choice([1, 1, -1])]
    parts = [(*map(range, x.shape[:axis]), cut, *map(range, x.shape[axis + 1 :])) for cut in cuts]
    value = np.concatenate([tensor_ops.slice_.evaluate(x, ranges) for ranges in parts], axis)
    return View.joined([view.sliced(ranges) for ranges in parts], axis), value


def test_views_follow_numpy():
    rng, base, values = np.random.default_rng(0), placeholder(name="x", shape=(6, 8)), np.arange(48).reshape(6, 8)
    checked = wholes = 0
    for _ in range(1500):
        view, x = View.of(base), values
        while rng.random() < 0.85 and (change := _random_layout_change(rng, view, x))[0]:
            view, x = change
            assert np.array_equal(view.offset + np.tensordot(view.strides, np.indices(view.shape), 1), x)
            checked += 1
            if whole := view.whole():
                assert np.array_equal(value_of(whole, {base: values}), x)
                wholes += 1
    assert checked > 2000 and wholes > 1000


def test_a_fingerprint_survives_depth_and_sharing():
    def doubled(node):
        for _ in range(3000):
            node = ops.add(node, node)
        return fingerprint(node)

    one = constant(np.ones(2))
    assert len({doubled(one), doubled(one), doubled(constant(np.ones(2)))}) == 2


def test_a_program_that_is_no_encoder_is_sent_to_load_graph(tmp_path):
    writer = Writer()
    x = writer.input("x", np.ones(5, np.float32))
    with pytest.raises(MelencError, match=r"not an encoder.*load_graph"):
        melenc.load(writer.save(tmp_path, writer.op("square", x.value, x=x)))


def test_inspect(tmp_path, capsys):
    toy, bundle = saved(tmp_path, weights="outliers")
    (bundle / "weights/weight.bin").unlink()
    reports = []
    for model in bundle / "model.mil", write_checkpoint(tmp_path / "checkpoint", TENSORS):
        assert main(["inspect", str(model), "--json"]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    program, checkpoint = reports
    assert program["inputs"] == {"features": "fp32 (1, 10, 1, 60)"}
    assert sum(program["ops_before"].values()) == len(toy.lines)
    assert program["ops_after"] == checkpoint["ops_after"] == {"dense": 10, "packed_attention": 2, "layer_norm": 1}
    assert program["architecture"] == checkpoint["architecture"]
    assert [program["architecture"][key] for key in ("blocks", "heads", "MLP width")] == ["2", "2", "40"]
    stem, block = 60 * 32 * 30 + 30 * 32 * 96, 30 * 32 * (4 * 32 + 2 * 40 + 2 * 30)
    assert program["flops"] == checkpoint["flops"] == 2 * (stem + 2 * block)
    matrices = sum(value.size for name, value in TENSORS.items() if value.ndim > 1 and "positions" not in name)
    assert program["weight_bytes"]["palettised, 4-bit"] == matrices // 2
    assert checkpoint["weight_bytes"] == {"dense float16": sum(value.nbytes for value in TENSORS.values())}
    assert main(["inspect", str(bundle)]) == 0
    assert "Ops after the rewrites: 13" in capsys.readouterr().out


def test_reading_ten_times_the_graph_takes_ten_times_the_steps(tmp_path):
    def steps(layers):
        toy = ToyEncoder(toy_tensors(width=8, layers=layers), MEL, weights="outliers", norm="spelt")
        bundle = toy.save(tmp_path, toy.output)
        with cProfile.Profile() as profile:
            make_plan(read_coreml(bundle).graph, ("output",))
        return pstats.Stats(profile).total_calls

    assert steps(30) < 10 * steps(3)
