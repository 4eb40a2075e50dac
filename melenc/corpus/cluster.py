"""The same work, spread over Ray. Workers only stage results: the job's own process commits them."""

import functools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

from ..engine.errors import MelencError
from ..identity import EncoderReference, reopen
from .inputs import Recording
from .results import Recipe
from .worker import Advance, Failed, Outcome, Report, stage_recordings

LOCAL = "local"
RETRIES = 3  # of a task whose worker or node died
MOST_DEFAULT_THREADS = 8
RECORDINGS_PER_GPU_TASK = 32  # so that a GPU's worker has files to decode ahead
TASKS_PER_WORKER = 2  # submitted at a time

_encoder = functools.lru_cache(1)(reopen)  # Ray reuses a worker's process, which then loads the model once


def _stage(
    reference: EncoderReference, recipe: Recipe, recordings: Sequence[Recording], staging: Path
) -> list[Outcome]:
    if not staging.is_dir():
        raise MelencError(f"a worker cannot see {staging.parent}: every node needs the files under the same paths")
    outcomes: list[Outcome] = []
    stage_recordings(_encoder(reference), recipe, recordings, staging, outcomes.append)
    return outcomes


def _start_privately(ray: Any) -> None:
    """Start a Ray that listens on the loopback interface only, and calls nobody. Its options do not reach that far."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")  # for its processes
    with (
        # Without this switch, on Linux too, Ray replaces a loopback address by the machine's own.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with no dashboard or usage statistics, the API server asks three clouds' metadata services where it is.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(LOCAL, include_dashboard=False, logging_level=logging.WARNING)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    import ray

    try:
        if address == LOCAL:
            _start_privately(ray)
        else:
            ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError) as error:
        raise MelencError(f"Ray cannot be reached at {address}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _worker_shape(nodes: Sequence[dict[str, float]], device: str, threads: int | None) -> tuple[int, int, int]:
    """The threads and GPUs of one worker, and how many workers fit. By default a node holds two or one per GPU."""
    gpus = int(device != "cpu")
    usable = [node for node in nodes if node.get("CPU", 0) >= (threads or 1) and node.get("GPU", 0) >= gpus]
    if not usable:
        raise MelencError(f"no node of the Ray cluster has {threads or 1} CPUs" + " and a GPU" * gpus)
    share = min(int(node["CPU"] // (node["GPU"] if gpus else 2)) for node in usable)
    threads = threads or max(1, min(share, MOST_DEFAULT_THREADS))
    return threads, gpus, int(sum(node["GPU"] if gpus else node["CPU"] // threads for node in usable))


def stage_on_ray(
    address: str,
    reference: EncoderReference,
    threads: int | None,
    recipe: Recipe,
    recordings: Sequence[Recording],
    staging: Path,
    report: Report,
    advance: Advance,
) -> None:
    """`stage_recordings` as Ray tasks, reported as they finish. Progress is by whole recordings: no `advance`."""
    with _connected(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        threads, gpus, workers = _worker_shape(nodes, reference.device, threads)
        reference = reference._replace(threads=threads)
        # Without max_calls=0, Ray ends a GPU task's process after each call.
        task = ray.remote(num_cpus=threads, num_gpus=gpus, max_retries=RETRIES, max_calls=0)(_stage)
        size = max(1, min(RECORDINGS_PER_GPU_TASK, len(recordings) // workers)) if gpus else 1
        batches = (recordings[start : start + size] for start in range(0, len(recordings), size))
        running: dict[Any, Sequence[Recording]] = {}
        while True:
            for batch in islice(batches, TASKS_PER_WORKER * workers - len(running)):
                absolute = [one._replace(path=one.path.absolute()) for one in batch]
                running[task.remote(reference, recipe, absolute, staging)] = batch
            if not running:
                return
            [finished], _ = ray.wait(list(running))
            batch = running.pop(finished)
            try:
                outcomes = ray.get(finished)
            except ray.exceptions.RayTaskError as error:
                raise error.cause from error
            except ray.exceptions.RayError as error:
                outcomes = [Failed(one, f"Ray gave up on it: {type(error).__name__}") for one in batch]
            for recording, outcome in zip(batch, outcomes, strict=True):
                report(outcome._replace(recording=recording))
