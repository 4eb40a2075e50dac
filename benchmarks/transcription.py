"""Time whole transcriptions in faster-whisper and transformers, before and after `melenc.patch`, interleaved."""

import argparse
import copy
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from encoder import SAMPLE
from tables import print_table
from workers import folder_for

import melenc
from melenc.audio import SAMPLE_RATE
from melenc.engine.runtime import default_threads

# A transcriber gives the text, and appends to the list how long each call of the encoder took.
Transcriber = Callable[[np.ndarray, list[float]], str]
PRECISIONS = ("accurate", "fast")


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def converted(name: str) -> str:
    from ctranslate2.converters import TransformersConverter

    folder = folder_for(name) / "faster-whisper"
    if not (folder / "tokenizer.json").exists():
        files = ["preprocessor_config.json", "tokenizer.json"]
        TransformersConverter(name, copy_files=files, load_as_float16=True).convert(str(folder), None, "float16", True)
    return str(folder)


def faster_whisper(name: str, threads: int, beams: int) -> dict[str, Transcriber]:
    from faster_whisper import WhisperModel

    def transcriber(model: Any) -> Transcriber:
        def transcribe(samples: np.ndarray, seconds: list[float]) -> str:
            watched = copy.copy(model)
            watched.encode = timed(model.encode, seconds)
            return "".join(segment.text for segment in watched.transcribe(samples, "en", beam_size=beams)[0])

        return transcribe

    folder = converted(name)
    models = {"unpatched, int8": (plain := WhisperModel(folder, compute_type="int8", cpu_threads=threads))}
    for precision in PRECISIONS:
        models[precision] = melenc.patch(copy.copy(plain), melenc.load(folder, precision=precision, threads=threads))
    return {label: transcriber(model) for label, model in models.items()}


def transformers(name: str, threads: int, beams: int) -> dict[str, Transcriber]:
    import torch
    from transformers import pipeline

    torch.set_num_threads(threads)
    recogniser = pipeline("automatic-speech-recognition", name, dtype=torch.float32, device="cpu")
    module = recogniser.model.model.encoder

    def transcriber(forward: Callable[..., Any]) -> Transcriber:
        def transcribe(samples: np.ndarray, seconds: list[float]) -> str:
            module.forward = timed(forward, seconds)
            options = {"language": "en", "num_beams": beams}
            return str(recogniser(samples, return_timestamps=True, generate_kwargs=options)["text"])

        return transcribe

    transcribers = {"unpatched, float32": transcriber(module.forward)}
    for encoder in None, melenc.load(name, precision="fast", threads=threads):
        melenc.patch(recogniser, encoder)
        transcribers["fast" if encoder else "accurate"] = transcriber(module.forward)
    return transcribers


LIBRARIES = {"faster-whisper": faster_whisper, "transformers": transformers}


def race(transcribers: dict[str, Transcriber], samples: np.ndarray, rounds: int) -> list[dict[str, Any]]:
    """One row per transcriber; the first is the baseline. The speed-up is the median of each round's ratio."""
    labels = list(transcribers)
    totals: dict[str, list[float]] = {label: [] for label in labels}
    encoding = copy.deepcopy(totals)
    texts, windows = {}, {}
    for round in range(rounds):
        for label in labels[:: -1 if round % 2 else 1]:
            calls: list[float] = []
            texts[label] = timed(transcribers[label], totals[label])(samples, calls)
            encoding[label].append(sum(calls))
            windows[label] = len(calls)
    return [
        {
            "encoder": label,
            "total s": median(totals[label]),
            "encoder s": median(encoding[label]),
            "the rest s": float(np.median(np.subtract(totals[label], encoding[label]))),
            "speed-up": float(np.median(np.divide(totals[labels[0]], totals[label]))),
            "windows": windows[label],
            "same text": texts[label] == texts[labels[0]],
        }
        for label in labels
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["openai/whisper-tiny"], help="hub names or folders")
    parser.add_argument("--audio", type=Path, nargs="+", default=[SAMPLE], help="English speech, joined end to end")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--beams", type=int, default=5, help="5 is both libraries' default")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    samples = np.concatenate([melenc.load_audio(path) for path in args.audio])
    for name in args.models:
        for library in args.libraries:
            rows = race(LIBRARIES[library](name, args.threads, args.beams), samples, args.rounds)
            print_table(f"{name} in {library}, {len(samples) / SAMPLE_RATE:.0f} s, {args.threads} threads", rows)


if __name__ == "__main__":
    main()
