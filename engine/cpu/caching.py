"""The cache operators on the CPU kernels."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...kernels import attention
from ...kernels.convert import Convert, Tensor, Turns
from ...kernels.decode import Decode
from ...kernels.isa import Format
from ...kernels.native import Job
from ...kernels.scatter import scatter_job
from ..caching import ReferenceOperators, Rotary, Row, Scoring
from .binding import in_arena
from .memory import Arena
from .threads import JobTable, Team

KEYS_PER_BLOCK = 256


def _tensor(x: np.ndarray) -> Tensor:
    return Tensor(x.itemsize == 2, x, x, x.strides[0] // x.itemsize, x.strides[1] // x.itemsize)


def _heads(x: np.ndarray) -> attention.Heads:
    return attention.Heads(x, x.strides[0] // x.itemsize, x.strides[1] // x.itemsize)


def convert_job(out: np.ndarray, source: np.ndarray, rotary: Rotary | None = None, position: int = 0) -> Convert:
    """out = source, (heads, tokens, head size) in either dtype, turned as the tokens from `position` on."""
    turns = Turns()
    if rotary is not None:
        rows = slice(position, position + source.shape[1])
        cos, sin = (np.require(table[rows], np.float32, ["C", "A"]) for table in (rotary.cos, rotary.sin))
        turns = Turns(cos, sin, cos.shape[1], rotary.interleaved)
    heads, tokens, size = source.shape
    return Convert(_tensor(source), _tensor(out), heads, tokens, size, turns)


class _RowJobs:
    """The jobs of one sequence's attention. Their temporaries come from an arena and go back to it."""

    def __init__(self, row: Row, scoring: Scoring, rotary: Rotary | None, arena: Arena) -> None:
        self._scoring, self._arena = scoring, arena
        self._taken: list[np.ndarray] = []
        self.jobs: list[Job] = [
            *(scatter_job(out[None], past[None], np.zeros(1, np.int64)) for out, past in row.copies if past.size),
            convert_job(row.keys[:, row.past :], row.new_keys, rotary, row.past),
            convert_job(row.values[:, row.past :], row.new_values),
        ]
        if rotary is not None:
            row = row._replace(queries=self._converted(row.queries, rotary, row.position))
        if row.queries.shape[1] == 1 or row.bias is not None:  # the tiled kernel takes no bias
            self._decode(row)
        else:
            self._tiled(row)
        arena.release(*self._taken)

    def _take(self, *shape: int) -> np.ndarray:
        self._taken.append(self._arena.take(math.prod(shape)))
        return self._taken[-1].reshape(shape)

    def _converted(self, x: np.ndarray, rotary: Rotary | None = None, position: int = 0) -> np.ndarray:
        self.jobs.append(convert_job(out := self._take(*x.shape), x, rotary, position))
        return out

    def _decode(self, row: Row) -> None:
        heads, length, size = row.queries.shape
        queries, keys, values, out = map(_tensor, (row.queries, row.keys, row.values, row.out))
        sizes, ranges = (heads, len(row.keys), length, size), (row.first_keys, row.last_keys)
        bias = (False, out) if row.bias is None else (True, _tensor(row.bias))
        scale, softcap, smooth = self._scoring
        self.jobs.append(Decode(queries, keys, values, out, *sizes, *ranges, scale, softcap, smooth, *bias))

    def _tiled(self, row: Row) -> None:
        """The encoder's kernel, on the keys that some query sees."""
        (heads, length, size), skipped = row.queries.shape, int(row.first_keys.min())
        seen = row.queries, row.keys[:, skipped:], row.values[:, skipped:]
        queries, keys, values = (x if x.itemsize == 4 else self._converted(x) for x in seen)
        out = row.out if row.out.itemsize == 4 else self._take(*row.out.shape)
        layout = attention.Packed(None, len(keys), keys.shape[1], size, KEYS_PER_BLOCK, Format.FLOAT32, Format.FLOAT32)
        packed = layout._replace(words=self._take(attention.packed_words(layout)))
        no_centre, (scale, softcap, smooth) = np.zeros(len(keys) * size, np.float32), self._scoring
        ranges = row.first_keys - skipped, row.last_keys - skipped
        self.jobs += [
            attention.PackKeys(_heads(keys), _heads(values), no_centre, no_centre, packed),
            attention.Attend(
                _heads(queries), heads, length, scale, *ranges, packed, no_centre, _heads(out), softcap, smooth
            ),
        ]
        if out is not row.out:
            self.jobs.append(convert_job(row.out, out))


def attention_jobs(rows: Sequence[Row], scoring: Scoring, rotary: Rotary | None, arena: Arena) -> list[Job]:
    return [job for row in rows for job in _RowJobs(row, scoring, rotary, arena).jobs]


def scatter_jobs(out: np.ndarray, past: np.ndarray, update: np.ndarray, indices: np.ndarray, axis: int) -> list[Job]:
    """For a contiguous `out`. The others are copied first if their layout needs it."""
    lead, row = (len(out), math.prod(out.shape[1:axis])), math.prod(out.shape[axis + 1 :])

    def job(source: np.ndarray, starts: np.ndarray) -> Job:
        slabs = np.ascontiguousarray(source).reshape(*lead, source.shape[axis], row)
        return scatter_job(out.reshape(*lead, out.shape[axis], row), slabs, starts)

    return [*([] if out is past else [job(past, np.zeros_like(indices))]), job(update, indices)]


class KernelOperators:
    def __init__(self, threads: int) -> None:
        self._team = Team(threads)

    def scatter(self, out: np.ndarray, past: np.ndarray, update: np.ndarray, indices: np.ndarray, axis: int) -> None:
        if out.dtype.hasobject or not out.flags.c_contiguous:  # references must be counted, and strides followed
            ReferenceOperators().scatter(out, past, update, indices, axis)
        else:
            self._run(scatter_jobs(out, past, update, indices, axis))

    def attend(self, rows: Sequence[Row], scoring: Scoring, rotary: Rotary | None) -> None:
        self._run(in_arena(partial(attention_jobs, rows, scoring, rotary)))

    def _run(self, jobs: list[Job]) -> None:
        table = JobTable(jobs)
        table.run(self._team)
        table.jobs = ()  # helpers hold the table a little longer, and must not keep its arrays from being recycled
