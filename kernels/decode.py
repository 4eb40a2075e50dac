"""Attention for one query at a time, straight from the cache.

With a single query each key is used once, so packing it would cost more than the products. A task is one query in
up to four heads that share a key head: it reads that head's cache once, and memory sets the pace.
"""

from typing import NamedTuple

from .attention import MASKED, NO_PEAK
from .convert import Tensor, place_of, read, write
from .functions import EXP2_FOR_FLOAT32, LOG2_E, exp2, soft_clip
from .isa import LANES
from .memory import LINE, fill, load, prefetch, store
from .native import Floats, Ints, Pointer, ceil_div, inline, kernel, round_up
from .vector import Vector, first_lane, max_across, maximum, splat, splice, sum_across

TEAM = 4  # heads in a task; the loops below name them a, b, c and d
SPAN = 32  # keys between two updates of the softmax


class Decode(NamedTuple):
    """Query t sees keys `first_keys[t]` up to `last_keys[t]`. One that sees none gets zeros."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    out: Tensor
    heads: int
    key_heads: int
    length: int
    head_size: int
    first_keys: Ints
    last_keys: Ints
    scale: float
    softcap: float
    smooth: bool
    biased: bool
    bias: Tensor  # (heads, queries, keys), added to the capped scores

    @property
    def tasks(self) -> int:
        return self.length * self.key_heads * ceil_div(self.heads // self.key_heads, TEAM)

    @property
    def scratch_words(self) -> int:
        return TEAM * _head_words(self.head_size)


class _Head(NamedTuple):
    """One head's share of the scratch."""

    peak: Floats  # a register: the largest score so far
    total: Floats  # a register: the sum of the weights, which are relative to that peak
    weights: Floats  # of one span; they start as its scores
    query: Floats
    sums: Floats  # the weighted values


@inline
def _depth(head_size: int) -> int:
    return round_up(head_size, 2 * LANES)


@inline
def _head_words(head_size: int) -> int:
    return 2 * LINE + SPAN + 2 * _depth(head_size)


@inline
def _head(scratch: Floats, head_size: int, member: int) -> _Head:
    start = scratch + member * _head_words(head_size)
    query = start + 2 * LINE + SPAN
    return _Head(start, start + LINE, start + 2 * LINE, query, query + _depth(head_size))


@inline
def _fetch(tensor: Tensor, place: int) -> None:
    if tensor.is_half:
        prefetch(tensor.halves + place)
    else:
        prefetch(tensor.floats + place)


@inline
def _score(job: Decode, scratch: Floats, key_head: int, first: int, count: int) -> None:
    size, apart, head = job.head_size, _head_words(job.head_size), _head(scratch, job.head_size, 0)
    for key in range(count):
        a = b = c = d = splat(0.0)
        place, value_place = place_of(job.keys, key_head, first + key), place_of(job.values, key_head, first + key)
        for i in range(0, size, LANES):
            _fetch(job.values, value_place + i)
            part, query = read(job.keys, place + i, size - i), head.query + i
            a += part * load(query)
            b += part * load(query + apart)
            c += part * load(query + 2 * apart)
            d += part * load(query + 3 * apart)
        head.weights[key] = first_lane(sum_across(a))
        head.weights[key + apart] = first_lane(sum_across(b))
        head.weights[key + 2 * apart] = first_lane(sum_across(c))
        head.weights[key + 3 * apart] = first_lane(sum_across(d))


@inline
def _weigh(job: Decode, head: _Head, bias_place: int, count: int) -> None:
    """Turn a span's scores into weights, and bring the earlier sums to the new peak."""
    old = peak = load(head.peak)
    for key in range(0, SPAN, LANES):
        scores = splice(load(head.weights + key), count - key, 0.0)
        if job.softcap > 0:
            scores = soft_clip(scores, job.softcap * LOG2_E)
        if job.biased:
            scores = maximum(MASKED, scores + read(job.bias, bias_place + key, count - key) * LOG2_E)
        scores = splice(scores, count - key, MASKED)
        store(head.weights + key, scores)
        peak = maximum(peak, scores)
    peak = max_across(peak)
    shrink = exp2(old - peak, EXP2_FOR_FLOAT32)
    total = load(head.total) * shrink
    for key in range(0, SPAN, LANES):
        weights = exp2(load(head.weights + key) - peak, EXP2_FOR_FLOAT32)
        store(head.weights + key, weights)
        total += weights
    store(head.peak, peak)
    store(head.total, total)
    for i in range(0, _depth(job.head_size), LANES):
        store(head.sums + i, load(head.sums + i) * shrink)


@inline
def _add(sums: Floats, low: Vector, high: Vector) -> None:
    store(sums, load(sums) + low)
    store(sums + LANES, load(sums + LANES) + high)


@inline
def _gather(job: Decode, scratch: Floats, key_head: int, first: int, count: int) -> None:
    """Add a span's weighted values, two registers at a time, and fetch the next span's keys meanwhile."""
    size, apart, head = job.head_size, _head_words(job.head_size), _head(scratch, job.head_size, 0)
    upcoming = place_of(job.keys, key_head, first + SPAN)
    for i in range(0, size, 2 * LANES):
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0.0)
        for key in range(count):
            _fetch(job.keys, upcoming)
            _fetch(job.keys, upcoming + LANES)
            upcoming += 2 * LANES
            place, weights = place_of(job.values, key_head, first + key) + i, head.weights + key
            low, high = read(job.values, place, size - i), read(job.values, place + LANES, size - i - LANES)
            a, b, c, d = weights[0], weights[apart], weights[2 * apart], weights[3 * apart]
            a0, a1, b0, b1 = a0 + low * a, a1 + high * a, b0 + low * b, b1 + high * b
            c0, c1, d0, d1 = c0 + low * c, c1 + high * c, d0 + low * d, d1 + high * d
        _add(head.sums + i, a0, a1)
        _add(head.sums + i + apart, b0, b1)
        _add(head.sums + i + 2 * apart, c0, c1)
        _add(head.sums + i + 3 * apart, d0, d1)


@kernel
def decode(jobs: Pointer[Decode], task: int, scratch: Floats) -> None:
    job = jobs[0]
    size, group = job.head_size, job.heads // job.key_heads
    team, token = divmod(task, job.length)
    key_head, part = divmod(team, ceil_div(group, TEAM))
    first_head, members = key_head * group + part * TEAM, min(TEAM, group - part * TEAM)

    fill(scratch, TEAM * _head_words(size), 0.0)  # an absent member's query stays zero, and so do its weights
    for member in range(members):
        head, place = _head(scratch, size, member), place_of(job.queries, first_head + member, token)
        store(head.peak, splat(0.0 if job.smooth else NO_PEAK))
        store(head.total, splat(1 / LANES if job.smooth else 0.0))
        for i in range(0, size, LANES):
            store(head.query + i, read(job.queries, place + i, size - i) * (job.scale * LOG2_E))

    for first in range(job.first_keys[token], job.last_keys[token], SPAN):
        count = min(SPAN, job.last_keys[token] - first)
        _score(job, scratch, key_head, first, count)
        for member in range(members):
            _weigh(job, _head(scratch, size, member), place_of(job.bias, first_head + member, token) + first, count)
        _gather(job, scratch, key_head, first, count)

    for member in range(members):
        head, place = _head(scratch, size, member), place_of(job.out, first_head + member, token)
        inverse = 1.0 / maximum(sum_across(load(head.total)), 1e-30)
        for i in range(0, size, LANES):
            write(job.out, place + i, size - i, load(head.sums + i) * inverse)
