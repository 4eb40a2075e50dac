"""Arguments that several subcommands share."""

from argparse import ArgumentParser, Namespace

from ..encoder import Encoder
from ..engine.runtime import DEVICES, PRECISIONS
from ..loading import load


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a hub name such as openai/whisper-tiny, or a model's folder or file")


def add_runtime(parser: ArgumentParser, precision: str = "accurate") -> None:
    parser.add_argument("--precision", choices=PRECISIONS, default=precision, help="default: %(default)s")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--threads", type=int, help="default: every core that this process may use")


def load_encoder(arguments: Namespace) -> Encoder:
    return load(arguments.model, precision=arguments.precision, device=arguments.device, threads=arguments.threads)
