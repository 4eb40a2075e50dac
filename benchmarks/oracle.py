"""What `compare` makes of transformers, honest or with a planted mistake, and what a comparison costs."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import ports
from encoder import SAMPLE
from tables import print_table

import melenc
from melenc.oracle.comparison import compare

PSNR_GATE = 35
Rows = Iterator[dict[str, Any]]


def psnr(output: Any, reference: np.ndarray) -> float:
    """The reference's peak over the root mean square difference."""
    return float(
        20 * np.log10(abs(reference).max() / np.sqrt(np.square(output[0].double().numpy() - reference).mean()))
    )


def honest(model: str, encoder: melenc.Encoder, mel: np.ndarray, formats: list[str]) -> Rows:
    for expect in formats:
        taps = ports.honest(model, mel, expect)
        report = compare(encoder, mel, taps, expect=expect)
        used = [
            max(t.local_tolerance.used_by(t.local), t.cumulative_tolerance.used_by(t.cumulative)) for t in report.taps
        ]
        row = {"format": expect, "ok": report.ok, "output error": report["output"].cumulative.relative}
        row["most of a limit used"] = max(used)
        if expect == "bfloat16":  # one failing tap fails the whole
            row["ok as float32"] = compare(encoder, mel, {"stem": taps["stem"]}).ok
        yield row


def mistakes(model: str, encoder: melenc.Encoder, mel: np.ndarray, formats: list[str]) -> Rows:
    reference = encoder.encode(mel)
    for name, (plant, first_bad, cause) in {
        "none": ports.Mistake(lambda _: None, None, None),
        **ports.MISTAKES,
    }.items():
        row: dict[str, Any] = {"mistake": name}
        for expect in formats:
            taps = ports.run(model, mel, expect, plant)
            # No later tap changes the verdict on an earlier one, so a failure up to the expected tap settles it.
            names = list(taps)[: list(taps).index(first_bad or "output") + 1]
            report = compare(encoder, mel, {tap: taps[tap] for tap in names}, expect=expect)
            if report.ok and len(names) < len(taps):
                report = compare(encoder, mel, taps, expect=expect)
            found = (
                "named" if cause and report.cause == cause else f"WRONG: {report.cause}" if report.cause else "no cause"
            )
            row[expect] = "passes" if report.ok else f"{report.first_bad}, {found}"
            decibels = psnr(taps["output"], reference)
            row[f"{expect} PSNR"] = f"{decibels:.0f}, {'passes' if decibels >= PSNR_GATE else 'fails'}"
        yield row


def cost(model: str, encoder: melenc.Encoder, mel: np.ndarray, formats: list[str], rounds: int = 3) -> Rows:
    import torch

    wide, batch = ports.pretrained(model, "float64"), torch.tensor(mel[None], dtype=torch.float64)
    jobs: dict[str, Callable[[], Any]] = {"reference": lambda: encoder.encode(mel)}
    jobs["transformers in float64"] = lambda: wide(batch)
    for expect in formats:
        taps = ports.honest(model, mel, expect)
        jobs[f"compare, {expect}"] = lambda taps=taps, expect=expect: compare(encoder, mel, taps, expect=expect)
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for name, job in list(jobs.items()) * rounds:
        time.sleep(0.1)  # the last job's threads stop spinning
        start = time.perf_counter()
        job()
        seconds[name].append(time.perf_counter() - start)
    for name, each in seconds.items():
        ratios = [mine / theirs for mine, theirs in zip(each, seconds["reference"], strict=True)]
        yield {"job": name, "seconds": statistics.median(each), "reference runs": statistics.median(ratios)}


def main() -> None:
    tables = {table.__name__: table for table in (honest, mistakes, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("models", nargs="*", default=["openai/whisper-tiny"], help="hub names or folders")
    parser.add_argument("--audio", type=Path, nargs="+", default=[SAMPLE])
    parser.add_argument("--formats", nargs="+", default=["float32", "float16", "bfloat16"])
    parser.add_argument("--frames", type=int, help="an even number of mel frames to keep; default: all")
    args = parser.parse_args()

    for model in args.models:
        encoder = melenc.load(model, precision="reference")
        for path in args.audio:
            mel = melenc.log_mel(path, encoder.n_mels)[:, : args.frames]
            print_table(f"{model}, {path.name}", list(tables[args.table](model, encoder, mel, args.formats)))


if __name__ == "__main__":
    main()
