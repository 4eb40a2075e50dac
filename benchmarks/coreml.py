"""A Core ML encoder against the checkpoint that it was made from, and how reading it grows with its size.

python benchmarks/coreml.py AudioEncoder.mlmodelc --checkpoint openai/whisper-large-v3-turbo
python benchmarks/coreml.py model.mil --growth
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

from tables import print_table
from workers import Worker, peak_bytes

import melenc
from melenc.engine.fusion import fuse
from melenc.models.coreml.bundle import read_bundle
from melenc.models.coreml.encoder import as_encoder

SAMPLE = Path(__file__).parents[1] / "samples/speech.flac"


def race(bundle: str, checkpoint: str, precision: str, threads: int, rounds: int) -> None:
    start = time.perf_counter()
    mel = melenc.log_mel(SAMPLE, melenc.load(bundle, precision=precision, threads=threads).n_mels)
    load = time.perf_counter() - start
    torch = Worker("torch-float32", checkpoint, threads, mel)
    print_table("Loading", [{"load, s": load, "one PyTorch float32 encode, s": torch.encode(mel)[0]}])
    torch.close()

    workers = {model: Worker(f"melenc-{precision}", model, threads, mel) for model in (bundle, checkpoint)}
    seconds = [[worker.encode(mel)[0] for worker in workers.values()] for _ in range(rounds)]
    rows = [
        {
            "model": Path(model).name,
            "encode, s": statistics.median(pair[index] for pair in seconds),
            "time / checkpoint's": statistics.median(pair[index] / pair[1] for pair in seconds),
            "peak MB": peak_bytes(worker.pid) / 1e6,
        }
        for index, (model, worker) in enumerate(workers.items())
    ]
    for worker in workers.values():
        worker.close()
    print_table(f"Encoding, {precision}, {threads} threads", rows)


def deepened(text: str, copies: int) -> str:
    """The program with all that follows its stem repeated, each copy reading the one before."""
    lines = text.splitlines()
    norm = next(i for i, line in enumerate(lines) if re.search(r"= (layer_norm|reduce_mean)\(", line))
    stem = re.findall(r"\bx = (\w+)", lines[norm])[0]
    first = 1 + next(i for i, line in enumerate(lines) if f"> {stem} = " in line)
    last, output = next((i, found[1]) for i, line in enumerate(lines) if (found := re.search(r"-> \((\w+)\)", line)))
    body = "\n".join(lines[first:last])
    names, pieces, source = set(re.findall(r"> (\w+)(?= =|,)", body)), re.split(r"((?<=[ (])\w+\b(?!\())", body), stem
    bodies = []
    for copy in range(copies):
        renamed = {name: f"{name}_copy{copy}" for name in names} | {stem: source}
        bodies.append("".join(renamed.get(piece, piece) for piece in pieces))
        source = renamed[output]
    return "\n".join([*lines[:first], *bodies, f"}} -> ({source});", "}"])


def growth(text: Path) -> None:
    rows = []
    for copies in 1, 10:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.mil").write_text(deepened(text.read_text(), copies))
            start = time.perf_counter()
            bundle = read_bundle(folder, needs_weights=False)
            parsed = time.perf_counter()
            graph = fuse(as_encoder(bundle).graph)
            seconds = {"parse, s": parsed - start, "lower and rewrite, s": time.perf_counter() - parsed}
        statements = len(bundle.function.statements)
        rows.append(
            {"statements": statements, "kernel nodes": sum(not node.is_constant for node in graph.nodes) - 1}
            | seconds
            | {"µs a statement": 1e6 * sum(seconds.values()) / statements}
        )
        del bundle, graph
    print_table("Reading", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--checkpoint", default="openai/whisper-large-v3-turbo")
    parser.add_argument("--precision", choices=("accurate", "fast"), default="accurate")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--growth", action="store_true", help="read a WhisperKit model.mil, and one ten times as deep")
    arguments = parser.parse_args()
    if arguments.growth:
        growth(Path(arguments.model))
    else:
        race(arguments.model, arguments.checkpoint, arguments.precision, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
