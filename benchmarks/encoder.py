"""Time one 30 s window on melenc and on every installed peer, interleaved, on equal threads."""

import argparse
import json
import sys
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from clips import error, reference_features
from runners import RUNNERS
from tables import print_table
from workers import Worker, convert_once, peak_bytes

SAMPLE = Path(__file__).parents[1] / "samples/speech.flac"


def chosen_runners(patterns: list[str]) -> list[str]:
    names = [name for name in RUNNERS if any(fnmatch(name, pattern) for pattern in patterns)]
    if missing := [name for name in names if not RUNNERS[name].installed]:
        print("not installed:", *missing, file=sys.stderr)
    return [name for name in names if name not in missing]


def race(model: str, mel: np.ndarray, names: list[str], threads: int, rounds: int) -> list[dict[str, Any]]:
    """One row per runner. "/ accurate" is the median, over rounds, of its time over ours in the same round."""
    reference = reference_features(model, mel)
    for name in names:
        convert_once(name, model, threads, mel)
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(name, model, threads, mel))) for name in names}
        times: dict[str, list[float]] = {name: [] for name in names}
        errors = {}
        for round in range(rounds):
            for name in names[:: -1 if round % 2 else 1]:
                seconds, features = workers[name].encode(mel)
                times[name].append(seconds)
                errors[name] = error(features, reference)
        ours = [name for name in names if name.startswith("melenc")]
        return [
            {
                "runner": name,
                "ms": 1e3 * median(times[name]),
                **{f"/ {RUNNERS[us].kind}": float(np.median(np.divide(times[name], times[us]))) for us in ours},
                "error": errors[name],
                "peak GB": peak_bytes(worker.pid) / 1e9,
                "first result s": worker.first_result,
            }
            for name, worker in workers.items()
        ]


def main() -> None:
    # Imported here, because each worker imports this module and must not pay for melenc.
    from profile_ops import profile

    import melenc
    from melenc.engine.runtime import default_threads
    from melenc.kernels.isa import ISA

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai/whisper-tiny"], help="hub names or folders")
    parser.add_argument("--audio", type=Path, default=SAMPLE, help="speech; its first 30 s are used")
    parser.add_argument("--runners", nargs="+", default=["*"], help=f"patterns over: {', '.join(RUNNERS)}")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-profile", dest="profile", action="store_false", help="skip the time of each op")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()

    names, samples = chosen_runners(args.runners), melenc.load_audio(args.audio)[:480_000]
    report: dict[str, Any] = {"instruction set": ISA.name, "threads": args.threads, "models": {}}
    for model in args.models:
        mel = melenc.log_mel(samples, melenc.load(model, precision="reference").n_mels)
        tables = report["models"][model] = {"runners": race(model, mel, names, args.threads, args.rounds)}
        print_table(f"{model}, {ISA.name}, {args.threads} threads", tables["runners"])
        for precision in (RUNNERS[name].kind for name in names if name.startswith("melenc") and args.profile):
            encoder = melenc.load(model, precision=precision, threads=args.threads)
            tables[precision] = profile(encoder, mel, min(args.rounds, 5))
            print_table(f"{model}, {precision}, by op", tables[precision])
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
