"""The seeded cases that the CPU's and the GPU's kernels both run, each with the reference's answer."""

from types import SimpleNamespace as Case

import numpy as np

from melenc.engine import ops
from melenc.engine.masks import Blocks, FirstKeys


def normal(rng, *shape):
    return np.float64(rng.standard_normal(shape, np.float32))


def linear(rng):
    count, depth, columns = rng.choice([1, 5, 37, 450]), rng.choice([3, 64, 200, 1280]), rng.choice([9, 64, 150])
    x, bias, residual = normal(rng, count, depth) + 0.5, normal(rng, columns), normal(rng, count, columns)
    matrix = (normal(rng, columns, depth) / depth**0.5).astype(np.float16)
    gelu, add = rng.integers(2, size=2).astype(bool).tolist()
    expected = ops.linear.evaluate(x, np.float64(matrix), bias)
    expected = (ops.gelu.evaluate(expected) if gelu else expected) + add * residual
    return Case(x=x, matrix=matrix, bias=bias, gelu=gelu, residual=residual if add else None, expected=expected)


def convolution(rng, seed):
    frames, channels, taps, stride = rng.integers(3, 90), rng.choice([7, 80, 128]), rng.integers(1, 4), seed % 3 + 1
    x, padding = normal(rng, frames, channels), tuple(rng.integers(0, 5, 2).tolist())
    weight = normal(rng, 33, taps, channels).astype(np.float16)
    expected = ops.conv.evaluate(x, np.float64(weight), 0, stride, padding)
    return Case(x=x, weight=weight, stride=stride, padding=padding, expected=expected)


def _attention(qkv, heads, scale, mask):
    expected = ops.attention.evaluate(*np.split(qkv, 3, axis=1), heads, scale, mask)
    return Case(qkv=qkv, heads=heads, scale=scale, mask=mask, expected=expected)


def attention(rng, seed):
    frames, heads, size = rng.choice([1, 7, 64, 129, 530]), int(rng.integers(1, 4)), int(rng.choice([5, 64, 80, 128]))
    qkv = normal(rng, frames, 3 * heads * size) + normal(rng, 3 * heads * size) / 2
    return _attention(qkv, heads, size**-0.5, [None, Blocks(50), Blocks(7, left=1), FirstKeys(70), None][seed % 5])


def attention_with_huge_scores(rng):
    """Each query picks its one best key."""
    keys, values = np.sign(normal(rng, 300, 64)), normal(rng, 300, 64)
    return _attention(np.hstack([keys[::-1], keys, values]), 1, 1e3, None)


def layer_norm_with_a_large_offset(rng):
    count, width = int(rng.integers(1, 40)), int(rng.choice([2, 17, 128, 385]))
    x, gain, shift = np.float32(normal(rng, count, width) * 100 + 800), normal(rng, width), normal(rng, width)
    expected = ops.layer_norm.evaluate(np.float64(x), gain, shift, 30.0)
    return Case(x=x, gain=gain, shift=shift, epsilon=30.0, expected=expected)
