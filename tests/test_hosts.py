"""melenc inside other people's programs: threads, forks, signals, other runtimes and odd installs."""

import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import SAMPLE, TINY, loaded
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc.engine import cores
from melenc.kernels import cache

precisions = pytest.mark.parametrize("precision", ["accurate", "fast"])


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def printed(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.split()


def test_eight_threads_on_two_encoders(mel):
    calls = [(loaded(TINY, ("accurate", "fast")[i % 2]), mel[:, : 40 + 37 * (i % 11)]) for i in range(64)]
    expected = [encoder.encode(clip) for encoder, clip in calls]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(np.array_equal, pool.map(lambda call: call[0].encode(call[1]), calls), expected))


def encode_in_child(mel):
    return loaded(TINY).encode(mel)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_started_during_another_threads_encode(tiny, mel, method):
    clip, stop = mel[:, :300], threading.Event()
    expected = tiny.encode(clip)

    def keep_encoding():
        while not stop.is_set():
            assert np.array_equal(tiny.encode(clip), expected)

    with ThreadPoolExecutor(1) as threads:
        busy = threads.submit(keep_encoding)
        try:
            with multiprocessing.get_context(method).Pool(3 if method == "fork" else 1) as pool:
                results = pool.map_async(encode_in_child, [clip] * 6).get(600)
        finally:
            stop.set()
        busy.result()
    assert all(np.array_equal(result, expected) for result in results)


@precisions
def test_pytorch_working_in_the_same_thread_changes_no_bit(mel, precision):
    torch, encoder = pytest.importorskip("torch"), loaded(TINY, precision)
    expected = encoder.encode(mel[:, :200])
    torch.set_flush_denormal(True)
    try:
        assert (torch.ones(64, 64).bfloat16() @ torch.ones(64, 64).bfloat16()).max() == 64
        assert np.array_equal(encoder.encode(mel[:, :200]), expected)
    finally:
        torch.set_flush_denormal(False)


def test_openvino_working_in_the_same_thread_changes_no_bit(tiny, mel):
    openvino = pytest.importorskip("openvino")
    x = openvino.opset13.parameter([64, 64], np.float32)
    square = openvino.compile_model(openvino.Model([openvino.opset13.matmul(x, x, False, False)], [x]), "CPU")
    expected = tiny.encode(mel[:, :200])
    assert square(np.ones((64, 64), np.float32))[0].max() == 64
    assert np.array_equal(tiny.encode(mel[:, :200]), expected)


def test_the_callers_float_mode_is_put_back(tiny, mel):
    tiny.encode(mel[:, :20])
    assert np.float32(1e-30) * np.float32(1e-10) > 0


@precisions
def test_ctrl_c_leaves_the_encoder_usable(mel, precision):
    encoder = loaded(TINY, precision)
    expected = encoder.encode(mel)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in 0.001, 0.005, 0.02:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                encoder.encode([mel] * 1000)
            assert np.array_equal(encoder.encode(mel), expected)
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_an_idle_encoder_uses_no_cpu(tiny, mel):
    tiny.encode(mel)
    time.sleep(0.5)
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate() if thread.name == "melenc"]
    before = list(map(time.clock_gettime, clocks))
    time.sleep(0.2)
    assert list(map(time.clock_gettime, clocks)) == before
    assert clocks or tiny.threads == 1


def test_one_thread_means_one_core():
    script = """
import sys, time, melenc
encoders = [melenc.load(sys.argv[1], precision=precision, threads=1) for precision in ("accurate", "reference")]
encoders[1].encode_audio([0.0])
time.sleep(1)
wall, cpu = time.perf_counter(), time.process_time()
for encoder in encoders:
    encoder.encode_audio(sys.argv[2])
print((time.process_time() - cpu) - (time.perf_counter() - wall))
"""
    assert float(printed(python(script, TINY, SAMPLE))[0]) < 0.01


def test_a_returned_array_is_never_overwritten(tiny, mel):
    first = tiny.encode(mel[:, :50])
    kept = first.copy()
    tiny.encode(mel[:, 50:100])
    assert np.array_equal(first, kept)


def test_ten_thousand_calls_leave_nothing_behind(tmp_path):
    encoder, mel = melenc.load(write_checkpoint(tmp_path, toy_tensors(layers=1)), threads=1), toy_mel()

    def live_objects_after(calls):
        for call in range(calls):
            encoder.encode(mel[:, : 1 + call // 10 % 60])
        gc.collect()  # which also empties Python's free lists, whose blocks count as allocated
        return sys.getallocatedblocks()

    settled = live_objects_after(1200)
    assert live_objects_after(10_200) - settled < 1000


def test_a_big_batch_needs_no_more_workspace(mel):
    encoder, sizes = melenc.load(TINY, precision="fast"), []
    for count in 4, 64:
        encoder.encode(np.stack([mel[:, :60]] * count))
        sizes.append([len(workspace.memory) for workspace in encoder.runtime._idle])
    assert sizes[0] == sizes[1]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="absent hardware: no CPU affinity on this system")
def test_affinity_sets_the_default_thread_count(tmp_path):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert melenc.load(write_checkpoint(tmp_path, toy_tensors())).threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, 1),
        ("0::/pod", {"pod/cpu.max": "max 100000"}, 64),
        ("4:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu:/\n3:cpuset:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_cgroup_quota_sets_the_default_thread_count(tmp_path, monkeypatch, membership, files, threads):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert cores.default_threads() == threads


# One small kernel stands for them all: they share the cache's code.
ONE_KERNEL = """
import logging, sys, numpy
logging.basicConfig(stream=sys.stdout, format="compiled%(message).0s")
from melenc.engine.cpu.threads import JobTable, Team
from melenc.kernels.rows import Rows, Sum
out = numpy.empty(128, "f")
JobTable([Sum(Rows(numpy.ones(15, "f"), 15, 5, 3, 3), 5, 1.0, out)]).run(Team(2))
print(out.sum())
"""


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert printed(python(ONE_KERNEL, MELENC_CACHE=str(tmp_path / "file/cache"))) == ["compiled", "15.0"]


def test_a_user_with_no_home_folder(monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME", "MELENC_CACHE":
        monkeypatch.delenv(name, raising=False)
    assert printed(python("import pwd; pwd.getpwuid = {}.__getitem__" + ONE_KERNEL)) == ["compiled", "15.0"]


def test_eight_cold_processes_with_one_killed_leave_a_sound_cache(tmp_path):
    victim, *others = [python(ONE_KERNEL, MELENC_CACHE=str(tmp_path)) for _ in range(8)]
    victim.stdout.readline()
    victim.kill()
    victim.communicate()
    assert [printed(process)[-1] for process in others] == ["15.0"] * 7
    assert printed(python(ONE_KERNEL, MELENC_CACHE=str(tmp_path))) == ["15.0"]

    for path in tmp_path.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert printed(python(ONE_KERNEL, MELENC_CACHE=str(tmp_path))) == ["compiled", "15.0"]
    assert printed(python(ONE_KERNEL, MELENC_CACHE=str(tmp_path))) == ["15.0"]


@pytest.mark.parametrize("helper", ["functions.py", "isa/portable.py"])
def test_a_changed_helper_means_another_cache(tmp_path, monkeypatch, helper):
    shutil.copytree(Path(cache.__file__).parent, tmp_path / "kernels")
    installed = cache.folder()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "kernels/cache.py"))
    assert cache.folder.__wrapped__() == installed
    with open(tmp_path / "kernels" / helper, "a") as file:
        file.write("# changed\n")
    assert cache.folder.__wrapped__() != installed
