"""What needs no GPU: every kernel compiles and assembles, and a GPU that cannot be used is an error."""

import os
import re
import subprocess
import sys
from unittest import mock

import gpus  # noqa: F401  skips this file without the extra
import pytest
from toys import toy_tensors, write_checkpoint

import melenc
from melenc import MelencError
from melenc.engine.cuda import gpu, tilings
from melenc.kernels.cuda import ampere, attention, build, hopper, matmul, rows, spectrum
from melenc.kernels.cuda.layout import FLOAT


def every_product(isa):
    for format, choices in tilings.HOPPER_PRODUCTS.items():
        for tiling in choices if isa is hopper else [tilings.AMPERE_PRODUCT]:
            yield from (matmul.matmul(isa, tiling, format, gelu) for gelu in (False, True))


def every_kernel(isa):
    attentions = [tilings.attention_tiling(isa, size, parts, 1, 1, 1) for size in (64, 128) for parts in (1, 2)]
    attentions += tilings.HOPPER_ATTENTIONS if isa is hopper else []
    yield from (rows.copy(isa, 1), rows.copy(isa, 4), rows.gather(isa, False), rows.gather(isa, True))
    yield from (rows.normalise(isa, 1280), spectrum.spectrum(isa, 400, 160))
    yield from every_product(isa)
    yield from (attention.attention(isa, tiling) for tiling in dict.fromkeys(attentions))


@pytest.mark.parametrize("kernel", [*every_kernel(hopper), *every_kernel(ampere)], ids=lambda kernel: kernel.name)
def test_every_kernel_assembles_into_registers(kernel):
    architecture = "90a" if kernel.isa is hopper else "80"
    binary, report = build.assemble(build.to_ptx(kernel, architecture), architecture)
    assert binary.startswith(b"\x7fELF")
    assert kernel.shared_bytes * kernel.resident <= kernel.isa.SHARED_BYTES
    assert "Performance Loss" not in report and "ignored" not in report, report
    if kernel.function.__name__ != "spectrum":  # the library's cosine keeps a few words on the stack
        assert re.search(r"\b0 bytes stack frame", report), report


def test_the_newest_gpus_take_the_ampere_kernels():
    code = build.to_ptx(matmul.matmul(ampere, tilings.AMPERE_PRODUCT, FLOAT, True), "120")
    assert build.assemble(code, "120")[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("tile_rows", [32, 64, 128])
@pytest.mark.parametrize(("rows", "row"), [(1, 0), (70, 0), (70, 64), (70, 69), (70, 128), (300, 37)])
def test_amperes_threads_copy_each_piece_of_a_tile_once(tile_rows, rows, row):
    """The kernel's own Python, on a model of its three instructions. Even an empty copy points into the matrix."""
    address, pitch, tile, column, copies = 2**40, 640, 2048, 128, []
    maps = {0: (address, pitch), 16: (rows, tile_rows)}
    for thread in range(ampere.ANNOUNCERS):
        model = {"thread_index": mock.Mock(return_value=thread), "_read_map": maps.get}
        with mock.patch.multiple(ampere, **model, _copy=lambda *copy: copies.append(tuple(map(int, copy)))):
            ampere.load_tile(tile, 0, 0, row, column)
    assert sorted(target for target, _, _ in copies) == list(range(tile, tile + 128 * tile_rows, 16))
    for target, source, size in copies:
        line, place = divmod((target - tile) // 16, 8)
        assert address <= source < address + rows * pitch and size == 16 * (row + line < rows)
        assert not size or source == address + (row + line) * pitch + 2 * column + 16 * (place ^ line % 8)


def test_a_damaged_cache_entry_is_a_miss(tmp_path):
    kernel = rows.copy(ampere, 1)
    with mock.patch.object(build, "_folder", lambda: tmp_path):
        binary = build.machine_code(kernel, "80")
        with mock.patch.object(build, "assemble", side_effect=AssertionError):
            assert build.machine_code(kernel, "80") == binary
        [entry] = tmp_path.iterdir()
        entry.write_bytes(entry.read_bytes()[:-9])
        assert len(build.machine_code(kernel, "80")) == len(binary)


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [("", "no NVIDIA driver|no usable GPU"), ("sys.modules['cuda'] = None", r"pip install 'melenc\[cuda\]'")],
)
def test_no_gpu_and_no_extra_are_errors(tmp_path, prelude, cause):
    script = f"import sys, melenc\n{prelude}\nmelenc.load(sys.argv[1], device='cuda')"
    command = [sys.executable, "-c", script, write_checkpoint(tmp_path, toy_tensors())]
    result = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert re.search(f"MelencError: .*({cause})", result.stderr.splitlines()[-1])


@pytest.mark.parametrize(
    ("version", "major", "cause"), [(12_040, 9, r"driver is too old: it has CUDA 12\.4"), (13_000, 7, "GPU is too old")]
)
def test_an_old_driver_and_an_old_gpu_are_errors(version, major, cause):
    answers = {"cuDriverGetVersion": version, "cuInit": None, "cuDeviceGet": 0, "cuDeviceGetAttribute": major}
    calls = {name: mock.Mock(return_value=(0, answer)) for name, answer in answers.items()}
    with mock.patch.multiple(gpu.driver, **calls), pytest.raises(MelencError, match=cause):
        gpu.Gpu()


def test_the_reference_never_moves_to_the_cpu_unasked():
    with pytest.raises(MelencError, match="only with device='cpu'"):
        melenc.load("openai/whisper-tiny", precision="reference", device="cuda")
