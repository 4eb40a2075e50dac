"""The corpus job against bare `encode` and a transformers loop; its memory; and what moves the features."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from clips import RATE, WINDOW, error
from scipy.signal import resample, resample_poly
from tables import print_table
from workers import folder_for

import melenc
from melenc.cli import main as command

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from recordings import write_audio  # noqa: E402

KINDS = [
    ("wav", 16000, 1),
    ("flac", 44100, 2),
    ("mp3", 48000, 2),
    ("opus", 48000, 1),
    ("m4a", 44100, 2),
    ("wav", 8000, 1),
]
Rows = list[dict[str, Any]]


def mixed_files(speech: np.ndarray, count: int) -> Path:
    """A folder of recordings in several formats. Lengths are log-uniform from 2 to 60 s."""
    folder, rng = folder_for(f"corpus-{count}"), np.random.default_rng(0)
    for index in range(count):
        suffix, rate, channels = KINDS[index % len(KINDS)]
        path, seconds = folder / f"{index // 20}/{index}.{suffix}", round(2 * 30 ** rng.random(), 1)
        if not path.exists():
            samples = resample_poly(np.resize(np.roll(speech, 999 * index), int(seconds * RATE)), rate, RATE)
            write_audio(path, np.stack([samples] * channels, 1), rate)
    return folder


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def transformers_loop(model: str, threads: int) -> Callable[[list[Path], Path], None]:
    """The usual loop, in float32. It has melenc's decoder, and syncs nothing to the disk."""
    import torch
    from transformers import WhisperFeatureExtractor, WhisperModel

    torch.set_num_threads(threads)
    encoder = WhisperModel.from_pretrained(model, dtype=torch.float32).encoder.requires_grad_(False)
    extractor = WhisperFeatureExtractor(feature_size=encoder.config.num_mel_bins)

    def loop(paths: list[Path], output: Path) -> None:
        for path in paths:
            samples = melenc.load_audio(path)
            windows = [samples[start : start + WINDOW] for start in range(0, len(samples), WINDOW)]
            mels = extractor(windows, sampling_rate=RATE, return_tensors="pt").input_features
            features = encoder(mels).last_hidden_state.flatten(0, 1)[: -(-len(samples) // 320)]
            np.save(output / f"{path.name}.npy", features.numpy())

    return loop


def speed(args: argparse.Namespace, speech: np.ndarray) -> Rows:
    """Windows per second. The job's time includes loading the model; the others' does not."""
    folder = mixed_files(speech, args.files)
    windows = {path: -(-len(melenc.load_audio(path)) // WINDOW) for path in sorted(folder.glob("*/*"))}
    sample = list(windows)[:: args.peer_stride]
    encoder = melenc.load(args.model, precision=args.precision, threads=args.threads)
    mel, loop = melenc.log_mel(speech[:WINDOW], encoder.n_mels), transformers_loop(args.model, encoder.threads)
    flags = ["--precision", args.precision, "--threads", str(encoder.threads)]

    def bare() -> list[float]:
        return [seconds_for(lambda: encoder.encode(mel)) for _ in range(len(sample) // 2 + 1)]

    def one_round(output: Path) -> dict[str, float]:
        encoder.encode(mel)
        before = bare()
        job = seconds_for(lambda: command(["encode", args.model, str(folder), "-o", str(output / "job"), *flags]))
        rates = {"job": sum(windows.values()) / job, "bare encode": 1 / float(np.mean(before + bare()))}
        loop(sample[:1], output)
        rates["transformers"] = sum(windows[path] for path in sample) / seconds_for(lambda: loop(sample, output))
        return rates | {f"job / {name}": rates["job"] / rates[name] for name in ("bare encode", "transformers")}

    rounds = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory(dir=folder.parent) as output:
            rounds.append(one_round(Path(output)))
    medians = {key: median(one[key] for one in rounds) for key in rounds[0]}
    return [{"files": len(windows), "windows": sum(windows.values()), "threads": encoder.threads, **medians}]


def memory(args: argparse.Namespace, speech: np.ndarray) -> Rows:
    """Peak resident memory of `melenc encode --tap stem` on one long FLAC file."""
    rows = []
    for minutes in 18, 180:
        path = folder_for("long") / f"{minutes}.flac"
        if not path.exists():
            write_audio(path, np.resize(speech, minutes * 60 * RATE))
        for mel in "window", "file":
            with tempfile.TemporaryDirectory(dir=path.parent) as output:
                # A child's own peak starts from its parent's, so it reads the figure that exec resets.
                code = "import os, melenc.cli, workers; melenc.cli.main(); print(workers.peak_bytes(os.getpid()))"
                flags = ["encode", args.model, str(path), "-o", output, "--tap", "stem", "--mel", mel]
                paths = os.pathsep.join([str(ROOT / "benchmarks"), *sys.path])
                printed = subprocess.check_output(
                    [sys.executable, "-c", code, *flags], env=os.environ | {"PYTHONPATH": paths}
                )
            rows.append({"minutes": minutes, "mel": mel, "peak MB": int(printed.split()[-1]) / 1e6})
    return rows


def drift(args: argparse.Namespace, speech: np.ndarray) -> Rows:
    """How far the features move from the default's, and the speed of a clip at its own length."""
    encoder = melenc.load(args.model, precision=args.precision, threads=args.threads)
    features, rows = encoder.encode_audio, []
    for seconds in 1, 3, 10:
        clip = np.resize(speech, seconds * RATE)
        moved = error(features(clip, pad=False), features(clip))
        gains = [
            seconds_for(lambda c=clip: features(c)) / seconds_for(lambda c=clip: features(c, pad=False))
            for _ in range(5)
        ]
        rows.append({"change": f"pad=False, {seconds} s", "drift": moved, "speed-up": median(gains)})
    for name, clip in (
        ("the clip", speech),
        ("loud, then quiet", np.append(np.resize(speech, WINDOW), np.resize(speech, WINDOW) / 30)),
    ):
        rows.append({"change": f'mel="file", {name}', "drift": error(features(clip, mel="file"), features(clip))})
    for path in args.same:
        rows.append({"change": path.name, "drift": error(features(path), features(speech))})
    return rows


def resamplers(args: argparse.Namespace, speech: np.ndarray) -> Rows:
    """How far the features move when another library resamples."""
    import soundfile
    import soxr

    others = {
        "soxr HQ": lambda samples, rate: soxr.resample(samples, rate, RATE),
        "scipy resample_poly": lambda samples, rate: resample_poly(samples, RATE, rate),
        "scipy resample": lambda samples, rate: resample(samples, len(speech)),
    }
    channels, rate = soundfile.read(args.audio, always_2d=True)
    original = channels.mean(1)
    hiss = np.random.default_rng(0).standard_normal(len(original)) * original.std() / 10
    clips = {
        f"{rate} Hz": (original, rate),
        "with white noise 20 dB down": (original + hiss, rate),
        "8000 Hz": (resample_poly(speech, 1, 2), RATE // 2),
    }
    features, rows = melenc.load(args.model, precision=args.precision, threads=args.threads).encode_audio, []
    for name, (samples, rate) in clips.items():
        ours = features(samples, sample_rate=rate)
        moved = {other: error(features(how(samples, rate))[: len(ours)], ours) for other, how in others.items()}
        rows.append({"audio": name, **moved})
    return rows


def main() -> None:
    measures = {measure.__name__: measure for measure in (speed, memory, drift, resamplers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model", nargs="?", default="openai/whisper-tiny")
    parser.add_argument(
        "--audio", type=Path, default=ROOT / "samples/speech.flac", help="speech; not 16 kHz for resamplers"
    )
    parser.add_argument("--same", type=Path, nargs="+", default=[], help="for drift: that speech in other codecs")
    parser.add_argument("--precision", default="accurate")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--peer-stride", type=int, default=7, help="transformers takes one file in this many")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    measure = measures[args.measure]
    print_table(f"{args.model}, {args.precision}. {measure.__doc__}", measure(args, melenc.load_audio(args.audio)))


if __name__ == "__main__":
    main()
