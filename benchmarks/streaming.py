"""A stream's cost per block, its drift from Whisper's ordinary features, and its memory over many hours."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from clips import error
from tables import print_table

import melenc
from melenc import Blocks

SAMPLE = Path(__file__).parents[1] / "samples/speech.flac"
RATE = 16_000


def cost(encoder: melenc.Encoder, samples: np.ndarray, rounds: int) -> dict[str, Any]:
    """Each round streams a window in 1 s pushes and then encodes it whole. The first round only warms up."""
    mel, stream = melenc.log_mel(np.resize(samples, 30 * RATE), encoder.n_mels), encoder.stream(Blocks(50))
    pieces = np.split(mel, range(101, 3000, 100), axis=1)  # each completes one block
    seconds = np.empty((rounds + 1, len(pieces) + 1))
    for row in seconds:
        for index, piece in enumerate([*pieces, mel]):
            start = time.perf_counter()
            (encoder.encode if piece is mel else stream.push)(piece)
            row[index] = time.perf_counter() - start
    blocks, window = 1e3 * seconds[1:, :-1], 1e3 * seconds[1:, -1:]
    shares = np.median(blocks / window, axis=0)
    return {
        "precision": encoder.precision,
        "window ms": float(np.median(window)),
        "mean block ms": float(np.median(blocks, axis=0).mean()),
        "slowest block ms": float(np.median(blocks, axis=0).max()),
        "window / mean": float(1 / shares.mean()),
        "window / slowest": float(1 / shares.max()),
    }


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
    parser.add_argument("measure", choices=["cost", "drift", "memory"])
    parser.add_argument("models", nargs="*", default=["openai/whisper-tiny"], help="hub names or folders")
    parser.add_argument("--audio", type=Path, nargs="+", default=[SAMPLE], help="speech, repeated to fill 30 s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hours", type=int, default=10)
    args = parser.parse_args()

    samples = np.concatenate([melenc.load_audio(path) for path in args.audio])
    for model in args.models:
        if args.measure == "cost":
            rows = [cost(melenc.load(model, precision=name), samples, args.rounds) for name in ("accurate", "fast")]
        elif args.measure == "drift":
            rows = drift(melenc.load(model), samples)
        else:
            rows = memory(melenc.load(model, precision="fast"), samples, args.hours)
        print_table(model, rows)


if __name__ == "__main__":
    main()
