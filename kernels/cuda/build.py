"""From a Python function to a GPU's machine code, which needs no GPU, by way of a cache on disk.

A kernel is `def kernel(job)`, and a job is a NamedTuple of numbers. A template makes one for an instruction set
and for the sizes that must be known to the compiler.
"""

import contextlib
import functools
import hashlib
import logging
import re
import subprocess
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, get_type_hints
from unittest import mock

import numba_cuda
from numba import cuda
from numba.cuda import dispatcher, types
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import nvvm

from cuda.pathfinder import find_nvidia_binary_utility

from .. import cache
from .ptx import MAPS_DECLARATION, SHARED_DECLARATION

_log = logging.getLogger("melenc")


class Kernel(NamedTuple):
    isa: ModuleType
    function: Callable[[Any], None]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1
    resident: int = 1
    name: str = ""


def template(make: Callable[..., Kernel]) -> Callable[..., Kernel]:
    @functools.cache
    def instance(isa: ModuleType, *sizes: Any) -> Kernel:
        return make(isa, *sizes)._replace(name=f"{isa.__name__}.{make.__name__}{sizes}")

    return instance


def _numba_type(annotation: Any) -> Any:
    if not issubclass(annotation, tuple):
        return types.float64 if annotation is float else types.int64
    return types.NamedTuple([_numba_type(field) for field in get_type_hints(annotation).values()], annotation)


def to_ptx(kernel: Kernel, architecture: str) -> str:
    """`architecture` is spelt as in "80" or "90a". The entry point is named after the function."""
    signature = types.void(_numba_type(get_type_hints(kernel.function)["job"]))
    number, suffix = re.findall(r"(\d+)(\w?)", architecture)[0]
    target = (*divmod(int(number), 10), *suffix)
    bounds = kernel.threads, kernel.resident
    options = {"cc": target, "device": False, "abi": "numba", "launch_bounds": bounds, "debug": False, "opt": True}
    # For the functions that a kernel calls, numba-cuda ignores `cc` and asks the current GPU, which may not exist.
    gpu = SimpleNamespace(compute_capability=target[:2])
    with global_compiler_lock, mock.patch.object(dispatcher, "get_current_device", lambda: gpu):
        code: str = cuda.compile_ptx(kernel.function, signature, **options)[0]
    entry = re.findall(r"\.entry (\w+)", code)[0]
    code = code.replace(f"{entry}(", f"{entry}({MAPS_DECLARATION},").replace(entry, kernel.function.__name__)
    return code.replace(".address_size 64", f".address_size 64\n{SHARED_DECLARATION}")


def assembler() -> str:
    """ptxas, not nvJitLink, which makes relocatable code and so cannot let warps trade registers."""
    if (path := find_nvidia_binary_utility("ptxas")) is None:
        raise ImportError("ptxas was not found")
    return str(path)


def check_tools() -> None:
    """Raises ImportError if a part of the compiler is missing."""
    assembler()
    if not nvvm.is_available():
        raise ImportError("libNVVM was not found")


def assemble(code: str, architecture: str) -> tuple[bytes, str]:
    """The machine code, and the assembler's report on registers and spills."""
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(code)
        command = [assembler(), "--verbose", f"--gpu-name=sm_{architecture}", str(source), "-o", str(binary)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"ptxas failed: {result.stderr}")
        return binary.read_bytes(), result.stderr


@functools.cache
def _folder() -> Path:
    release = subprocess.run([assembler(), "--version"], capture_output=True).stdout
    digest = hashlib.sha256(release + numba_cuda.__version__.encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return cache.folder() / f"cuda-{digest.hexdigest()[:16]}"


@functools.cache
def _announce() -> None:
    _log.warning("melenc: compiling kernels for this GPU; they are kept in %s", _folder())


def machine_code(kernel: Kernel, architecture: str) -> bytes:
    """An entry is its own checksum and then the code. A damaged one is a miss, and a read-only disk is no error."""
    path = _folder() / hashlib.sha256(f"{kernel.name}{architecture}".encode()).hexdigest()[:24]
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if hashlib.sha256(entry[32:]).digest() == entry[:32]:
            return entry[32:]
    _announce()
    binary, _ = assemble(to_ptx(kernel, architecture), architecture)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(binary).digest() + binary)
        draft.replace(path)
    return binary
