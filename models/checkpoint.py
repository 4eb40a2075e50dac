"""A checkpoint in a file, in a folder or on the hub: which format it has, and whether an adapter goes with it."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..engine.errors import MelencError
from . import lora
from .architecture import Architecture, check_front_end, from_config
from .ctranslate import is_ctranslate, read_ctranslate
from .mlx import from_mlx, read_npz
from .model import Model
from .openai import from_openai
from .pickles import read_pickle
from .repository import ADAPTER_CONFIG, CONFIG, Folder, locate
from .safetensors_file import read_safetensors
from .tensors import Tensor, Tensors, encoder_part, encoder_prefix

INDEX, PREPROCESSOR, PROCESSOR = ".index.json", "preprocessor_config.json", "processor_config.json"
WEIGHTS = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "weights.safetensors",
    "weights.npz",
    "model.bin",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
PICKLES = (".bin", ".pt", ".pth")


def read_checkpoint(source: str | os.PathLike[str], revision: str | None = None) -> Model:
    try:
        folder, file = locate(source, revision)
        origin = (str(folder.folder / file), None) if file else folder.origin
        file = None if file in (CONFIG, ADAPTER_CONFIG, *ADAPTER_WEIGHTS) else file
        tensors, architecture = (_adapted if _has_adapter(folder) else _encoder)(folder, file)
    except OSError as error:
        raise MelencError(f"{error.filename or source!s:.300} cannot be read: {error.strerror}") from error
    return replace(architecture.build(tensors), origin=origin)


def _first(folder: Folder, names: Iterable[str]) -> str | None:
    return next(filter(folder.has, names), None)


def _has_adapter(folder: Folder) -> bool:
    return any(map(folder.holds, (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)))


def _adapted(folder: Folder, file: str | None) -> tuple[Tensors, Architecture]:
    """An adapter goes on the weights beside it, as in transformers, or else on the model that it names."""
    config = folder.json(ADAPTER_CONFIG)
    lora.check_adapter(config)
    adapter = _first(folder, ADAPTER_WEIGHTS)
    if adapter is None:
        raise folder.lacks(f"{' or '.join(ADAPTER_WEIGHTS)} for its {ADAPTER_CONFIG}")
    base, file = folder, file or _first(folder, WEIGHTS)
    if file is None:
        name = config.get("base_model_name_or_path")
        if not isinstance(name, str) or not name.isprintable():
            raise MelencError(f"{folder} holds an adapter with no weights beside it and no base_model_name_or_path")
        try:
            base, file = locate(name, config.get("revision"))
        except MelencError as error:
            raise MelencError(f"the base model of the adapter in {folder} is missing: {error}") from error
        if _has_adapter(base):
            raise MelencError(f"the base model of the adapter in {folder} has an adapter too; merge that one first")
    tensors, architecture = _encoder(base, file)
    # A converted copy beside an adapter may or may not have it merged already.
    if not any(tensor.name.endswith("fc1.weight") for tensor in tensors.values()):
        raise MelencError(
            f"the adapter in {folder} can be merged into transformers' weights only, not a converted copy"
        )
    return lora.merged(tensors, _read_file(folder.fetch(adapter))[0], config), architecture


def _encoder(folder: Folder, file: str | None) -> tuple[Tensors, Architecture]:
    """The encoder's tensors under transformers' names."""
    # A config that will be refused is refused before any weights are downloaded.
    config = folder.json(CONFIG) if file is None and folder.holds(CONFIG) else {}
    if "model_type" in config and "n_audio_state" not in config:
        from_config(config)
    file = file or _first(folder, WEIGHTS)
    if file is None:
        raise folder.lacks(f"{', '.join(WEIGHTS[:-1])} or {WEIGHTS[-1]}")
    if file.endswith(".bin") and is_ctranslate(folder.fetch(file)):
        _check_mel(folder)
        return read_ctranslate(folder.fetch(file))
    everything, dims = (_read_shards(folder, file), None) if file.endswith(INDEX) else _read_file(folder.fetch(file))
    tensors = encoder_part(everything, f"{folder}/{file}")
    if dims is not None:
        return from_openai(tensors, dims)
    config = config or folder.json(CONFIG)
    if "n_audio_state" in config:
        return (from_openai if "blocks.0.mlp.0.weight" in tensors else from_mlx)(tensors, config)
    _check_mel(folder)
    return tensors, from_config(config)


def _check_mel(folder: Folder) -> None:
    """Since version 5, transformers saves a processor's mel settings inside the processor's own file."""
    # A hub repository is not listed only to look for the newer file.
    is_nested = folder.holds(PROCESSOR) or (not folder.has(PREPROCESSOR) and folder.has(PROCESSOR))
    if is_nested and isinstance(settings := folder.json(PROCESSOR).get("feature_extractor"), dict):
        check_front_end(settings)
    elif folder.has(PREPROCESSOR):
        check_front_end(folder.json(PREPROCESSOR))


def _read_file(path: Path) -> tuple[dict[str, Tensor], Any]:
    """All of a file's tensors, and its `dims` if it is OpenAI's."""
    if path.suffix in PICKLES:
        return read_pickle(path)
    if path.suffix not in (".safetensors", ".npz"):
        raise MelencError(f"{path} is not a checkpoint's file: .safetensors, {INDEX}, .npz, {', '.join(PICKLES)}")
    return read_npz(path) if path.suffix == ".npz" else read_safetensors(path), None


def _read_shards(folder: Folder, index: str) -> dict[str, Tensor]:
    """The encoder's tensors. A shard that holds none of them is not fetched, and need not exist."""
    homes = folder.json(index).get("weight_map")
    if not isinstance(homes, dict):
        raise MelencError(f"{folder}/{index} has no weight_map")
    prefix = encoder_prefix(homes, f"{folder}/{index}")
    shards: dict[str, dict[str, Tensor]] = {}
    tensors = {}
    for name, shard in homes.items():
        if not name.startswith(prefix):
            continue
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.isprintable():
            raise MelencError(f"{folder}/{index} puts {name!r:.200} in {shard!r:.200}, which is not a file beside it")
        if shard not in shards:
            shards[shard] = _read_file(folder.fetch(shard))[0]
        if name not in shards[shard]:
            raise MelencError(f"{folder}/{shard} has no tensor {name!r:.200}, though {index} says so")
        tensors[name] = shards[shard][name]
    return tensors
