"""Time everything that a user can call, cold and warm, at the usual size and at ten times it, beside a baseline.

Cold is from starting a new process to its first result, with the kernel cache filled. Warm is the same call made
again in that process; a command has no such thing, so it is run again. Ten times the size is ten times the audio,
files or cases, or whisper-small in place of whisper-tiny where the model's size is what matters.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from tables import print_table
from workers import folder_for

SIZES = {1: "openai/whisper-tiny", 10: "openai/whisper-small"}
TINY = repr(SIZES[1])
SCRIPT = """
import json, sys, time
from pathlib import Path
MODEL, TIMES = {model!r}, {times}
{setup}
def call(): {call}
call(); first = time.time(); call()
print(json.dumps([first, time.time() - first]))
"""


class Python(NamedTuple):
    setup: str
    call: str


class Case(NamedTuple):
    name: str
    ours: Python | str  # a string is the arguments of a `melenc` command
    baseline_name: str
    baseline: Python
    grows: bool = True


OURS = "import melenc, numpy as np; mel = np.load('mel.npy')\n"
ENCODER = OURS + f"e = melenc.load({TINY}); samples = melenc.load_audio('speech.wav')\n"
TORCH = "import numpy as np, torch, transformers as t; torch.set_grad_enabled(False)\n"
MODULE = TORCH + "mel = torch.from_numpy(np.load('mel.npy'))[None]; e = t.WhisperModel.from_pretrained({}).encoder\n"
SAMPLES = "import soundfile; samples = soundfile.read('speech.wav', dtype='float32')[0]\n"
PIPELINE = TORCH + SAMPLES + f"p = t.pipeline('automatic-speech-recognition', {TINY})\n"
TRANSCRIBE = "p(samples, return_timestamps=True, generate_kwargs=dict(language='en', num_beams=1))"

NUMPY = Python("", "import numpy")
FROM_PRETRAINED = Python(TORCH, "t.WhisperModel.from_pretrained('safetensors')")
LOAD = Python(OURS, "melenc.load('safetensors')")
WINDOWS = Python(MODULE.format(TINY), "[e(mel) for _ in range(TIMES)]")
HIDDEN_STATES = Python(MODULE.format("MODEL"), "e(mel, output_hidden_states=True)")
REFERENCE = Python(OURS + "e = melenc.load(MODEL, precision='reference')", "e.encode(mel)")
PARSE = Python("", "json.loads(Path('cases.jsonc').read_text())")
FORMATS = ("shards", "pickle", "openai.pt", "mlx", "ctranslate2", "lora")

CASES = [
    Case("import melenc", Python("", "import melenc"), "import numpy", NUMPY, grows=False),
    Case("melenc --help", "--help", "import numpy", NUMPY, grows=False),
    Case("load safetensors", LOAD, "transformers", FROM_PRETRAINED),
    Case("load hub name", Python(OURS, "melenc.load(MODEL)"), "load safetensors", LOAD),
    *(Case(f"load {name}", Python(OURS, f"melenc.load({name!r})"), "load safetensors", LOAD) for name in FORMATS),
    Case(
        "log_mel",
        Python(OURS + SAMPLES, "melenc.log_mel(samples, pad=False)"),
        "transformers",
        Python(TORCH + SAMPLES, "t.WhisperFeatureExtractor()(samples, sampling_rate=16000, truncation=False)"),
    ),
    Case("encode", Python(ENCODER, "e.encode([mel] * TIMES)"), "transformers", WINDOWS),
    Case("encode_audio", Python(ENCODER, "e.encode_audio('speech.wav')"), "transformers", WINDOWS),
    Case("melenc encode", f"encode {SIZES[1]} speech.wav -o out/a.npy", "transformers", WINDOWS),
    Case(
        "melenc encode corpus",
        f"encode {SIZES[1]} corpus -o out",
        "encode",
        Python(ENCODER, "[e.encode(mel).shape for _ in range(10 * TIMES)]"),
    ),
    Case(
        "stream",
        Python(ENCODER, "s = e.stream(melenc.Blocks(50)); [s.push_audio(x) for x in samples.reshape(-1, 1600)]"),
        "masked encode",
        Python(ENCODER, "e.encode([mel] * TIMES, mask=melenc.Blocks(50))"),
    ),
    Case("trace", Python(OURS + "e = melenc.load(MODEL)", "e.trace(mel)"), "transformers", HIDDEN_STATES),
    Case("melenc trace", "trace {model} mel.npy -o out/taps.npz", "reference", REFERENCE),
    Case("compare", Python(OURS, "assert melenc.compare(MODEL, mel, 'taps.npz').ok"), "reference", REFERENCE),
    Case("melenc compare", "compare {model} mel.npy taps.npz", "reference", REFERENCE),
    Case("melenc inspect", "inspect safetensors", "load safetensors", LOAD),
    Case("melenc cases", "cases cases.jsonc", "json.loads", PARSE),
    Case(
        "patched transcription",
        Python(PIPELINE + "import melenc; melenc.patch(p)", TRANSCRIBE),
        "unpatched",
        Python(PIPELINE, TRANSCRIBE),
    ),
]


def run(arguments: list[str], folder: Path) -> tuple[float, str]:
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out").mkdir()
    start = time.time()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{arguments} failed:\n{done.stderr}")
    return start, done.stdout


def cold_and_warm(what: Python | str, times: int, folder: Path) -> tuple[float, float]:
    if isinstance(what, Python):
        start, output = run(["-c", SCRIPT.format(model=SIZES[times], times=times, **what._asdict())], folder)
        first, warm = json.loads(output.splitlines()[-1])
        return first - start, warm
    command = ["-m", "melenc", *what.format(model=SIZES[times]).split()]
    cold, again = (-run(command, folder)[0] + time.time() for _ in range(2))
    return cold, again


def inputs(times: int) -> Path:
    from sweep_inputs import write_inputs

    folder = folder_for(SIZES[times]) / "sweep"
    if not (folder / "taps.npz").exists():
        folder.mkdir(exist_ok=True)
        write_inputs(folder, SIZES[times], times)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="which cases; default: all")
    parser.add_argument("--coreml", type=Path, nargs=2, metavar=("USUAL", "LARGER"), help="two .mlmodelc to load too")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()

    cases = list(CASES)
    if args.coreml:
        bundles = f"BUNDLE = {dict(zip(SIZES, (str(path.absolute()) for path in args.coreml), strict=True))}[TIMES]"
        cases.append(Case("load Core ML", Python(OURS + bundles, "melenc.load(BUNDLE)"), "load safetensors", LOAD))
    folders = {times: inputs(times) for times in SIZES}
    cold_and_warm(LOAD, 1, folders[1])  # fills the kernel cache
    measured: dict[tuple[Python | str, int], tuple[float, float]] = {}
    rows: list[dict[str, Any]] = []
    for case in (case for case in cases if any(fnmatch(case.name, pattern) for pattern in args.patterns)):
        for times in SIZES if case.grows else (1,):
            for what in case.ours, case.baseline:
                if (what, times) not in measured:
                    measured[what, times] = cold_and_warm(what, times, folders[times])
            (cold, warm), (its_cold, its_warm) = measured[case.ours, times], measured[case.baseline, times]
            row = {"call": case.name, "size": f"{times}x", "cold ms": round(1e3 * cold), "warm ms": round(1e3 * warm)}
            baseline = {
                "baseline": case.baseline_name,
                "its cold": round(1e3 * its_cold),
                "its warm": round(1e3 * its_warm),
            }
            rows.append(row | baseline)
    print_table("The sweep", rows)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
