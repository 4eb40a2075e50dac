"""`device="cuda"` from the front door."""

import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from conftest import SAMPLE, SPEECH, TINY, error, loaded, speech_and_reference
from gpus import INSTRUCTION_SETS, needs_gpu
from test_coreml_rewrites import FAMILIES, MEL, STILL_ANY_LENGTH, UNMATCHED, saved
from toys import toy_mel, toy_tensors, write_checkpoint

import melenc
from melenc import Blocks, MelencError
from melenc.cli import main
from melenc.engine.cuda import runtime
from melenc.mel import log_power
from melenc.spectra import log_power_for

pytestmark = needs_gpu
every_isa = pytest.mark.parametrize("isa", INSTRUCTION_SETS)


@functools.cache
def on_gpu(model=TINY, precision="accurate", isa=None):
    with mock.patch.dict(os.environ, {"MELENC_CUDA_ISA": "ampere"} if isa == "ampere" else {}):
        encoder = melenc.load(model, precision=precision, device="cuda")
    assert isa is None or encoder.runtime.isa is INSTRUCTION_SETS[isa]
    return encoder


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@every_isa
@pytest.mark.parametrize("clip", [None, *SPEECH])
def test_accurate_keeps_its_contract(isa, clip):
    mel, reference = speech_and_reference(TINY, clip)
    features = on_gpu(isa=isa).encode(mel)
    assert type(features) is np.ndarray and features.dtype == np.float32
    assert error(features, reference) <= 1e-3


@every_isa
def test_fast_is_as_close_as_pytorch_in_fp16(torch, isa):
    peer = pytest.importorskip("transformers").WhisperModel.from_pretrained(TINY).encoder.half().cuda()
    for clip in None, *SPEECH:
        mel, reference = speech_and_reference(TINY, clip)
        with torch.no_grad():
            theirs = peer(torch.from_numpy(mel).half().cuda()[None]).last_hidden_state[0].cpu().numpy()
        assert error(on_gpu(TINY, "fast", isa).encode(mel), reference) <= error(theirs, reference)


@every_isa
@pytest.mark.parametrize("mask", [None, Blocks(50), Blocks(7, left=2)], ids=str)
def test_lengths_and_masks(mel, isa, mask):
    batch, lengths = np.stack([mel[:, i : i + 700] for i in range(6)]), [700, 1, 0, 333, 2, 512]
    features = on_gpu(isa=isa).encode(batch, lengths=lengths, mask=mask)
    expected = loaded(TINY, "reference").encode(batch, lengths=lengths, mask=mask)
    for row, reference, length in zip(features, expected, lengths, strict=True):
        assert not row[-(-length // 2) :].any()
        assert length == 0 or error(row, reference) <= 1e-3


@every_isa
@pytest.mark.parametrize(("width", "heads", "dtype"), [(24, 2, np.float16), (30, 3, np.float32), (200, 2, np.float64)])
def test_other_shapes_and_weights_beyond_fp16(tmp_path, isa, width, heads, dtype):
    folder = write_checkpoint(tmp_path, toy_tensors(7, width, positions=17, dtype=dtype), heads)
    mels = [toy_mel(7, 34), toy_mel(7, 5, seed=1)]
    for features, mel in zip(on_gpu(folder, isa=isa).encode(mels), mels, strict=True):
        assert error(features, loaded(folder, "reference").encode(mel)) <= 2e-5


@every_isa
def test_fast_with_lengths_masks_other_shapes_and_taps(tmp_path, mel, isa):
    """Norms are shared between products only in `fast`. PyTorch's fp16 is 5e-3 from the reference on tiny."""
    encoder, reference = on_gpu(TINY, "fast", isa), loaded(TINY, "reference")
    batch, options = np.stack([mel[:, :701]] * 3), {"lengths": [701, 1, 334], "mask": Blocks(50)}
    assert max(map(error, encoder.encode(batch, **options), reference.encode(batch, **options))) <= 5e-3
    for names in ["layers.1", "layers.3"], [name for name in encoder.model.graph.named if "layers.1." in name]:
        ours, theirs = encoder.trace(mel[:, :301], names), reference.trace(mel[:, :301], names)
        assert max(error(ours[name], theirs[name]) for name in names) <= 5e-3
    for width in 30, 33:
        folder, mel = write_checkpoint(tmp_path / str(width), toy_tensors(7, width, dtype=np.float32), 3), toy_mel(7)
        assert error(on_gpu(folder, "fast", isa).encode(mel), loaded(folder, "reference").encode(mel)) <= 2e-3


def test_a_large_batch_runs_in_pieces_and_repeats_its_bits(mel):
    batch = np.stack([np.roll(mel, 7 * i, axis=1) for i in range(19)])
    encoder = on_gpu(TINY, "fast")
    features = encoder.encode(batch)
    assert np.array_equal(features, encoder.encode(batch))
    assert all(error(row, encoder.encode(one)) < 2e-3 for row, one in zip(features, batch, strict=True))


def test_the_cache_of_graphs_is_bounded(tmp_path):
    encoder = on_gpu(write_checkpoint(tmp_path, toy_tensors()))
    first = encoder.encode(toy_mel())
    for count in range(2, runtime.PROGRAMS_KEPT + 5):
        encoder.encode(np.stack([toy_mel()] * count))
    assert len(encoder.runtime._programs) == runtime.PROGRAMS_KEPT
    assert np.array_equal(encoder.encode(toy_mel()), first)


def test_threads_share_an_encoder(mel):
    mels = [mel[:, : 100 + 131 * i] for i in range(16)] * 4
    expected = [on_gpu().encode(one) for one in mels]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(np.array_equal, pool.map(on_gpu().encode, mels), expected))


def test_trace_reaches_every_named_value(mel):
    names = [name for name in on_gpu().model.graph.named if not name.startswith(("layers.1.", "layers.2."))]
    ours, theirs = (encoder.trace(mel[:, :301], names) for encoder in (on_gpu(), loaded(TINY, "reference")))
    assert max(error(ours[name], theirs[name]) for name in names) <= 1e-3


@pytest.mark.parametrize("spelling", [*FAMILIES.values(), *UNMATCHED[::3], *STILL_ANY_LENGTH], ids=str)
def test_core_ml_models_even_with_nodes_that_have_no_kernel(tmp_path, spelling):
    toy, bundle = saved(tmp_path, **spelling)
    for precision, bound in ("accurate", 2e-5), ("fast", 2e-3):
        for features in on_gpu(bundle, precision).encode(np.stack([MEL, MEL])):
            assert error(features, toy.expected) <= bound


def test_encode_audio_and_the_corpus_job(tiny, tmp_path):
    samples = np.resize(melenc.load_audio(SAMPLE), 14 * 480_000 + 16_001)
    assert error(on_gpu().encode_audio(samples), tiny.encode_audio(samples)) <= 2e-3
    options = {"mel": "file", "pool": "mean"}
    assert error(on_gpu().encode_audio(samples, **options), tiny.encode_audio(samples, **options)) <= 2e-3
    assert main(["encode", TINY, str(SAMPLE.parent), "-o", str(tmp_path), "--device", "cuda"]) == 0
    [written] = tmp_path.glob("*.npy")
    assert error(np.load(written), tiny.encode_audio(SAMPLE)) <= 2e-3


@pytest.mark.parametrize("count", [399, 400, 1681, 480_400])
def test_mels_on_the_gpu_are_numpys(count):
    speech, tone = np.resize(melenc.load_audio(SAMPLE), count), np.float32(np.sin(np.arange(count) / 7))
    for samples in speech, speech * 0, tone + speech / 1000:
        np.testing.assert_allclose(log_power_for(on_gpu())(samples, 80), log_power(samples, 80), atol=1e-5, rtol=0)


def test_values_beyond_fp16_are_an_error(tmp_path):
    tensors = toy_tensors(dtype=np.float32)
    tensors["layers.0.fc1.weight"] *= 1e6
    with pytest.raises(MelencError, match="overflow fp16"):
        on_gpu(write_checkpoint(tmp_path, tensors)).encode(toy_mel())


@pytest.mark.parametrize("precision", ["fast", "accurate"])
def test_values_beyond_fp16_are_an_error_with_device_arrays(torch, tmp_path, precision):
    """One model overflows on any mel, and the other only on one far beyond the usual range."""
    mel = torch.from_numpy(toy_mel()).cuda()
    for name, factor, loudness in ("layers.0.fc1.weight", 1e6, 1), ("conv1.weight", 30, 2000):
        tensors = toy_tensors(dtype=np.float32)
        tensors[name] *= factor
        encoder = on_gpu(write_checkpoint(tmp_path / name, tensors), precision)
        with pytest.raises(MelencError, match="overflow fp16"):
            encoder.encode(mel * loudness)
    for usable in mel, mel * 20:
        assert np.array_equal(torch.from_dlpack(encoder.encode(usable)).cpu(), encoder.encode(usable.cpu().numpy()))


def test_only_a_call_that_could_overflow_waits_for_its_features(torch, mel):
    encoder, mel = on_gpu(TINY, "fast"), torch.from_numpy(mel).cuda()
    for loudness, waits in (1, 1), (100, 2):
        with mock.patch.object(runtime.Dock, "wait", autospec=True, side_effect=runtime.Dock.wait) as wait:
            encoder.encode(mel * loudness)
        assert wait.call_count == waits


@every_isa
@pytest.mark.parametrize(
    ("channels", "offset"), [(slice(3), [1e5, -1e5, 5e4]), (slice(3), [1e9, -1e9, 5e8]), (slice(None), 1e3)]
)
def test_fast_takes_a_stream_beyond_fp16_or_far_from_zero(tmp_path, isa, channels, offset):
    """Outliers drown the later layers in the features, so the products after the norms are compared too."""
    tensors = toy_tensors(dtype=np.float32)
    tensors["layers.0.self_attn.out_proj.bias"][channels] += offset
    folder = write_checkpoint(tmp_path, tensors)
    for name in "layers.1.attention_out", "layers.1.mlp_out", "output":
        ours, theirs = (
            encoder.trace(toy_mel(), [name]) for encoder in (on_gpu(folder, "fast", isa), loaded(folder, "reference"))
        )
        assert error(ours[name], theirs[name]) <= 2e-3


UNDER_THE_SANITIZER = """
import sys, numpy as np, melenc
for precision in "fast", "accurate":
    encoder = melenc.load(sys.argv[1], precision=precision, device="cuda")
    mels = np.random.default_rng(0).uniform(-1, 1, (3, 80, 3000))
    encoder.encode(mels, lengths=[3000, 1, 1111], mask=melenc.Blocks(50, left=1))
    encoder.encode(mels[0, :, :131])
    encoder.encode_audio(np.ones(5000))
"""


@every_isa
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="absent hardware: no compute-sanitizer")
def test_compute_sanitizer_finds_no_bad_access(isa):
    command = ["compute-sanitizer", "--report-api-errors=no", "--error-exitcode=1", sys.executable]
    environment = os.environ | {"MELENC_CUDA_ISA": "ampere" if isa == "ampere" else ""}
    result = subprocess.run(
        [*command, "-c", UNDER_THE_SANITIZER, TINY], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout + result.stderr


def _refuses_after_a_fork(mel):
    with pytest.raises(MelencError, match="spawn"):
        on_gpu().encode(mel)


def test_a_forked_process_gets_an_error(mel):
    on_gpu()
    child = multiprocessing.get_context("fork").Process(target=_refuses_after_a_fork, args=(mel,))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_too_little_memory_is_an_error_and_passes(mel):
    encoder, batch = melenc.load(TINY, device="cuda"), np.stack([mel] * 3)
    expected, allocate = encoder.encode(mel), runtime.Heap.allocate
    with mock.patch.object(runtime.Heap, "allocate", lambda heap, size: allocate(heap, 2**42)):
        for attempt in functools.partial(encoder.encode, batch), functools.partial(melenc.load, TINY, device="cuda"):
            with pytest.raises(MelencError, match="too little free memory"):
                attempt()
    assert np.array_equal(encoder.encode(mel), expected)


def test_device_arrays_of_any_type_and_layout(torch, mel):
    x = torch.from_numpy(mel[:, :301]).cuda().bfloat16().half()
    expected = on_gpu().encode(x.cpu().numpy())
    for variant in x, x.bfloat16(), x.float(), x.double(), x.T.contiguous().T, x.repeat_interleave(2, 1)[:, ::2]:
        features = torch.from_dlpack(on_gpu().encode(variant))
        assert features.is_cuda and np.array_equal(features.cpu().numpy(), expected)


def test_device_batches_lists_and_lengths(torch, mel):
    batch, lengths = np.stack([np.roll(mel, i, axis=1) for i in range(18)]), [0, 1, 1100, *[3000] * 14, 0]
    expected, x = on_gpu().encode(batch, lengths=lengths), torch.from_numpy(batch).cuda()
    for given in x, x[:, :, None]:
        assert error(torch.from_dlpack(on_gpu().encode(given, lengths=lengths)).cpu().numpy(), expected) < 1e-5
    short, whole = (torch.from_dlpack(y).cpu().numpy() for y in on_gpu().encode([x[2, :, :1100], x[3]]))
    assert error(short, expected[2, :550]) < 1e-5 and error(whole, expected[3]) < 1e-5


@pytest.mark.parametrize("side_stream", [False, True])
def test_stream_order(torch, mel, side_stream):
    """The mel is written late, the features are read at once and then late, and their memory is wanted again."""
    encoder, source = on_gpu(), torch.from_numpy(np.stack([mel] * 8)).cuda()
    expected = torch.from_dlpack(encoder.encode(source)).clone()
    x, other = torch.zeros_like(source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        torch.cuda._sleep(200_000_000)
        x.copy_(source)
        features = torch.from_dlpack(encoder.encode(x))
        x.zero_()
        early = features.clone()
        torch.cuda._sleep(200_000_000)
        late = features.clone()
        del features
    with torch.cuda.stream(torch.cuda.Stream()):
        encoder.encode(other)
    torch.cuda.synchronize()
    assert torch.equal(early, expected) and torch.equal(late, expected)


def test_cupy_arrays(mel):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        features = cupy.from_dlpack(on_gpu().encode(cupy.asarray(mel[:, ::-1])[:, ::-1])).get()
    assert np.array_equal(features, on_gpu().encode(mel))


def test_bad_device_arrays(torch, tiny):
    good = torch.zeros(80, 9, device="cuda")
    for bad, cause in [
        (good + torch.nan, "NaN"),
        (good - 1e30, "not a log-mel"),
        (good.long(), "not int64"),
        (good[:70], "70 bins"),
        (good.T, "transposed"),
        (good[:, :0], "empty"),
        ([good, good.cpu().numpy()], "some are not"),
    ]:
        with pytest.raises(MelencError, match=cause):
            on_gpu().encode(bad)
    with pytest.raises(MelencError, match="device='cuda'"):
        tiny.encode(good)
    assert torch.from_dlpack(on_gpu().encode(good)).isfinite().all()
