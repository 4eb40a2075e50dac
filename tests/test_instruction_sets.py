"""The lesser instruction sets, each in a process whose Numba target is set to it."""

import functools
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from conftest import ROOT, SMALL, SPEECH, TINY, error, pytorch_bf16, speech_and_reference

from melenc.engine.runtime import PRECISIONS
from melenc.kernels.isa import FEATURES

AVX2 = "+avx,+avx2,+fma,+f16c"
TARGETS = {
    "avx512": ("skylake-avx512", AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"),
    "avx2-vnni": ("haswell", AVX2 + ",+avxvnni"),
    "avx2": ("haswell", AVX2),
    "portable": ("generic", ""),
}
ENCODE = """
import sys, numpy, melenc
from melenc.kernels.isa import ISA
name, model, folder, *precisions = sys.argv[1:]
assert ISA.name == name, ISA.name
for precision in precisions:
    features = melenc.load(model, precision=precision).encode(numpy.load(f"{folder}/mel.npy"))
    numpy.save(f"{folder}/{precision}.npy", features)
"""


@functools.cache
def bf16_error(model, clip):
    mel, reference = speech_and_reference(model, clip)
    return error(pytorch_bf16(model, mel[None])[0], reference)


def run_on(target, *arguments, **environment):
    cpu, features = TARGETS[target]
    if not set(features.split(",")) <= {"", *FEATURES.split(",")}:
        pytest.skip(f"absent hardware: this CPU cannot run {target}")
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features} | environment
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("target", TARGETS)
def test_kernel_properties(target):
    assert " passed" in run_on(target, "-m", "pytest", "-q", "-x", *sorted(ROOT.glob("tests/test_kernels*.py")))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("model", "clip"), [(TINY, None), (SMALL, SPEECH[0])])
def test_contract(target, model, clip, tmp_path):
    mel, reference = speech_and_reference(model, clip)
    np.save(tmp_path / "mel.npy", mel)
    run_on(target, "-c", ENCODE, target, model, tmp_path, *(p for p in PRECISIONS if p != "reference"))
    assert error(np.load(tmp_path / "accurate.npy"), reference) <= 1e-3
    assert error(np.load(tmp_path / "fast.npy"), reference) <= bf16_error(model, clip)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="absent hardware: only x86 could emit x86 intrinsics")
def test_portable_code_has_no_x86_intrinsic(tmp_path):
    script = """
import melenc.engine.cpu.runtime
from melenc.kernels import native, schedule
code = [native.compiled(function).inspect_llvm() for function in (*native.KERNELS.values(), schedule.work)]
print(sum("llvm.x86" in text for text in code), sum("llvm.fmuladd" in text for text in code) > 0)
"""
    # Code that comes from the cache has no IR to show.
    assert run_on("portable", "-c", script, MELENC_CACHE=str(tmp_path)).split() == ["0", "True"]
