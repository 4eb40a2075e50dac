"""A cap on memory, for the tests that fuzz a reader."""

import re
import resource
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from melenc import MelencError

ALLOWANCE = 2 << 30


@contextmanager
def memory_cap():
    """A decorator or a block that may allocate ALLOWANCE. Running out fails it, even if a MelencError hides that.

    Only Linux counts mapped memory towards RLIMIT_DATA, so elsewhere there is no cap.
    """
    before, hidden = resource.getrlimit(resource.RLIMIT_DATA), []

    def watched(error, *arguments):
        if isinstance(sys.exception(), MemoryError):
            hidden.append(str(arguments))
        ValueError.__init__(error, *arguments)

    if sys.platform == "linux":
        used = int(re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10
        cap = min(limit for limit in (used + ALLOWANCE, *before) if limit != resource.RLIM_INFINITY)
        resource.setrlimit(resource.RLIMIT_DATA, (cap, before[1]))
    try:
        with mock.patch.object(MelencError, "__init__", watched):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert not hidden, f"a reader ran out of memory: {hidden[0]}"
