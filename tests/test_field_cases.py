"""Faults reported against similar software, or found in this one, that no other file's tests cover."""

import copy
import gc
import multiprocessing
import pickle
import threading
import weakref

import numpy as np
import pytest
from conftest import SAMPLE
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import MelencError
from melenc.engine import graph
from melenc.engine.cpu import threads


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "toy", toy_tensors())


def test_each_clip_is_floored_by_its_own_maximum():
    samples = melenc.load_audio(SAMPLE)
    loud, quiet, silence = (melenc.log_mel(samples * gain) for gain in (1, 0.1, 0))
    assert loud.max() - loud.min() == pytest.approx(2)
    np.testing.assert_allclose(quiet, loud - 0.5, atol=1e-4)  # a hundredth of the power, floor included
    np.testing.assert_allclose(silence, -1.5, atol=1e-6)


@pytest.mark.parametrize("precision", ["accurate", "fast"])
def test_one_mel_alone_and_five_times_in_a_batch(folder, precision):
    encoder, mel = melenc.load(folder, precision=precision), toy_mel()
    assert np.array_equal(encoder.encode(np.stack([mel] * 5)), [encoder.encode(mel)] * 5)


def test_bins_come_from_the_first_convolution(tmp_path):
    encoder = melenc.load(write_checkpoint(tmp_path, toy_tensors(n_mels=128)))
    assert encoder.n_mels == 128
    with pytest.raises(MelencError, match="80 bins, but the model takes 128"):
        encoder.encode(toy_mel(80))


def test_a_cpu_tensor(folder):
    torch, encoder, mel = pytest.importorskip("torch"), melenc.load(folder), toy_mel()
    assert np.array_equal(encoder.encode(torch.from_numpy(mel)), encoder.encode(mel))
    with pytest.raises(MelencError, match="detach"):
        encoder.encode(torch.from_numpy(mel).requires_grad_())


@pytest.mark.parametrize("precision", ["accurate", "fast", "reference"])
def test_the_stored_position_table_is_used(tmp_path, precision):
    tensors = toy_tensors()
    table = tensors["embed_positions.weight"]
    folders = (write_checkpoint(tmp_path / f"{k}", tensors | {"embed_positions.weight": table * k}) for k in (0, 1))
    without, tuned = (melenc.load(x, precision=precision).trace(toy_mel(), "stem")["stem"] for x in folders)
    np.testing.assert_allclose(tuned - without, table, atol=1e-6)


def test_the_number_of_bins_may_be_a_narrow_integer():
    assert np.array_equal(melenc.log_mel(SAMPLE, np.uint8(255)), melenc.log_mel(SAMPLE, 255))


def test_a_system_that_allows_no_more_threads(folder, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    expected = melenc.load(folder, threads=1).encode(toy_mel())
    monkeypatch.setattr(threads, "_helpers", helpers := threads._Helpers())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert np.array_equal(melenc.load(folder, threads=4).encode(toy_mel()), expected)
    assert helpers._calls.empty()  # a call that nobody takes would keep its workspace for ever


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_makes_a_plan(folder, monkeypatch):
    encoder, in_order = melenc.load(folder), graph.in_order
    inside, forked = threading.Event(), threading.Event()

    def stalling(*arguments):
        if threading.current_thread() is planner:
            inside.set()
            forked.wait()
        return in_order(*arguments)

    monkeypatch.setattr(graph, "in_order", stalling)
    planner = threading.Thread(target=encoder.trace, args=(toy_mel(),))
    child = multiprocessing.get_context("fork").Process(target=encoder.trace, args=(toy_mel(),), daemon=True)
    planner.start()
    inside.wait()
    child.start()
    forked.set()
    planner.join()
    child.join(600)
    assert child.exitcode == 0


def test_an_outgrown_workspace_is_freed_without_the_garbage_collector(folder):
    encoder, taps = melenc.load(folder, threads=1), ["layers.0.q", "output"]  # with this tap, a node runs in NumPy
    gc.disable()
    try:
        encoder.trace(toy_mel(frames=10), taps)
        outgrown = weakref.ref(encoder.runtime._idle[0].memory.base)
        encoder.trace(toy_mel(frames=60), taps)
        assert outgrown() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_stream_refuses_to_share_its_caches(folder, duplicate):
    with pytest.raises(MelencError, match="cannot be copied"):
        duplicate(melenc.load(folder).stream(melenc.Blocks(4)))
