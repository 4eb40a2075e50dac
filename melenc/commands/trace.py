"""Write a model's intermediate values for one input to an .npz or a .safetensors, and print their ranges."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..engine.errors import MelencError
from ..files import replacing
from ..oracle.dumps import SUFFIXES, write_trace
from ..oracle.inputs import INPUT_HELP, read_mel, refuse_to_overwrite
from ..oracle.ranges import range_of, range_warnings
from ..oracle.tables import as_text, range_table
from ..tracing import trace
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("input", type=Path, help=INPUT_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .npz or .safetensors file to write")
    parser.add_argument("--taps", nargs="+", metavar="NAME", help="default: stem, every layers.N and output")
    parser.add_argument("--dtype", choices=("float32", "float64"), help="default: that of the precision")
    options.add_runtime(parser, precision="reference")


def run(arguments: Namespace) -> int:
    output, suffix = arguments.output, arguments.output.suffix.lower()
    if suffix not in SUFFIXES:
        raise MelencError(f"the output {output} must end in {' or '.join(SUFFIXES)}")
    refuse_to_overwrite(output, arguments.input, arguments.model)
    with replacing(output) as file:
        encoder = options.load_encoder(arguments)
        mel = read_mel(arguments.input, encoder.model)
        values = trace(encoder, mel, arguments.taps)
        values = {name: value.astype(arguments.dtype or value.dtype, copy=False) for name, value in values.items()}
        record = {"model": arguments.model, "input": str(arguments.input), "precision": encoder.precision}
        revision = encoder.model.origin[1] if encoder.model.origin else None
        write_trace(file, suffix, values, mel, record | {"revision": revision})
    ranges = [range_of(name, value) for name, value in values.items()]
    print(as_text(range_table(ranges)), *(f"Warning: {warning}" for warning in range_warnings(ranges)), sep="\n")
    print(f"{output}: {len(values)} taps")
    return 0
