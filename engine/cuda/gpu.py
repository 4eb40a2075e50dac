"""The process's GPU, through the driver's API: its streams, its kernels, and who may use it when."""

import contextlib
import ctypes
import functools
import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from ...kernels.cuda import build
from ...kernels.cuda.build import Kernel
from ...kernels.cuda.ptx import MAPS_BYTES
from ...kernels.native import words_of
from ..errors import MelencError

OLDEST_DRIVER, OLDEST_GPU = 13_000, (8, 0)
MOST_JOB_WORDS = 32


class OutOfMemory(MelencError):
    pass


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned, after its status."""
    if result[0]:
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemory("the GPU has too little free memory for this model and input")
        raise MelencError(f"the GPU's driver failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    job: tuple[Any, ...]
    maps: bytes = b""


def _start_driver() -> None:
    try:
        version = check(driver.cuDriverGetVersion())
    except RuntimeError as error:  # its library cannot be loaded
        raise MelencError("device='cuda' needs an NVIDIA GPU, and no NVIDIA driver is installed") from error
    if version < OLDEST_DRIVER:
        release = f"{version // 1000}.{version % 1000 // 10}"
        raise MelencError(f"the NVIDIA driver is too old: it has CUDA {release}, and 13.0 (release 580) is needed")
    if status := driver.cuInit(0)[0]:
        raise MelencError(f"device='cuda' found no usable GPU: the driver says {status.name}")


class Gpu:
    """The first visible GPU. Encoders run on one stream; transfers and mels overlap them on streams of their own."""

    def __init__(self) -> None:
        _start_driver()
        self._device, self._process = check(driver.cuDeviceGet(0)), os.getpid()
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < OLDEST_GPU:
            raise MelencError("the GPU is too old: its compute capability is {}.{}, not 8.0".format(*self.capability))
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self._context = check(driver.cuDevicePrimaryCtxRetain(self._device))  # the one that other libraries use
        self._lock = threading.Lock()
        self._chores: list[Callable[[], None]] = []
        self._functions: dict[Kernel, tuple[Any, Any]] = {}
        self._clusters: dict[Kernel, int] = {}
        with self.turn():
            flag = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream, self.uploads, self.downloads = (check(driver.cuStreamCreate(flag)) for _ in range(3))
            highest = driver.cuCtxGetStreamPriorityRange()[2]
            self.urgent = check(driver.cuStreamCreateWithPriority(flag, highest))
            self._order = self.event()
        # The driver copies a launch's parameters from here: the tile maps, then the job's words.
        self._parameters = ctypes.create_string_buffer(MAPS_BYTES + 8 * MOST_JOB_WORDS)
        self._pointers = ctypes.addressof(self._parameters) + np.r_[0, MAPS_BYTES : len(self._parameters) : 8]

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(driver.cuDeviceGetAttribute(attribute, self._device)))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """One thread at a time queues work. The methods below and all allocations need a turn."""
        if os.getpid() != self._process:
            raise MelencError("CUDA cannot be used in a forked process: start it with the 'spawn' method")
        with self._lock:
            check(driver.cuCtxPushCurrent(self._context))
            try:
                self.do_chores()
                yield
            finally:
                driver.cuCtxPopCurrent()

    def do_chores(self) -> None:
        while self._chores:
            self._chores.pop()()

    def release_with(self, owner: object, release: Callable[[], None], *, promptly: bool = True) -> None:
        """Call `release` in a turn once `owner` is gone. The collector can strike in mid-turn, so it cannot wait."""

        def queue() -> None:
            self._chores.append(release)
            if promptly and not self._lock.locked() and os.getpid() == self._process:
                with self.turn():
                    pass

        weakref.finalize(owner, queue).atexit = False

    def event(self) -> Any:
        return check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def order(self, first: Any, then: Any) -> None:
        """Make one stream wait for what another holds now."""
        check(driver.cuEventRecord(self._order, first))
        check(driver.cuStreamWaitEvent(then, self._order, 0))

    def wait_for_every_stream(self) -> None:
        """Make later kernels wait for all that any library has queued on this GPU."""
        check(driver.cuCtxRecordEvent(self._context, self._order))
        check(driver.cuStreamWaitEvent(self.stream, self._order, 0))

    def _loaded(self, kernel: Kernel) -> tuple[Any, Any]:
        if kernel not in self._functions:
            architecture = "{}{}".format(*self.capability) + kernel.isa.SUFFIX
            module = check(driver.cuModuleLoadData(build.machine_code(kernel, architecture)))
            function = check(driver.cuModuleGetFunction(module, kernel.function.__name__.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
            self._functions[kernel] = function, _launch_config(kernel)
        return self._functions[kernel]

    def clusters_at_once(self, kernel: Kernel) -> int:
        if kernel not in self._clusters:
            function, config = self._loaded(kernel)
            config.gridDimX = kernel.cluster
            self._clusters[kernel] = int(check(driver.cuOccupancyMaxActiveClusters(function, config)))
        return self._clusters[kernel]

    def launch(self, kernel: Kernel, blocks: int, job: tuple[Any, ...], maps: bytes = b"", stream: Any = None) -> None:
        function, config = self._loaded(kernel)
        config.gridDimX, config.hStream, words = blocks, stream or self.stream, tuple(words_of(job))
        struct.pack_into(f"{MAPS_BYTES}s{len(words)}q", self._parameters, 0, maps, *words)
        check(driver.cuLaunchKernelEx(config, function, self._pointers.ctypes.data, 0))

    def record(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """The launches as one CUDA graph, and a function that queues it."""
        for launch in launches:
            self._loaded(launch.kernel)  # nothing may be loaded during a capture
        check(driver.cuStreamBeginCapture(self.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for launch in launches:
                self.launch(*launch)
        finally:
            graph = check(driver.cuStreamEndCapture(self.stream))
        try:
            executable = check(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

        def replay() -> None:
            check(driver.cuGraphLaunch(executable, self.stream))

        self.release_with(replay, functools.partial(driver.cuGraphExecDestroy, executable))
        return replay


def _launch_config(kernel: Kernel) -> Any:
    early, cluster, names = driver.CUlaunchAttribute(), driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
    early.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    cluster.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = kernel.cluster, 1, 1
    config, attributes = driver.CUlaunchConfig(), [early] * kernel.isa.STARTS_EARLY + [cluster] * (kernel.cluster > 1)
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.sharedMemBytes = kernel.threads, kernel.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


_opening, _open = threading.Lock(), functools.cache(Gpu)


def the_gpu() -> Gpu:
    with _opening:
        return _open()
