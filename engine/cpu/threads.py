"""The engine's own threads, and the tables of jobs that they run.

Numba's thread pools abort on concurrent calls or after a fork. These threads only ever help: the caller works too,
and finishes the table alone if they are busy elsewhere or, after a fork, gone.
"""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ...kernels import schedule
from ...kernels.memory import LINE
from ...kernels.native import KERNELS, Job, compiled, round_up, words_of
from .memory import aligned

JOBS_BETWEEN_SIGNALS = 12  # the caller returns to Python this often, so that Ctrl-C is prompt


class _Helpers:
    """Threads that sleep on a queue when there is nothing to do."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._count = 0

    def start(self, calls: Sequence[Callable[[], None]]) -> None:
        with suppress(RuntimeError):  # a container may allow no more threads, and an exiting Python allows none
            while self._count < len(calls):
                threading.Thread(target=self._serve, name="melenc", daemon=True).start()
                self._count += 1
        for call in calls[: self._count]:
            self._calls.put(call)

    def _serve(self) -> None:
        while True:
            self._calls.get()()


_helpers = _Helpers()
os.register_at_fork(after_in_child=_helpers.reset)


class Team:
    """A number of threads and their scratch memory. It runs one table at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._scratch = np.empty((threads, 0), np.float32)

    def scratch(self, words: int) -> np.ndarray:
        if words > self._scratch.shape[1]:
            self._scratch = aligned(self.threads * round_up(words, LINE)).reshape(self.threads, -1)
        return self._scratch


class JobTable:
    """Jobs to run one after another, each shared among a team. It keeps their arrays alive."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self._entry = schedule.entry()
        self._arguments = [np.fromiter(words_of(job), np.int64) for job in jobs]
        rows = [
            (compiled(KERNELS[type(job)]).address, arguments.ctypes.data, job.tasks)
            for job, arguments in zip(jobs, self._arguments, strict=True)
        ]
        self._table = np.array(rows, np.int64)
        self._most_tasks = max(tasks for *_, tasks in rows)
        self._scratch_words = max(job.scratch_words for job in jobs)

    def run(self, team: Team, after_job: Callable[[Job], None] | None = None) -> None:
        """Run every job. If this raises, helpers may still be writing: give up the team and the jobs' outputs."""
        count, stride = len(self.jobs), 1 if after_job else JOBS_BETWEEN_SIGNALS
        progress = np.zeros(schedule.progress_words(count), np.int64)
        own, *others = team.scratch(self._scratch_words)[: max(1, self._most_tasks)]
        try:
            _helpers.start([partial(self._work, 0, count, progress, scratch) for scratch in others])
            for first in range(0, count, stride):
                self._work(first, min(count, first + stride), progress, own)
                if after_job:
                    after_job(self.jobs[first])
        finally:
            progress[0] = 1

    def _work(self, first: int, last: int, progress: np.ndarray, scratch: np.ndarray) -> None:
        self._entry(self._table.ctypes.data, first, last, progress.ctypes.data, scratch.ctypes.data)
