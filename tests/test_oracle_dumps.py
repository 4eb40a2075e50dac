"""What `trace` and `compare` take and give: names, files, layouts, reports and the command line."""

import json
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import ml_dtypes
import numpy as np
import pytest
from conftest import SAMPLE, TINY, loaded
from memory_cap import memory_cap
from mil import ToyEncoder
from safetensors import safe_open
from safetensors.numpy import save_file
from threadpoolctl import threadpool_info
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import MelencError
from melenc.cli import main
from melenc.engine import reference
from melenc.oracle import caveats, runs
from melenc.oracle.comparison import compare
from melenc.testing import assert_matches
from melenc.tracing import variables

MEL = toy_mel()
MAIN = ["stem", "layers.0", "layers.1", "output"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("toy"), toy_tensors())


@pytest.fixture(scope="module")
def toy(folder):
    return melenc.load(folder, precision="reference")


@pytest.fixture
def taps(toy):
    return {name: value.astype(np.float32) for name, value in toy.trace(MEL).items()}


def command(*arguments):
    return main([str(argument) for argument in arguments])


def test_trace_names(toy):
    assert list(toy.trace(MEL)) == MAIN
    assert list(toy.trace(MEL, "hidden_states")) == ["stem", "layers.0", "output"]
    assert np.array_equal(toy.trace(MEL, "output")["output"], toy.encode(MEL))
    for names, cause in ("layer.1", "nearest name is 'layers.1'"), ([], "no tap"), ([3], "string"), (3, "string"):
        with pytest.raises(MelencError, match=cause):
            toy.trace(MEL, names)


def test_trace_and_diagnosis_stop_at_their_last_tap(toy, taps, monkeypatch):
    computed, apply = [], reference.Workers.apply
    monkeypatch.setattr(reference.Workers, "apply", lambda s, n, *a, **k: computed.append(n) or apply(s, n, *a, **k))
    toy.trace(MEL, ["layers.0.q"])
    named = toy.model.graph.named
    assert named["layers.0.q"] in computed and named["layers.0.k"] not in computed
    computed.clear()
    assert compare(toy, MEL, taps | {"layers.0": taps["layers.0"] * 1.01}).first_bad == "layers.0"
    assert computed.count(named["stem"]) == computed.count(named["layers.1"]) == 4 < computed.count(named["layers.0"])


def write_folder(path, arrays):
    path.mkdir()
    for name, value in arrays.items():
        np.save(path / f"{name}.npy", value)


WRITERS = {
    "a.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "a.safetensors": lambda path, arrays: save_file(arrays, path),
    "folder": write_folder,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_files_give_the_dicts_report(tmp_path, toy, taps, name, dtype):
    arrays = {tap: value.astype(dtype, order="C") for tap, value in taps.items()} | {"tokens": np.arange(3)}
    WRITERS[name](tmp_path / name, arrays)
    report = compare(toy, MEL, tmp_path / name, expect=np.dtype(dtype).name)
    assert report.ok and report.ignored == ["tokens"]
    assert report == compare(toy, MEL, arrays, expect=np.dtype(dtype).name)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x[None],
        lambda x: x.T,
        lambda x: x.T[None, :, None],
        lambda x: x.reshape(1, 30, 2, 12),
        lambda x: x.reshape(1, 30, 2, 12).swapaxes(1, 2),
    ],
)
def test_layouts(toy, taps, arrange):
    assert compare(toy, MEL, {name: arrange(value) for name, value in taps.items()}) == compare(toy, MEL, taps)


def test_a_wider_backend_may_dump_every_tap_in_fp16(mel):
    encoder, mel = loaded(TINY, "reference"), mel[:, :100]
    taps = {name: value.astype(np.float16) for name, value in encoder.trace(mel, encoder.model.graph.named).items()}
    assert compare(encoder, mel, taps, expect="float16").ok
    assert "too coarse for expect=float32" in str(compare(encoder, mel, {"stem": taps["stem"]}))


def test_an_ambiguous_layout_needs_a_word(toy):
    mel = MEL[:, :48]
    square = toy.encode(mel)
    for value, layout in (square, "frames-first"), (square.T, "channels-first"), (square.T.ravel(), "channels-first"):
        with pytest.raises(MelencError, match="ambiguous"):
            compare(toy, mel, value)
        assert compare(toy, mel, value, layout=layout).ok
    assert compare(toy, mel, square.T[None, :, None]).ok


def test_names_and_hidden_states(toy, taps):
    states = np.stack([taps["stem"], taps["layers.0"], taps["output"]])
    dump = {"all": states, "h": taps["layers.1"], "layers.1": taps["stem"], "last_hidden_state": taps["output"]}
    report = compare(toy, MEL, dump, names={"all": "hidden_states", "h": "layers.1"})
    assert report.ok and report.ignored == ["layers.1"]
    assert [tap.key for tap in report.taps] == ["all[0]", "all[1]", "h", "last_hidden_state"]


@pytest.mark.parametrize(
    ("dump", "options", "cause"),
    [
        ({}, {}, "no known tap"),
        ({"logits": np.zeros(3)}, {}, "no known tap.*'logits'"),
        (np.zeros((2, 30, 24)), {}, "a batch of 2"),
        (np.zeros((29, 24)), {}, "30 frames.*padding"),
        (np.zeros((30, 24), np.uint16), {}, "not uint16"),
        (None, {}, "not object"),
        ([np.zeros((30, 24))] * 4, {}, "3 arrays, not 4"),
        ({"a": 0, "b": 0}, {"names": {"a": "stem", "b": "stem"}}, "both"),
        ({"a": 0}, {"names": {"a": "layers.9"}}, "no tap 'layers.9'"),
        ({"a": 0}, {"names": ["a"]}, "names must map"),
        ({}, {"expect": "fp16"}, "expect must be"),
        ({}, {"layout": "NCHW"}, "layout must be"),
        ("nothing.npz", {}, "does not exist"),
        (SAMPLE, {}, "is not an .npz"),
    ],
)
def test_unusable_dumps(toy, dump, options, cause):
    with pytest.raises(MelencError, match=cause):
        compare(toy, MEL, dump, **options)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_a_value_that_is_not_finite_fails(toy, taps, value):
    taps["layers.0"][7, 3] = value
    report = compare(toy, MEL, taps, expect="int8")
    assert (report.first_bad, report.cause, report["layers.0"].local.worst_frame) == ("layers.0", None, 7)
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["ok"] is False
    assert not re.search(r'="[^"]*\b(nan|inf)\b', report.to_html())


def test_figures(toy, taps):
    exact = toy.trace(MEL, "stem")["stem"]
    taps["stem"][11, 5] += 0.5
    error = compare(toy, MEL, taps)["stem"].cumulative
    assert error.relative == pytest.approx(0.5 / np.linalg.norm(exact))
    assert error.snr_db == pytest.approx(10 * np.log10(np.square(exact).sum() / 0.25))
    assert (error.largest_difference, error.worst_frame, error.worst_time) == (pytest.approx(0.5), 11, 0.22)


def test_compressed_weights_are_judged_against_themselves(tmp_path, toy):
    coarse = {name: np.round(value * 16) / 16 for name, value in toy_tensors().items()}
    port = melenc.load(write_checkpoint(tmp_path, coarse), precision="reference")
    assert compare(port, MEL, port.trace(MEL)).ok and not compare(toy, MEL, port.trace(MEL), expect="float16").ok


def test_core_ml_variables(tmp_path):
    program = ToyEncoder(toy_tensors(), MEL)
    encoder = melenc.load(program.save(tmp_path, program.output), precision="reference")
    values = encoder.trace(MEL, [name for name, node in variables(encoder.model).items() if not node.is_constant])
    assert np.allclose(values[program.output.name], program.output.value)
    assert compare(encoder, MEL, values).conclusive
    with pytest.raises(MelencError, match="int8"):
        compare(encoder, MEL, values, expect="int8")

    report = compare(encoder, MEL, values)
    inner = next(tap.name for tap in report.taps[20:] if tap.name == tap.key)
    assert report.ok and compare(encoder, MEL, values | {inner: values[inner] * 1.01}).first_bad == inner
    last_block = report["layers.1"].key  # a variable that is a tap, so that a cause can be named
    assert compare(encoder, MEL, {last_block: values[last_block], "output": values[last_block]}).cause == (
        "missing last norm"
    )


def test_noise_and_silence_are_told_from_speech(mel):
    rng = np.random.default_rng(0)
    hisses = [melenc.log_mel(rng.standard_normal(seconds * 16000) / 10) for seconds in (3, 30)]
    for noise in (rng.standard_normal((80, 3000)), rng.uniform(-1, 1, (80, 100)), *hisses):
        assert "is noise" in next(caveats.of_input(noise))
    assert "silence" in next(caveats.of_input(melenc.log_mel(np.zeros(16000))))
    assert not list(caveats.of_input(mel))


def test_memory_does_not_grow_with_depth(tmp_path):
    def peak(layers):
        tensors, mel = toy_tensors(width=64, layers=layers, positions=250), toy_mel(frames=500)
        encoder = melenc.load(write_checkpoint(tmp_path / str(layers), tensors), precision="reference", threads=1)
        np.savez(tmp_path / "taps.npz", **encoder.trace(mel))
        tracemalloc.start()
        assert compare(encoder, mel, tmp_path / "taps.npz").ok
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(30) < 1.5 * peak(3)


def test_concurrent_reference_runs_agree_and_leave_blas_as_it_was(toy):
    before, expected = threadpool_info(), toy.encode(MEL)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(result, expected) for result in pool.map(toy.encode, [MEL] * 20))
    assert all(library in threadpool_info() for library in before)


def test_a_long_run_shows_progress(toy, taps, monkeypatch, capsys):
    monkeypatch.setattr(runs, "QUIET_SECONDS", 0)
    compare(toy, MEL, taps, progress=False)
    assert capsys.readouterr() == ("", "")
    compare(toy, MEL, taps)
    out, err = capsys.readouterr()
    assert out == "" and "comparing" in err


def test_assert_matches(toy, taps):
    assert assert_matches(toy, MEL, taps).conclusive
    with pytest.warns(UserWarning, match="nothing after stem"):
        assert_matches(toy, MEL, {"stem": taps["stem"]})
    with pytest.raises(AssertionError, match=r"is output\. Cause: missing last norm"):
        assert_matches(toy, MEL, taps | {"output": taps["layers.1"]})


@pytest.mark.parametrize("name", ["taps.npz", "taps.safetensors"])
def test_a_trace_records_its_model_and_input(tmp_path, folder, toy, name, capsys):
    path, mel = tmp_path / name, tmp_path / "mel.npy"
    np.save(mel, MEL[:, :48])  # square taps, whose layout only the record tells
    assert command("trace", folder, mel, "-o", path, "--taps", "layers.1.q", "hidden_states") == 0
    assert "fp16 headroom" in capsys.readouterr().out
    if name.endswith("npz"):
        with np.load(path) as file:
            text, query = str(file["melenc.trace"]), file["layers.1.q"]
    else:
        with safe_open(path, "numpy") as file:
            text, query = file.metadata()["melenc.trace"], file.get_tensor("layers.1.q")
    assert json.loads(text).items() >= {"format_version": 1, "model": str(folder), "input": str(mel)}.items()
    assert np.array_equal(query, toy.trace(MEL[:, :48], "layers.1.q")["layers.1.q"])
    assert command("compare", folder, mel, path) == 0
    with pytest.raises(MelencError, match="another input"):
        compare(toy, MEL[:, 1:49], path)


def test_trace_pads_audio_as_log_mel_does(tmp_path, mel):
    assert command("trace", TINY, SAMPLE, "-o", tmp_path / "a.npz", "--taps", "stem", "--dtype", "float32") == 0
    with np.load(tmp_path / "a.npz") as file:
        assert np.array_equal(file["melenc.mel"], mel) and file["stem"].dtype == np.float32


def test_compare_command(tmp_path, monkeypatch, folder, taps, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("mel.npy", MEL[None])
    np.savez("<i>.npz", **{"stem": taps["stem"], "a=b": taps["layers.1"], "<script>": np.zeros(1)})
    arguments = "compare", folder, "mel.npy", "<i>.npz"
    assert command(*arguments, "--names", "a=b=layers.1") == 0
    assert "Ignored keys: '<script>'" in capsys.readouterr().out
    assert command(*arguments, "--names", "a=b=output", "--json", "--html", "page.html") == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["first_bad"], report["cause"], report["ignored"]) == ("output", "missing last norm", ["<script>"])

    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert tags.count("svg") == 4 and not {"script", "i", "src", "href"} & set(tags)

    before = {path: path.read_bytes() for path in [*tmp_path.iterdir(), *folder.iterdir()]}
    for refused in (
        (*arguments, "--html", "<i>.npz"),
        (*arguments, "--names", "stem", "--html", "other.html"),
        ("compare", folder, "mel.npy", "mel.npy", "--html", "page.html"),
        ("trace", folder, "mel.npy", "-o", "taps.pt"),
        ("trace", folder, "mel.npy", "-o", folder / "model.safetensors"),
        ("trace", folder, SAMPLE, "-o", "long.npz"),
    ):
        assert command(*refused) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1
    assert {path: path.read_bytes() for path in [*tmp_path.iterdir(), *folder.iterdir()]} == before


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.npy"])
@memory_cap()
def test_damaged_files_give_a_report_or_a_message(tmp_path, toy, taps, name):
    path, rng, refused = tmp_path / name, np.random.default_rng(0), 0
    WRITERS.get(name, lambda path, arrays: np.save(path, taps["output"]))(path, {"stem": taps["stem"].copy()})
    clean = np.fromfile(path, np.uint8)
    for trial in range(60):
        data = clean[: rng.integers(len(clean))].copy() if trial % 4 == 0 else clean.copy()
        if trial % 4:
            data[rng.integers(-100 if name == "a.npz" else 0, 250, 2)] = rng.integers(256, size=2)  # headers
        data.tofile(damaged := tmp_path / f"{trial}-{name}")
        try:
            compare(toy, MEL, damaged).to_json()
        except MelencError:
            refused += 1
    assert 15 <= refused < 60
