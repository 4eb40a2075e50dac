"""log10 of the mel power of a run of samples."""

import math
from types import ModuleType
from typing import NamedTuple

from numba import cuda
from numba.cuda.types import float32, float64

from . import ptx
from .build import Kernel, template

FRAMES, THREADS = 8, 256  # in a block


class Spectrum(NamedTuple):
    samples: int
    frames: int
    filters: int  # float32 (bins, n_mels)
    n_mels: int
    floor: float
    out: int  # float32 (n_mels, frames)


@template
def spectrum(isa: ModuleType, size: int, hop: int) -> Kernel:
    """A thread finds one bin by Goertzel's recurrence, in float64 so that a loud bin cannot drown a quiet one."""
    bins = size // 2 + 1

    def spectrum(job: Spectrum) -> None:
        windowed, power = cuda.shared.array((size, FRAMES), float64), cuda.shared.array((bins, FRAMES), float32)
        last, before = cuda.local.array(FRAMES, float64), cuda.local.array(FRAMES, float64)
        thread, first = ptx.thread_index(), ptx.block_index() * FRAMES
        isa.follow_predecessor()
        for at in range(thread, size, THREADS):
            hann = 0.5 - 0.5 * math.cos(at * (2 * math.pi / size))
            for frame in range(FRAMES):
                start = min(first + frame, job.frames - 1) * hop
                windowed[at, frame] = hann * ptx.load_float(job.samples + 4 * (start + at))
        ptx.sync_block()
        for frequency in range(thread, bins, THREADS):
            cosine, sine = math.cos(frequency * (2 * math.pi / size)), math.sin(frequency * (2 * math.pi / size))
            for frame in range(FRAMES):
                last[frame] = before[frame] = 0
            for at in range(size):
                for frame in range(FRAMES):
                    following = 2 * cosine * last[frame] + (windowed[at, frame] - before[frame])
                    last[frame], before[frame] = following, last[frame]
            for frame in range(FRAMES):
                real, imaginary = last[frame] - cosine * before[frame], sine * before[frame]
                power[frequency, frame] = real * real + imaginary * imaginary
        ptx.sync_block()
        for index in range(thread, job.n_mels * FRAMES, THREADS):
            (mel, frame), total = ptx.divide(index, FRAMES), float32(0)
            for frequency in range(bins):
                total += power[frequency, frame] * ptx.load_float(job.filters + 4 * (frequency * job.n_mels + mel))
            if first + frame < job.frames:
                floored = float32(job.floor) if total < job.floor else total
                ptx.store_float(job.out + 4 * (mel * job.frames + first + frame), math.log10(floored))

    return Kernel(isa, spectrum, THREADS)
