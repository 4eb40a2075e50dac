import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import SAMPLE, TINY
from toys import toy_mel, toy_tensors, write_checkpoint

from melenc.cli import main


def melenc(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize("flags", [[], ["--no-trim"]])
def test_encode_audio_file(tmp_path, tiny, flags):
    assert melenc("encode", TINY, SAMPLE, "-o", tmp_path / "out.npy", *flags) == 0
    assert np.array_equal(np.load(tmp_path / "out.npy"), tiny.encode_audio(SAMPLE, trim=not flags))


def test_encode_mel_file(tmp_path, tiny, mel):
    np.save(tmp_path / "mel.npy", mel[:, :50])
    assert melenc("encode", TINY, tmp_path / "mel.npy", "-o", tmp_path / "out.npy") == 0
    assert np.array_equal(np.load(tmp_path / "out.npy"), tiny.encode(mel[:, :50]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([TINY, "text.wav", "-o", "out.npy"], "as audio"),
        ([TINY, "wide.npy", "-o", "out.npy"], "128 bins"),
        ([TINY, "nan.npy", "-o", "out.npy"], "NaN"),
        ([TINY, "pickle.npy", "-o", "out.npy"], ".npy array"),
        ([TINY, "wide.npy", "-o", "wide.npy"], "also"),
        ([TINY, SAMPLE, "-o", "text.wav/out.npy"], "text.wav"),
        (["./nothing", SAMPLE, "-o", "out.npy"], "nothing"),
        ([TINY, SAMPLE], "--output"),
    ],
)
def test_bad_input_prints_one_line_and_leaves_nothing(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.wav").write_text("words")
    np.save("wide.npy", np.zeros((128, 10)))
    np.save("nan.npy", np.full((80, 10), np.nan))
    np.save("pickle.npy", np.array([{}]))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert melenc("encode", *arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_only_the_first_process_compiles(tmp_path):
    def stderr_of_encode(name, width, dtype, frames):
        model = write_checkpoint(tmp_path / name, toy_tensors(width=width, dtype=dtype))
        np.save(tmp_path / "mel.npy", toy_mel(frames=frames))
        command = [sys.executable, "-m", "melenc", "encode", model, tmp_path / "mel.npy", "-o", model / "out.npy"]
        environment = os.environ | {"MELENC_CACHE": str(tmp_path / "cache")}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr

    assert "compiling" in stderr_of_encode("first", 24, np.float16, 60)
    cached = {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")}
    assert stderr_of_encode("second", 128, np.float32, 7) == ""
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*")} == cached
