"""A benchmark's metric expressions. Python's parser reads them, and only the arithmetic below is carried out."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..engine.errors import MelencError
from .fields import DTYPES

LONGEST = 500  # characters, which also bounds the nesting
ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
FUNCTIONS: dict[str, Callable[..., int]] = {
    "numel": lambda shape: math.prod(map(int, _shape(shape))),
    "dim": lambda shape, axis: int(_shape(shape)[axis]),
    "dtypeBytes": lambda name: {known: np.dtype(known).itemsize for known in DTYPES}[name],
}
Scopes = Mapping[str, Mapping[str, Any]]  # `args.dtype` is scopes["args"]["dtype"]


def _shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple):
        raise TypeError
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float):
        raise TypeError
    return float(value)


def _value(node: ast.expr, scopes: Scopes) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Attribute(ast.Name(scope), name) if name in scopes.get(scope, ()):
            return scopes[scope][name]
        case ast.UnaryOp(ast.USub(), operand):
            value = _value(operand, scopes)
            return -value if type(value) is int else -_number(value)  # an axis stays whole
        case ast.BinOp(left, symbol, right) if type(symbol) in ARITHMETIC:
            return ARITHMETIC[type(symbol)](_number(_value(left, scopes)), _number(_value(right, scopes)))
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            return FUNCTIONS[name](*(_value(argument, scopes) for argument in arguments))
    raise MelencError(f"a metric cannot use {ast.unparse(node)!r:.60}")


def evaluate(expression: str, scopes: Scopes) -> float:
    if len(expression) > LONGEST:
        raise MelencError(f"a metric has {len(expression)} characters, more than the limit of {LONGEST}")
    try:
        value = _number(_value(ast.parse(" ".join(expression.split()), mode="eval").body, scopes))
    except MelencError:
        raise
    except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        value = math.nan
    if not math.isfinite(value):
        raise MelencError(f"the metric {expression!r:.80} does not come to a number")
    return value
