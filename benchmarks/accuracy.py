"""The error of melenc and its peers against the float64 reference, on twenty varied clips."""

import argparse
import json
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from clips import error, reference_features, varied_clips
from encoder import SAMPLE, chosen_runners
from tables import print_table
from workers import Worker, convert_once


def errors_by_clip(model: str, mels: dict[str, np.ndarray], names: list[str], threads: int) -> list[dict[str, Any]]:
    """A row per clip, then the worst of them, then the error of all the clips taken as one array."""
    references = np.stack([reference_features(model, mel) for mel in mels.values()])
    rows: list[dict[str, Any]] = [{"clip": clip} for clip in (*mels, "worst", "pooled")]
    for name in names:
        convert_once(name, model, threads, mels["first"])
        with closing(Worker(name, model, threads, mels["first"])) as worker:
            features = np.stack([worker.encode(mel)[1] for mel in mels.values()])
        each = list(map(error, features, references))
        for row, value in zip(rows, [*each, max(each), error(features, references)], strict=True):
            row[name] = value
    return rows


def main() -> None:
    import melenc
    from melenc.engine.runtime import default_threads

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai/whisper-tiny"], help="hub names or folders")
    parser.add_argument("--audio", type=Path, nargs="+", default=[SAMPLE], help="up to three speech recordings")
    parser.add_argument("--runners", nargs="+", default=["melenc-*", "openvino-bf16"])
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()

    clips, report = varied_clips([melenc.load_audio(path) for path in args.audio]), {}
    for model in args.models:
        n_mels = melenc.load(model, precision="reference").n_mels
        mels = {name: melenc.log_mel(clip, n_mels) for name, clip in clips.items()}
        report[model] = errors_by_clip(model, mels, chosen_runners(args.runners), default_threads())
        print_table(model, report[model])
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
