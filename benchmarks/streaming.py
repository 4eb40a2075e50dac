"""A stream's cost per block, that of masks, its drift from the ordinary features, and its memory over many hours."""

import argparse
import os
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from clips import error
from tables import print_table

import melenc
from melenc import Blocks

SAMPLE = Path(__file__).parents[1] / "samples/speech.flac"
RATE = 16_000


def timed(calls: Sequence[Callable[[], object]], rounds: int) -> np.ndarray:
    """(rounds, calls) of ms, after a round that only warms up."""
    return 1e3 * np.array([[timeit.timeit(call, number=1) for call in calls] for _ in range(rounds + 1)])[1:]


def cost(encoder: melenc.Encoder, samples: np.ndarray, rounds: int) -> dict[str, Any]:
    """Each round streams a window in 1 s pushes and then encodes it whole."""
    mel, stream = melenc.log_mel(np.resize(samples, 30 * RATE), encoder.n_mels), encoder.stream(Blocks(50))
    pieces = np.split(mel, range(101, 3000, 100), axis=1)  # each completes one block
    times = timed([*(partial(stream.push, piece) for piece in pieces), partial(encoder.encode, mel)], rounds)
    blocks, window = times[:, :-1], times[:, -1:]
    shares = np.median(blocks / window, axis=0)
    return {
        "precision": encoder.precision,
        "window ms": float(np.median(window)),
        "mean block ms": float(np.median(blocks, axis=0).mean()),
        "slowest block ms": float(np.median(blocks, axis=0).max()),
        "window / mean": float(1 / shares.mean()),
        "window / slowest": float(1 / shares.max()),
    }


def masks(encoder: melenc.Encoder, samples: np.ndarray, rounds: int) -> dict[str, Any]:
    """The median ms of `encode` on a window, under each option in turn."""
    mel = melenc.log_mel(np.resize(samples, 30 * RATE), encoder.n_mels)
    options: dict[str, dict[str, Any]] = {"no mask": {}, "lengths=1500": {"lengths": 1500}}
    options |= {str(mask): {"mask": mask} for mask in (Blocks(1500), Blocks(50), Blocks(50, 0))}
    calls = [partial(encoder.encode, mel, **option) for option in options.values()]
    return {"precision": encoder.precision} | dict(zip(options, np.median(timed(calls, rounds), axis=0), strict=True))


def drift(encoder: melenc.Encoder, samples: np.ndarray) -> list[dict[str, Any]]:
    """Against `encode_audio` on a window filled with speech, so that no padding plays a part."""
    samples = np.resize(samples, 30 * RATE)
    ordinary, rows = encoder.encode_audio(samples), []
    for mask in Blocks(1500), Blocks(750), Blocks(250), Blocks(50), Blocks(50, 4), Blocks(50, 0), Blocks(10):
        stream = encoder.stream(mask)
        features = np.concatenate([stream.push_audio(samples), stream.flush()])
        cosines = (features * ordinary).sum(1) / np.linalg.norm(features, axis=1) / np.linalg.norm(ordinary, axis=1)
        rows.append({"mask": mask, "error": error(features, ordinary), "mean cosine": float(cosines.mean())})
    return rows


def memory(encoder: melenc.Encoder, samples: np.ndarray, hours: int) -> list[dict[str, Any]]:
    """Resident memory (Linux) while pushes of 10 s go in."""
    stream, piece, frames, rows = encoder.stream(Blocks(50)), np.resize(samples, 10 * RATE), 0, []
    for hour in range(1, hours + 1):
        frames += sum(len(stream.push_audio(piece)) for _ in range(360))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        rows.append({"hours": hour, "frames": frames, "resident MB": f"{resident / 1e6:.1f}"})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["cost", "masks", "drift", "memory"])
    parser.add_argument("models", nargs="*", default=["openai/whisper-tiny"], help="hub names or folders")
    parser.add_argument("--audio", type=Path, nargs="+", default=[SAMPLE], help="speech, repeated to fill 30 s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hours", type=int, default=10)
    args = parser.parse_args()

    samples = np.concatenate([melenc.load_audio(path) for path in args.audio])
    for model in args.models:
        if args.measure in ("cost", "masks"):
            measure = cost if args.measure == "cost" else masks
            rows = [measure(melenc.load(model, precision=name), samples, args.rounds) for name in ("accurate", "fast")]
        elif args.measure == "drift":
            rows = drift(melenc.load(model), samples)
        else:
            rows = memory(melenc.load(model, precision="fast"), samples, args.hours)
        print_table(model, rows)


if __name__ == "__main__":
    main()
