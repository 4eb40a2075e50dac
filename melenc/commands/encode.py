"""Encode an audio file, or a .npy mel, into a .npy of features."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from ..audio import load_audio
from ..engine.errors import MelencError
from ..files import read_npy, replacing
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("input", type=Path, help="an audio file, or a .npy mel of shape (n_mels, frames)")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .npy file to write")
    parser.add_argument("--no-trim", dest="trim", action="store_false", help="keep whole windows, as a decoder needs")
    options.add_runtime(parser)


def run(arguments: Namespace) -> int:
    source, output = arguments.input, arguments.output
    if output.exists() and source.exists() and output.samefile(source):
        raise MelencError(f"the output {output} is also the input")
    is_mel = source.suffix.lower() == ".npy"
    data = read_npy(source) if is_mel else load_audio(source)
    with replacing(output) as file:
        encoder = options.load_encoder(arguments)
        features = encoder.encode(data) if is_mel else encoder.encode_audio(data, trim=arguments.trim)
        np.save(file, features)
    print(f"{output}: {features.dtype} {features.shape}")
    return 0
