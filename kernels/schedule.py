"""The loop that each thread runs over a table of jobs, with no Python between them.

Threads claim tasks from a counter, and move on when all of a job's tasks are done, whoever did them. So any number
of threads finishes the table, from one up, and a thread may join late or never.

    table      a row per job: the kernel's address, the job's address, its number of tasks
    progress   a cancel flag, then per job the tasks claimed and the tasks done, each on its own cache line
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types

from .isa import ISA
from .isa.portable import I32, call
from .native import Floats, Longs, compiled, inline, primitive
from .vector import Emitter

COUNTER = 8  # 64-bit words from one counter to the next
SPINS_BEFORE_YIELD = 2000


@primitive
def _increment(counter: types.Type) -> Emitter:
    return types.int64, lambda b, counter: b.atomic_rmw("add", counter, counter.type.pointee(1), "acq_rel")


@primitive
def _observe(counter: types.Type) -> Emitter:
    return types.int64, lambda b, counter: b.load_atomic(counter, "acquire", 8)


@primitive
def _yield_core() -> Emitter:
    return types.int32, lambda b: call(b, "sched_yield", I32)


@primitive
def _enter_float_mode() -> Emitter:
    return types.int32, lambda b: ISA.set_float_mode(b, None)


@primitive
def _restore_float_mode(mode: types.Type) -> Emitter:
    return types.int32, ISA.set_float_mode


@primitive
def _call_kernel(kernel: types.Type, job: types.Type, task: types.Type, scratch: types.Type) -> Emitter:
    def emit(b: ir.IRBuilder, kernel: ir.Value, *arguments: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        b.call(b.inttoptr(kernel, signature.as_pointer()), arguments)

    return types.void, emit


def progress_words(jobs: int) -> int:
    return (1 + 2 * jobs) * COUNTER


@inline
def _work_on(row: Longs, claimed: Longs, cancelled: Longs, scratch: Floats) -> None:
    done, tasks, spins = claimed + COUNTER, row[2], 0
    while not _observe(cancelled):
        task = _increment(claimed)
        if task >= tasks:
            break
        _call_kernel(row[0], row[1], task, scratch)
        _increment(done)
    while _observe(done) < tasks and not _observe(cancelled):
        spins += 1
        if spins > SPINS_BEFORE_YIELD:
            _yield_core()


def work(table: Longs, first: int, last: int, progress: Longs, scratch: Floats) -> None:
    """Help with jobs `first` up to `last` until they are done or cancelled."""
    # The host may have changed this thread's float mode, and results must not depend on the thread.
    mode = _enter_float_mode()
    for job in range(first, last):
        _work_on(table + 3 * job, progress + (1 + 2 * job) * COUNTER, progress, scratch)
    _restore_float_mode(mode)


@functools.cache
def entry() -> Callable[[int, int, int, int, int], None]:
    """`work`, callable with addresses. ctypes releases the GIL around it."""
    address, integer = ctypes.c_void_p, ctypes.c_int64
    return ctypes.CFUNCTYPE(None, address, integer, integer, address, address)(compiled(work).address)
