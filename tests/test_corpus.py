import errno
import fcntl
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, SAMPLE, TINY
from huggingface_hub import hf_hub_download
from memory_cap import memory_cap
from recordings import noise, write_audio
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc.cli import main

NAMES = ["a.wav", "a.flac", "deep/er/b.MP3", "deep/c é.m4a"]
MANIFEST = Path("out/melenc-manifest.jsonl")
TWO_RESULTS = ("--tap", "layers.0", "--tap", "hidden_states:mean")
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_checkpoint(Path("model"), toy_tensors())
    for seed, name in enumerate(NAMES):
        write_audio(Path("in", name), noise(0.5 + seed / 2, seed=seed))


def command(*flags, inputs=("in",), output="out", model="model"):
    return ["encode", model, *inputs, "-o", output, *flags]


def job(*flags, **places):
    return main(command(*flags, **places))


def tree(folder, pattern="*"):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob(pattern) if path.is_file()}


def features(folder="out"):
    return tree(folder, "*.npy")


def counts(capsys):
    """Encoded, up to date and failed, in the last job."""
    return tuple(map(int, re.findall(r"\d+", capsys.readouterr().out.splitlines()[-1])))


def assert_refused(capsys, cause, *flags, **places):
    before = tree("."), set(Path().rglob("*"))
    capsys.readouterr()
    assert job(*flags, **places) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (tree("."), set(Path().rglob("*"))) == before


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--no-trim", "--mel", "file"], {"trim": False, "mel": "file"}),
        (["--pool", "mean", "--dtype", "float16", "--threads", "1"], {"pool": "mean", "dtype": "float16"}),
        (["--no-pad", "--threads", "9"], {"pad": False}),
    ],
)
def test_the_tree_is_mirrored_with_what_python_gives(flags, options):
    assert job(*flags) == 0
    assert set(tree("out")) == {MANIFEST.name, *(f"{name}.npy" for name in NAMES)}
    for name in NAMES:
        expected = melenc.load("model").encode_audio(f"in/{name}", **options)
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), expected, strict=True)


def test_several_results_and_the_disk_that_they_take(capsys):
    assert job(*TWO_RESULTS, "--tap", "hidden_states") == 0
    states = melenc.load("model").encode_audio("in/a.flac", taps="hidden_states")
    stacked = np.stack(list(states.values()), 1)
    assert np.array_equal(np.load("out/a.flac.layers.0.npy"), states["layers.0"])
    assert np.array_equal(np.load("out/a.flac.hidden_states.npy"), stacked)
    np.testing.assert_allclose(np.load("out/a.flac.hidden_states.mean.npy"), stacked.mean(0), atol=1e-5)
    first, *rest = capsys.readouterr().err.splitlines()
    kilobytes = float(re.search(r"expecting to use ([\d.]+)kB", first)[1])
    assert kilobytes * 1000 == pytest.approx(sum(map(len, features().values())), rel=0.05)
    assert "100%" in rest[-1] and "hours of audio" in rest[-1]


def test_one_file_with_several_results():
    assert job(*TWO_RESULTS, inputs=["in/a.wav"], output="x.npy") == job(*TWO_RESULTS) == 0
    for suffix in "layers.0.npy", "hidden_states.mean.npy":
        assert Path(f"x.{suffix}").read_bytes() == Path(f"out/a.wav.{suffix}").read_bytes()


def test_mels_are_inputs_too():
    mels = {"one": toy_mel(frames=7), "batch": np.stack([toy_mel(), toy_mel(seed=1)])}
    for name, mel in mels.items():
        np.save(f"in/{name}.npy", mel)
    assert job() == 0
    for name, mel in mels.items():
        assert np.array_equal(np.load(f"out/{name}.npy.npy"), melenc.load("model").encode(mel))


def test_what_a_folder_holds_besides_recordings(capsys):
    write_audio(Path("elsewhere/d.wav"), noise(0.1))
    shutil.copy("in/a.wav", os.fsdecode(b"in/caf\xe9\n\x1b.wav"))
    for name in "notes.txt", "._a.wav":
        Path("in", name).write_text("words")
    Path("in/linked").symlink_to("../elsewhere")
    Path("in/deep/loop").symlink_to("..")
    Path("in/back").symlink_to("first")
    for output in "in/first", "in/first":
        assert job(output=output) == 0
    assert "leaving out 1 files" in capsys.readouterr().err
    assert job(output="in/second") == 0
    assert features("in/first") == features("in/second")
    assert len(features("in/first")) == len(NAMES) + 2 and "linked/d.wav.npy" in features("in/first")


def test_broken_files_are_reported_and_the_rest_go_on(capsys):
    Path("in/0 text.wav").write_text("words")
    Path("in/cut.flac").write_bytes(SAMPLE.read_bytes()[:-9000])
    Path("in/dangling\x1b.wav").symlink_to("nothing")
    np.save("in/wide.npy", np.zeros((11, 5)))
    np.save("in/nan.npy", np.full((10, 5), np.nan))
    os.mkfifo("in/pipe.wav")
    for expected in (4, 0, 6), (0, 4, 6):
        assert job() == 1
        output = capsys.readouterr()
        assert "{} encoded, {} up to date, {} failed".format(*expected) in output.out
        assert all(name in output.err for name in ("0 text.wav", "cut.flac", r"dangling\x1b", "wide.npy", "pipe.wav"))
        assert set(tree("out")) == {MANIFEST.name, *(f"{name}.npy" for name in NAMES)}


def test_a_second_run_redoes_only_what_changed(capsys):
    assert job() == job() == 0 and counts(capsys) == (0, 4, 0)
    before = Path("in/a.wav").stat()
    write_audio(Path("in/a.wav"), noise(0.5, seed=9))
    os.utime("in/a.wav", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
    Path("in/a.flac").touch()
    Path("out/deep/er/b.MP3.npy").unlink()
    write_audio(Path("in/new.wav"), noise(0.1))
    assert job() == 0 and counts(capsys) == (3, 2, 0)
    assert job(output="fresh") == 0 and features() == features("fresh")


def test_everything_may_be_copied_elsewhere(capsys):
    assert job() == 0
    for folder in "in", "out", "model":
        shutil.copytree(folder, f"copy/{folder}s", copy_function=shutil.copy)
    assert job(inputs=["copy/ins"], output="copy/outs", model="copy/models") == 0 and counts(capsys) == (0, 4, 0)


@pytest.mark.parametrize(
    "flags",
    ["--precision=reference", "--dtype=float16", "--tap=stem", "--pool=mean", "--no-trim", "--mel=file", "--no-pad"],
)
def test_settings_are_not_mixed(capsys, flags):
    assert job() == 0
    assert_refused(capsys, "other settings", flags)


def test_changed_weights_under_the_same_name_are_not_mixed(capsys):
    assert job() == 0
    tensors = toy_tensors()
    tensors["layers.1.fc2.weight"][3, 5] += 1
    write_checkpoint(Path("model"), tensors)
    assert_refused(capsys, "other weights")


def test_refusals_before_any_work(capsys):
    write_audio(Path("other/a.wav"), noise(0.1))
    write_audio(Path("odd/a.wav.npy/b.wav"), noise(0.1))
    assert_refused(capsys, "collide", inputs=["in", "other"])
    assert_refused(capsys, "collide", inputs=["in", "odd"])
    assert_refused(capsys, "also an input", output="in")
    assert_refused(capsys, "also an input", output=".")
    assert_refused(capsys, "does not exist", inputs=["in", "nothing"])
    assert_refused(capsys, "no audio", inputs=["model"])
    assert_refused(capsys, "need a folder", output="out.npy")
    assert_refused(capsys, "neither a folder", output="other/a.wav")
    assert_refused(capsys, "no tap 'layers.7'", "--tap=layers.7")
    assert_refused(capsys, "'max'", "--tap=stem:max")


@pytest.mark.parametrize(
    ("name", "cause"), [("a.flac.npy", "did not write"), ("deep", "Not a directory"), (MANIFEST.name, "did not write")]
)
def test_other_peoples_files_are_not_replaced(capsys, name, cause):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert_refused(capsys, cause)


def test_refusals_in_a_folder_that_is_in_use(capsys):
    assert job() == 0
    write_audio(Path("other/a.wav"), noise(0.1))
    assert_refused(capsys, "encoded earlier", inputs=["other"])
    with open(MANIFEST, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_refused(capsys, "another job")
    np.save("out/a.wav.npy", np.load("out/a.wav.npy") * 2)
    assert_refused(capsys, "did not write")
    assert json.loads(MANIFEST.read_text().splitlines()[0])["version"] == 1
    MANIFEST.write_text(MANIFEST.read_text().replace('"version": 1', '"version": 2'))
    assert_refused(capsys, "format version 2")


def test_a_manifest_that_ends_in_mid_line(capsys):
    Path("out").mkdir()
    MANIFEST.write_text('{"form')
    assert job(inputs=["in/a.wav"]) == 0
    MANIFEST.write_text(MANIFEST.read_text() + '{"name": "a.fl')
    assert job() == job() == 0 and counts(capsys) == (0, 4, 0)


@pytest.mark.parametrize(
    "saved",
    [bytes.rstrip, lambda text: text.replace(b"\n", b"\r\n\r\n"), lambda text: b"\xef\xbb\xbf" + text + b" "],
)
def test_a_manifest_that_an_editor_saved(capsys, saved):
    assert job(inputs=["in/a.wav", "in/a.flac"]) == 0
    MANIFEST.write_bytes(saved(MANIFEST.read_bytes()))
    assert job() == 0 and counts(capsys) == (2, 2, 0)
    assert job() == 0 and counts(capsys) == (0, 4, 0)
    MANIFEST.write_bytes(MANIFEST.read_bytes() + b"words\n")
    assert_refused(capsys, f"line {len(MANIFEST.read_bytes().splitlines())}:")


def test_a_name_too_long_for_its_suffix_fails_alone(capsys):
    shutil.copy("in/a.wav", f"in/deep/{'a' * 250}.wav")
    assert job() == 1 and counts(capsys) == (4, 0, 1)
    assert job() == 1 and counts(capsys) == (0, 4, 1)


@memory_cap()
def test_fuzzed_manifests_are_refused_or_give_the_same_features():
    assert job("--precision=reference") == 0
    clean, expected, rng, statuses = MANIFEST.read_bytes(), features(), np.random.default_rng(0), set()
    values = [match.span() for match in re.finditer(rb'"[^"]*"|\d+|null|\{[^{}]*\}', clean)]
    for _ in range(60):
        start, end = values[rng.integers(len(values))]
        other = rng.choice([b"null", b"[]", b"{}", b"-1", b'"x"', b"1e999", b"\xff", b"\n", b"[" * 9999])
        MANIFEST.write_bytes(clean[:start] + other + clean[end:])
        statuses.add(job("--precision=reference"))
        assert features() == expected
    assert statuses == {0, 2}


def assert_resumes(capsys, finished):
    """What a stopped job left is whole, at least `finished` inputs are not redone, and the end is as if undisturbed."""
    assert job(*TWO_RESULTS, output="undisturbed") == 0
    assert features().items() < features("undisturbed").items()
    assert job(*TWO_RESULTS) == 0 and counts(capsys)[1] >= finished
    assert features() == features("undisturbed") and set(tree("out")) == {MANIFEST.name, *features()}


@pytest.mark.parametrize("call", range(8))
def test_a_full_disk(capsys, monkeypatch, call):
    calls = itertools.count()

    def fsync(descriptor):
        if next(calls) >= call:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert job(*TWO_RESULTS) == 2
    assert "No space left" in capsys.readouterr().err.splitlines()[-1]
    assert set(tree("out")) == {MANIFEST.name, *features()}
    assert_resumes(capsys, (call - 1) // 3)


SIGNAL_AT_A_RENAME = """
import itertools, os, signal, sys
from melenc.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
number, call, calls = int(sys.argv[1]), int(sys.argv[2]), itertools.count()
sys.addaudithook(lambda event, what: event == "os.rename" and what[1].endswith(".npy") and next(calls) == call
                 and os.kill(os.getpid(), number))
sys.exit(main(sys.argv[3:]))
"""


@pytest.mark.parametrize(
    ("number", "call", "status"), [(signal.SIGKILL, 2, -9), (signal.SIGKILL, 5, -9), (signal.SIGINT, 2, 130)]
)
def test_a_killed_job(capsys, number, call, status):
    arguments = [sys.executable, "-c", SIGNAL_AT_A_RENAME, str(int(number)), str(call), *command(*TWO_RESULTS)]
    process = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True)
    assert process.returncode == status and "Traceback" not in process.stderr
    assert_resumes(capsys, call // 2)


def test_ray_survives_the_death_of_one_of_two_workers():
    pytest.importorskip("ray")
    psutil = pytest.importorskip("psutil")
    for index in range(6):
        write_audio(Path(f"in/long {index}.wav"), np.tile(melenc.load_audio(SAMPLE), 2)[index:])
    Path("in/broken.wav").write_text("words")
    assert job(*TWO_RESULTS, model=TINY, output="undisturbed") == 1
    folder = str(Path(hf_hub_download(TINY, "config.json")).parent)  # so that every socket of a worker is Ray's
    arguments = [sys.executable, "-m", "melenc", *command(*TWO_RESULTS, "--ray", model=folder)]
    with open("log", "w") as log:
        driver = psutil.Popen(arguments, env=ENVIRONMENT, stdout=log, stderr=log)
    children, writers, addresses, killed = set(), set(), set(), None
    try:
        while driver.poll() is None:
            with suppress(psutil.NoSuchProcess):
                children |= set(driver.children(recursive=True))
            for child in children:
                with suppress(psutil.Error):
                    if any(file.path.endswith(".part") for file in child.open_files()):
                        writers.add(child)
                        addresses |= {socket.laddr.ip for socket in child.net_connections()}
                        if len(writers) >= 2 and not killed:
                            child.kill()
                            killed = child
            time.sleep(0.1)
        survivors = psutil.wait_procs(children, 10)[1]
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in survivors)
    finally:
        for process in (driver, *children):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert killed and driver.returncode == 1
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "10 encoded, 0 up to date, 1 failed" in Path("log").read_text()
    assert features() == features("undisturbed") and set(tree("out")) == {MANIFEST.name, *features()}
    Path("in/broken.wav").unlink()
    assert job(*TWO_RESULTS, model=TINY) == 0  # the same settings, with Ray or without
