"""Runs kernel jobs so that a stray write, or a read of memory that nothing wrote, shows."""

import numpy as np

from melenc.engine.cpu.memory import Arena
from melenc.engine.cpu.threads import JobTable, Team

GUARD, SENTINEL = 256, np.float32(-12345.678)


class Harness(Arena):
    """An arena whose arrays start as NaN and each have a guard band on both sides."""

    def __init__(self, threads=2):
        self.threads, self._blocks = threads, []

    def take(self, words):
        block = np.full(words + 2 * GUARD, SENTINEL)
        block[GUARD:-GUARD] = np.nan
        self._blocks.append(block)
        return block[GUARD:-GUARD]

    def release(self, *arrays):
        pass

    def output(self, *shape):
        return self.take(int(np.prod(shape))).reshape(shape)

    def input(self, values):
        """A copy with NaN on both sides."""
        block = np.full(values.size + 2 * GUARD, np.nan, np.float32)
        block[GUARD:-GUARD] = values.ravel()
        return block[GUARD:-GUARD].reshape(values.shape)

    def run(self, jobs):
        for job in jobs:
            team = Team(self.threads)
            scratch = team.scratch(job.scratch_words + GUARD)
            scratch[:, : job.scratch_words], scratch[:, job.scratch_words :] = np.nan, SENTINEL
            JobTable([job]).run(team)
            assert (scratch[:, job.scratch_words :] == SENTINEL).all(), f"{type(job).__name__} overran its scratch"
        for block in self._blocks:
            assert (block[:GUARD] == SENTINEL).all() and (block[-GUARD:] == SENTINEL).all(), "a guard band was written"
