"""The encoder inside a transformers model or pipeline that is already loaded."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..engine.errors import MelencError
from .architecture import from_config
from .model import Model
from .pickles import from_torch, to_numpy
from .repository import first_words
from .tensors import Tensor

ENCODERS = ("WhisperEncoder", "Qwen2AudioEncoder", "VoxtralEncoder")


def torch_module(model: Any) -> Any:
    """The PyTorch module that this is or that this pipeline holds, or None."""
    return next((x for x in (model, getattr(model, "model", None)) if hasattr(x, "named_modules")), None)


def find_encoder(model: Any) -> Any:
    found = [x for x in torch_module(model).modules() if any(base.__name__ in ENCODERS for base in type(x).__mro__)]
    if len(found) != 1:
        raise MelencError(f"{type(model).__name__} must hold one of {', '.join(ENCODERS)}, but holds {len(found)}")
    return found[0]


def read_module(encoder: Any) -> Model:
    """The graph reads the module's own tensors, so they are not copied."""
    config = encoder.config.to_dict() | {"encoder_layers": len(encoder.layers)}
    # Here the modules themselves show what is computed.
    config |= {"auto_map": None, "quantization_config": None}
    return from_config(config).build(dict(_tensors(encoder, "")))


def _tensors(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):  # PEFT's trained copy of a module
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        is_used = active and not module.disable_adapters
        yield from _tensors(module.modules_to_save[active[0]] if is_used else module.original_module, prefix)
        return
    if hasattr(module, "base_layer"):  # any of PEFT's adapters
        for name, tensor in _tensors(module.get_base_layer(), prefix):
            read = partial(_merged, module, name.removeprefix(prefix), name)
            yield name, replace(tensor.floating(), dtype="float32", read=read)
        return
    if not type(module).forward.__module__.startswith(("torch.nn.modules.", "transformers.")):
        where = prefix.rstrip(".") or "module"
        raise MelencError(
            f"the encoder's {where} is a {type(module).__name__}, which may not compute what Whisper's does"
        )
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta:
            raise MelencError(f"the model's {prefix}{name} is offloaded or was never loaded: it is on the meta device")
        yield prefix + name, from_torch(prefix + name, parameter)
    for name, child in module.named_children():
        yield from _tensors(child, f"{prefix}{name}.")


def _merged(layer: Any, parameter: str, name: str) -> np.ndarray:
    """PEFT merges its active adapters into a copy of the layer, so the caller's model stays as it is."""
    try:
        layer = copy.deepcopy(layer).float()
        if layer.merged and layer.disable_adapters:
            layer.unmerge()
        elif not layer.merged and not layer.disable_adapters:
            layer.merge()
    except Exception as error:  # each kind of adapter declines in its own way
        raise MelencError(f"the adapter on {name} cannot be merged: {first_words(error)}") from error
    return to_numpy(getattr(layer.get_base_layer(), parameter))
