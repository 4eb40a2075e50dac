"""From a case's operator, inputs and attributes to a call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.errors import MelencError
from ..ops import group_query_attention
from . import operators
from .fields import Unsupported
from .files import Operation
from .operators import Absent, Backend, Call

ONNX, MICROSOFT = "ai.onnx", "com.microsoft"
NOT_ATTRIBUTES = {"attention_bias", "out", "outputs", *Backend._fields}
OPERATORS: dict[tuple[str, str], Callable[..., Call]] = {
    (ONNX, "Conv"): operators.conv,
    (ONNX, "Gelu"): operators.gelu,
    (ONNX, "LayerNormalization"): operators.layer_normalization,
    (ONNX, "Softmax"): operators.softmax,
    (ONNX, "TensorScatter"): operators.scatter,
    (MICROSOFT, "Gelu"): operators.gelu,
    (MICROSOFT, "GroupQueryAttention"): operators.grouped_attention,
    (MICROSOFT, "MultiHeadAttention"): operators.multi_head_attention,
}


def _function(operation: Operation) -> Callable[..., Call]:
    domain, operator = operation.domain or ONNX, operation.operator
    if (domain, operator) not in OPERATORS:
        raise Unsupported(f"no operator {domain:.40}.{operator:.40}")
    if operator == "Softmax" and operation.version is not None and operation.version < 13:
        raise Unsupported("Softmax as it was before opset 13")
    return OPERATORS[domain, operator]


def _parameters(function: Callable[..., Any], keyword_only: bool) -> dict[str, inspect.Parameter]:
    _, *parameters = inspect.signature(function).parameters.values()
    return {x.name: x for x in parameters if x.kind == (x.KEYWORD_ONLY if keyword_only else x.POSITIONAL_OR_KEYWORD)}


def in_order(operation: Operation, inputs: Mapping[str, Callable[[], np.ndarray]]) -> list[Absent]:
    """A benchmark's inputs, made and put in the operator's order. Its `pastKeyT` is the operator's `past_key`."""
    wanted = [name.replace("_", "") for name in _parameters(_function(operation), keyword_only=False)]
    given = {name.removesuffix("T").replace("_", "").lower(): make for name, make in inputs.items()}
    if unknown := given.keys() - wanted:
        raise Unsupported(f"the input {min(unknown):.40}")
    return [given[name]() if name in given else None for name in wanted]


def prepare(operation: Operation, inputs: Sequence[Absent], outputs: int, backend: Backend) -> Call:
    function = _function(operation)
    slots, attributes = _parameters(function, keyword_only=False), _parameters(function, keyword_only=True)
    if function is operators.grouped_attention:
        attributes = _parameters(group_query_attention, keyword_only=True)
    if unknown := operation.attributes.keys() - (attributes.keys() - NOT_ATTRIBUTES):
        raise Unsupported(f"the attribute {min(unknown):.40}")
    if any(x is not None for x in inputs[len(slots) :]):
        raise Unsupported(f"more than {len(slots)} inputs")
    given = {name: x for name, x in zip(slots, inputs, strict=False) if x is not None} | operation.attributes
    if "outputs" in attributes:
        given["outputs"] = outputs
    for name, parameter in (slots | attributes).items():
        if parameter.default is parameter.empty and name not in given:
            raise MelencError(f"{name} is missing")
    return function(backend, **given)
