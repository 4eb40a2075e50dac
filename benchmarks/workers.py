"""Each runner in a process of its own, so that memory, start-up and thread pools are its alone."""

import multiprocessing
import os
import re
import signal
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import platformdirs
from runners import RUNNERS


def folder_for(model: str) -> Path:
    """Where converted models and reference features are kept between runs."""
    folder = platformdirs.user_cache_path("melenc-benchmarks") / re.sub(r"\W+", "-", model)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def peak_bytes(pid: int) -> int:
    """A process's peak resident memory, mapped pages included (Linux)."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def _serve(name: str, model: str, threads: int, pipe: Connection) -> None:
    os.dup2(2, 1)  # converters print; the table owns standard output
    encode = RUNNERS[name].start(model, folder_for(model), threads)
    while True:
        mel = pipe.recv()
        start = time.perf_counter()
        features = encode(mel)
        pipe.send((time.perf_counter() - start, np.asarray(features)))


class Worker:
    """A runner that is stopped between calls, so that its spinning threads take nothing from the next one."""

    def __init__(self, name: str, model: str, threads: int, mel: np.ndarray) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, model, threads, theirs))
        start = time.perf_counter()
        self._process.start()
        theirs.close()
        self.pid = self._process.pid or 0
        self.encode(mel)
        self.first_result = time.perf_counter() - start

    def encode(self, mel: np.ndarray) -> tuple[float, np.ndarray]:
        os.kill(self.pid, signal.SIGCONT)
        self._pipe.send(mel)
        seconds, features = self._pipe.recv()
        os.kill(self.pid, signal.SIGSTOP)
        return seconds, features

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def convert_once(name: str, model: str, threads: int, mel: np.ndarray) -> None:
    """Let a runner convert and compile now, so that what is timed later starts with warm caches."""
    folder = folder_for(model)
    if name.startswith("melenc") or not (folder / f"{name}.ready").exists():
        if not (folder / "calibration.npy").exists():
            np.save(folder / "calibration.npy", mel)
        Worker(name, model, threads, mel).close()
        (folder / f"{name}.ready").touch()
