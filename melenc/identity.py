"""Which model an encoder runs: a digest of it, and a reference that loads it again in another process."""

import hashlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .engine.errors import MelencError
from .engine.graph import stored
from .models.model import Model

if TYPE_CHECKING:
    from .encoder import Encoder


def digest(model: Model) -> str:
    """SHA-256 of the graph and every weight in it. The model's name and place do not count."""
    nodes = model.graph.nodes
    numbers = {node: number for number, node in enumerate(nodes)}
    total = hashlib.sha256(repr((model.max_frames, model.masks_padding)).encode())
    for node in nodes:
        if node.op is stored:
            value = np.ascontiguousarray(node.attrs["read"]())
            total.update(repr((value.dtype.name, value.shape)).encode())
            total.update(value.reshape(-1).view(np.uint8).data)
        else:
            inputs = [numbers[source] for source in node.inputs]
            total.update(repr((node.op.name, inputs, sorted(node.attrs.items()))).encode())
    return total.hexdigest()


class EncoderReference(NamedTuple):
    source: str
    revision: str | None
    digest: str
    precision: str
    device: str
    threads: int

    @staticmethod
    def to(encoder: "Encoder") -> "EncoderReference":
        if encoder.model.origin is None:
            raise MelencError("an encoder of a model in memory cannot be pickled: save the model and load its folder")
        return EncoderReference(
            *encoder.model.origin, encoder.digest, encoder.precision, encoder.device, encoder.threads
        )


def reopen(reference: EncoderReference) -> "Encoder":
    from .loading import load  # which imports this module, through Encoder

    source, revision, expected, precision, device, threads = reference
    encoder = load(source, revision=revision, precision=precision, device=device, threads=threads)
    if encoder.digest != expected:
        raise MelencError(f"{source} is no longer the model that this encoder was made from: its weights differ")
    return encoder
