"""How Python functions become machine code.

A kernel is `def kernel(jobs, task, scratch)`. `jobs[0]` is a NamedTuple of pointers and numbers, `task` says which
independent share of it to do, and `scratch` is the calling thread's own memory. Formats and sizes are run-time
values, so one compilation serves every model, length and precision.
"""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Protocol, TypeVar, cast, get_args, get_origin, get_type_hints

import numpy as np
from numba.core import types
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, register_jitable

from . import cache

Function = TypeVar("Function", bound=Callable[..., Any])
Target = TypeVar("Target", covariant=True)

# In a kernel these are pointers. In a job under construction they are the arrays to point at, or None.
Floats = Annotated[Any, types.CPointer(types.float32)]
Halves = Annotated[Any, types.CPointer(types.uint16)]
Ints = Annotated[Any, types.CPointer(types.int32)]
Longs = Annotated[Any, types.CPointer(types.int64)]

# Without Numba's runtime a kernel cannot allocate; with NumPy's error model it cannot raise.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "boundscheck": False}
_log = logging.getLogger("melenc")

# A child forked while another thread compiles would inherit this lock, held for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


class Pointer(Protocol[Target]):
    def __getitem__(self, index: int) -> Target: ...


class Job(Protocol):
    """The arguments of one kernel call."""

    @property
    def tasks(self) -> int:
        """How many independent shares the job has. No result depends on which thread does which."""

    @property
    def scratch_words(self) -> int:
        """How many 32-bit words of scratch one task needs."""


def inline(function: Function) -> Function:
    """Make a function callable from kernels, which absorb its body. It stays callable from Python."""
    return cast(Function, register_jitable(forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic: `typer(*argument types)` returns (result type, emit(builder, *arguments))."""

    def define(_: Any, *args: Any) -> Any:
        result, emit = typer(*args)

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            value = emit(builder, *(builder.extract_value(packed[0], i) for i in range(len(args))))
            return context.get_dummy_value() if result == types.void else value

        return result(types.StarArgTuple.from_types(args)), generate

    define.__name__ = define.__qualname__ = typer.__name__
    define.__doc__ = typer.__doc__
    return cast(Callable[..., Any], intrinsic(define))


@inline
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@inline
def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def _numba_type(annotation: Any) -> types.Type:
    if hasattr(annotation, "__metadata__"):
        return cast(types.Type, annotation.__metadata__[0])
    if get_origin(annotation) is Pointer:
        return types.CPointer(_numba_type(get_args(annotation)[0]))
    if annotation is float:
        return types.float64
    if issubclass(annotation, int):
        return types.int64
    fields = get_type_hints(annotation, include_extras=True).values()
    return types.NamedTuple([_numba_type(field) for field in fields], annotation)


def words_of(job: Any) -> Iterator[int]:
    """A job as its kernel reads it: one 64-bit word per field, nested tuples in line."""
    for field in job:
        if isinstance(field, tuple):
            yield from words_of(field)
        elif isinstance(field, np.ndarray):
            yield field.ctypes.data
        elif isinstance(field, float):
            yield int(np.float64(field).view(np.int64))
        else:
            yield field or 0


@functools.cache
def _announce() -> None:
    _log.warning("melenc: compiling kernels for this CPU; they are kept in %s", cache.folder())


class _AnnouncingCFunc(CFunc):
    def _compile_uncached(self) -> Any:
        _announce()
        return super()._compile_uncached()


@functools.cache
def compiled(function: Callable[..., None]) -> CFunc:
    """`function` as a C function typed by its annotations, from the disk cache if it is there."""
    hints = get_type_hints(function, include_extras=True)
    arguments = [_numba_type(hint) for name, hint in hints.items() if name != "return"]
    native = _AnnouncingCFunc(function, (arguments, types.void), locals={}, options=dict(_OPTIONS))
    native._cache = cache.KernelCache(function)
    native.compile()
    return native


KERNELS: dict[type, Callable[..., None]] = {}


def kernel(function: Function) -> Function:
    """Register a function as the kernel for the type of job that it takes."""
    KERNELS[get_args(get_type_hints(function)["jobs"])[0]] = function
    return function
