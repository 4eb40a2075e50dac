"""Encode audio, or .npy mels, into .npy features: one file, or whole folders in a job that can be resumed."""

import importlib.util
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from ..corpus.inputs import find_recordings
from ..corpus.results import Recipe, checked_results
from ..corpus.worker import stage_recordings
from ..encoder import Encoder
from ..engine.errors import MelencError
from ..engine.runtime import check_options
from ..features import DTYPES, MELS, POOLS, Options, read_ahead
from ..files import read_npy, replacing
from ..identity import EncoderReference
from . import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("inputs", type=Path, nargs="+", help="audio or video files, .npy mels (n_mels, frames), or folders of them")
    add("-o", "--output", type=Path, required=True, help="a folder; for one input file, it may be a .npy file")
    add(
        "--tap",
        dest="taps",
        action="append",
        default=[],
        metavar="NAME[:mean]",
        help="stem, layers.N, output or hidden_states; repeat it for several results (default: output)",
    )
    add("--pool", choices=POOLS, help="reduce every result over its frames")
    add("--dtype", choices=DTYPES, help="default: float32, or float64 for the reference")
    add("--no-trim", dest="trim", action="store_false", help="keep whole windows, as a decoder needs")
    add(
        "--no-pad",
        dest="pad",
        action="store_false",
        help="encode a short clip at its own length: faster, but the features move far and decoders fail on them",
    )
    add(
        "--mel",
        choices=MELS,
        help="a mel per window, as transformers (Whisper's default), or per file, as faster-whisper: features differ",
    )
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="run on Ray: a cluster's address, or this machine")
    options.add_runtime(parser)


def run(arguments: Namespace) -> int:
    inputs, output = arguments.inputs, arguments.output
    if output.suffix.lower() != ".npy" or output.is_dir():
        return _encode_corpus(arguments)
    if len(inputs) > 1 or inputs[0].is_dir() or arguments.ray:
        raise MelencError(f"folders, several inputs and --ray need a folder as the output, not {output}")
    _encode_file(arguments, inputs[0], output)
    return 0


def _recipe(encoder: Encoder, arguments: Namespace) -> Recipe:
    dtype = arguments.dtype or ("float64" if arguments.precision == "reference" else "float32")
    return Recipe(
        checked_results(encoder.model, arguments.taps, arguments.pool),
        Options.checked(encoder.model, dtype=dtype, trim=arguments.trim, pad=arguments.pad, mel=arguments.mel),
    )


def _encode_file(arguments: Namespace, source: Path, output: Path) -> None:
    if not source.exists():
        raise MelencError(f"{source} does not exist")
    encoder = options.load_encoder(arguments)
    recipe = _recipe(encoder, arguments)
    targets = [output.with_suffix(result.suffix) for result in recipe.results] if recipe.results[1:] else [output]
    for target in targets:
        if target.exists() and target.samefile(source):
            raise MelencError(f"the output {target} is also the input")
    with ExitStack() as stack:
        files = [stack.enter_context(replacing(target)) for target in targets]
        windows = stack.enter_context(closing(read_ahead(encoder, recipe.windows(encoder, source))))
        recipe.write(encoder, source, windows, files)
    for target in targets:
        features = read_npy(target)
        print(f"{target}: {features.dtype} {features.shape}")


def _encode_corpus(arguments: Namespace) -> int:
    from ..corpus import cluster, job, progress  # they import PyAV and tqdm

    if arguments.output.exists() and not arguments.output.is_dir():
        raise MelencError(f"the output {arguments.output} exists, and is neither a folder nor a .npy file")
    if arguments.ray and not importlib.util.find_spec("ray"):
        raise MelencError("--ray needs Ray: pip install 'melenc[ray]'")
    recordings, others = find_recordings(arguments.inputs, arguments.output)
    runtime = {"precision": arguments.precision, "device": arguments.device}
    if arguments.ray:
        check_options(threads=arguments.threads, **runtime)
        # This process only plans, so it needs no kernels, no resident weights and no GPU.
        encoder = options.load_encoder(Namespace(**vars(arguments) | {"precision": "reference", "device": "cpu"}))
        recipe, reference = _recipe(encoder, arguments), EncoderReference.to(encoder)._replace(**runtime)
        runner = partial(cluster.stage_on_ray, arguments.ray, reference, arguments.threads, recipe)
    else:
        encoder = options.load_encoder(arguments)
        recipe = _recipe(encoder, arguments)
        runner = partial(stage_recordings, encoder, recipe)
    if others:
        progress.say(f"leaving out {len(others)} files that are not named as audio, video or .npy, such as {others[0]}")
    settings = job.settings_of(encoder, recipe, **runtime)
    return 1 if job.run_job(encoder, recipe, settings, recordings, arguments.output, runner) else 0
