"""Judge another backend's values against the reference: which tap is the first wrong one, and why."""

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path

from ..engine.errors import MelencError
from ..files import replacing
from ..loading import load
from ..oracle.comparison import compare
from ..oracle.inputs import INPUT_HELP, read_mel, refuse_to_overwrite
from ..oracle.layouts import LAYOUTS
from ..oracle.rounding import FORMATS
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("input", type=Path, help=INPUT_HELP)
    parser.add_argument("taps", type=Path, help="an .npz, a .safetensors, a folder of .npy, or the output as a .npy")
    parser.add_argument("--expect", choices=FORMATS, default="float32", help="the backend's format; default: float32")
    parser.add_argument("--names", nargs="+", action="extend", default=[], metavar="THEIRS=OURS", help="rename keys")
    parser.add_argument("--layout", choices=LAYOUTS, help="for arrays whose shape does not tell")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    parser.add_argument("--threads", type=int, help="default: every core that this process may use")


def run(arguments: Namespace) -> int:
    pairs = [pair.rpartition("=") for pair in arguments.names]
    if not all(theirs for theirs, _, _ in pairs):
        raise MelencError("--names takes pairs such as encoder_out=output")
    if arguments.html:
        refuse_to_overwrite(arguments.html, arguments.input, arguments.taps, arguments.model)
    with replacing(arguments.html) if arguments.html else nullcontext() as page:
        encoder = load(arguments.model, precision="reference", threads=arguments.threads)
        mel, names = read_mel(arguments.input, encoder.model), {theirs: ours for theirs, _, ours in pairs}
        report = compare(encoder, mel, arguments.taps, expect=arguments.expect, names=names, layout=arguments.layout)
        if page:
            title = f"{arguments.taps.name} against {arguments.model} on {arguments.input.name}"
            page.write(report.to_html(title).encode(errors="replace"))
    print(report.to_json() if arguments.json else report)
    return 0 if report.ok else 1
