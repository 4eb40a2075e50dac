"""How our time depends on the mel's length and on the number of threads."""

import argparse
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from encoder import SAMPLE
from profile_ops import ceiling
from tables import print_table

import melenc
from melenc.kernels.isa import Format

LENGTHS = (1, 33, 300, 1499, 1500, 3000)


def interleaved(calls: Mapping[Any, Callable[[], object]], rounds: int) -> dict[Any, np.ndarray]:
    """Each call's seconds in each round, after one round to warm up."""
    times: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: np.array(seconds[1:]) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai/whisper-small")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for precision in "accurate", "fast":
        encoder, alone = (melenc.load(args.model, precision=precision, threads=threads) for threads in (None, 1))
        mel = melenc.log_mel(SAMPLE, encoder.n_mels)
        calls = {f"{length} frames": partial(encoder.encode, mel[:, :length]) for length in LENGTHS}
        times = interleaved(calls | {"one thread": partial(alone.encode, mel)}, args.rounds)
        rows = [
            {"case": name, "ms": 1e3 * np.median(seconds), "/ window": np.median(seconds / times["3000 frames"])}
            for name, seconds in times.items()
        ]
        print_table(f"{args.model}, {precision}, {encoder.threads} threads", rows)
    gain = ceiling(Format.FLOAT32, encoder.threads) / ceiling(Format.FLOAT32, 1)
    print(f"\nThe ceiling on {encoder.threads} threads is {gain:.2f} times that on one.")


if __name__ == "__main__":
    main()
