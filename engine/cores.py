"""How many threads this process can keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_threads() -> int:
    """The cores in this process's affinity, or fewer if a cgroup (a container's CPU limit) rations them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *map(math.ceil, _quotas())]))


def _quotas() -> Iterator[float]:
    """The quota, in cores, of this process's cgroup and of each one above it."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers:  # version 2
                root, files = CGROUPS, ["cpu.max"]
            elif "cpu" in controllers.split(","):
                root, files = CGROUPS / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            group = PurePosixPath(name.lstrip("/"))
            for level in group, *group.parents:
                with suppress(OSError):
                    quota, period = " ".join((root / level / file).read_text() for file in files).split()
                    if quota not in ("max", "-1"):
                        yield int(quota) / int(period)
