"""The GPU's speed and error beside PyTorch's, which must be a CUDA build.

python benchmarks/gpu.py speed              mels and features on the device; random weights
python benchmarks/gpu.py host               NumPy batches and encode_audio, transfers and mels included
python benchmarks/gpu.py error MODEL...     hub names or folders, or "large" for random weights with outliers
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tables import print_table
from transformers import WhisperConfig, WhisperModel
from transformers.models.whisper.modeling_whisper import WhisperEncoder
from triton.testing import do_bench

import melenc

SHAPES = {"tiny": (80, 384, 4), "large": (128, 1280, 32)}
SAMPLE = Path(__file__).parents[1] / "samples/speech.flac"
ROUNDS, ROUND_MS = 5, 200


def random_encoder(size: str, outliers: bool = False) -> Any:
    """Seeded fp16 weights. With outliers, a few channels of the residual stream reach the hundreds, as trained do."""
    n_mels, width, layers = SHAPES[size]
    sizes = {"d_model": width, "encoder_layers": layers, "encoder_attention_heads": width // 64}
    torch.manual_seed(0)
    with torch.device("cuda"):
        encoder = WhisperEncoder(WhisperConfig(num_mel_bins=n_mels, encoder_ffn_dim=4 * width, **sizes)).eval()
    for layer in encoder.layers if outliers else ():
        layer.fc2.weight[:4] *= 100
        layer.self_attn.q_proj.weight *= 4
        for norm in layer.self_attn_layer_norm, layer.final_layer_norm:
            norm.weight.normal_(2, 0.5)[:4] = 0.2
    return encoder.half()


def graphed(call: Callable[[], Any]) -> Callable[[], None]:
    for _ in range(3):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def milliseconds(call: Callable[[], Any], repeats: int) -> float:
    """The wall time of calls made back to back, until the GPU is idle."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def sustained(call: Callable[[], Any]) -> float:
    """Back to back for long enough that the card runs at its power limit."""
    return milliseconds(call, max(2, round(ROUND_MS / milliseconds(call, 2))))


def with_cold_cache(call: Callable[[], Any]) -> float:
    """Triton's timer: the median of single calls between CUDA events, with L2 flushed before each."""
    return float(do_bench(call, return_mode="median"))


def race(calls: dict[str, Callable[[], Any]], timer: Callable[[Callable[[], Any]], float]) -> dict[str, float]:
    """Medians over interleaved rounds."""
    for call in calls.values():
        milliseconds(call, 2)
    rounds = [{name: timer(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def on_device(encoder: melenc.Encoder, mel: torch.Tensor) -> torch.Tensor:
    return torch.from_dlpack(encoder.encode(mel))


def speed(compiled: bool) -> None:
    rows = []
    for size, batches in ("large", [1, 16]), ("tiny", [1]):
        peer = random_encoder(size)
        ours = {precision: melenc.load(peer, precision=precision, device="cuda") for precision in ("fast", "accurate")}
        for batch in batches:
            mel = torch.rand(batch, SHAPES[size][0], 3000, device="cuda").half() * 2 - 1
            calls: dict[str, Callable[[], Any]] = {name: partial(on_device, ours[name], mel) for name in ours}
            if compiled and size == "large":
                calls["compile + graph"] = graphed(partial(torch.compile(peer, dynamic=False), mel))
            calls |= {"graph": graphed(partial(peer, mel)), "eager": partial(peer, mel)}
            if batch == 1:
                calls["float32"] = partial(copy.deepcopy(peer).float(), mel.float())
            for timer in with_cold_cache, sustained:
                rows.append({"model": size, "windows": batch, "timer": timer.__name__, **race(calls, timer)})
    print_table(f"Milliseconds on an {torch.cuda.get_device_name()}", rows)


def host(windows: int = 64) -> None:
    rows, samples = [], np.resize(melenc.load_audio(SAMPLE), windows * 480_000)
    for size in SHAPES:
        encoder = melenc.load(random_encoder(size), precision="fast", device="cuda")
        mels = np.stack([melenc.log_mel(part, encoder.n_mels) for part in np.split(samples, windows)])
        calls: dict[str, Callable[[], Any]] = {
            "device batch": partial(on_device, encoder, torch.from_numpy(mels).cuda()),
            "NumPy batch": partial(encoder.encode, mels),
            "encode_audio": partial(encoder.encode_audio, samples),
            "pooled": partial(encoder.encode_audio, samples, pool="mean"),
        }
        rows.append({"model": size, **{name: time / windows for name, time in race(calls, sustained).items()}})
    print_table(f"Milliseconds for each of {windows} windows, fast", rows)


def errors(models: list[str], audio: list[Path]) -> None:
    rows = []
    for model in models:
        peer = random_encoder(model, True) if model in SHAPES else WhisperModel.from_pretrained(model).encoder.cuda()
        mels = [np.load(path) if path.suffix == ".npy" else melenc.log_mel(path, peer.num_mel_bins) for path in audio]
        mel = torch.from_numpy(np.stack(mels)).cuda()
        results = {p: on_device(melenc.load(peer, precision=p, device="cuda"), mel) for p in ("accurate", "fast")}
        reference = peer.double()(mel.double()).last_hidden_state
        results["PyTorch fp16"] = peer.half()(mel.half()).last_hidden_state
        worst = {
            name: float(((result - reference).norm(dim=(1, 2)) / reference.norm(dim=(1, 2))).max())
            for name, result in results.items()
        }
        rows.append({"model": model, **worst})
    print_table(f"Error against PyTorch in float64, the worst of {len(audio)} clips", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("speed", "host", "error"))
    parser.add_argument("models", nargs="*", default=["openai/whisper-tiny", "large"])
    parser.add_argument("--audio", nargs="+", type=Path, default=[SAMPLE], help="clips of up to 30 s, or .npy mels")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    if arguments.what == "speed":
        speed(not arguments.no_compile)
    elif arguments.what == "host":
        host()
    else:
        errors(arguments.models, arguments.audio)


if __name__ == "__main__":
    main()
