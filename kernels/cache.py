"""Numba's disk cache, in a folder named for everything that the machine code depends on.

`cache=True` watches only a function's own file, so a changed helper would leave stale code. Here each folder
holds one version of each kernel, which also lets processes fill it at once: they rename equal files into place.
"""

import contextlib
import functools
import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from numba.core import caching
from numba.core.registry import cpu_target


@functools.cache
def folder() -> Path:
    here = Path(__file__).parent
    target = cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr((target, sys.version, numba.__version__, llvmlite.__version__)).encode())
    for source in sorted([*here.glob("*.py"), *here.glob("isa/*.py")]):
        digest.update(source.read_bytes())
    try:
        root = Path(os.environ.get("MELENC_CACHE") or platformdirs.user_cache_dir("melenc")).expanduser()
    except RuntimeError:  # there is no home folder
        root = Path(os.devnull)
    return root / digest.hexdigest()[:24]


class _Locator(caching._CacheLocator):
    def get_cache_path(self) -> str:
        return str(folder())

    def get_source_stamp(self) -> str:
        return folder().name

    def get_disambiguator(self) -> str:
        return "kernel"


class _Entry(caching.CompileResultCacheImpl):
    def __init__(self, function: Any) -> None:
        self._lineno = function.__code__.co_firstlineno
        self._locator = _Locator()
        self._filename_base = f"{function.__module__}.{function.__name__}"


class KernelCache(caching.FunctionCache):
    """A cache that is only ever an optimisation: a damaged entry is a miss, and a read-only disk is no error."""

    _impl_class = _Entry

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba's own method first registers every NumPy overload, which takes longer than loading all kernels.
        try:
            return self._load_overload(sig, target_context)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)
