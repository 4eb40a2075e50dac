"""Work that other threads do before it is needed, in bounded memory. With no threads, it is done when asked for."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Ahead(Generic[Item]):
    """A generator that starts at once on a thread of its own, and stays `depth` items ahead. It must be closed."""

    def __init__(self, items: Generator[Item, None, None], depth: int) -> None:
        self._items, self._thread = items, ThreadPoolExecutor(1, "melenc-ahead")
        self._coming = deque(self._ask() for _ in range(depth))

    def _ask(self) -> Future[Item | None]:
        return self._thread.submit(lambda: next(self._items, None))

    def __iter__(self) -> Iterator[Item]:
        if not self._coming:
            yield from self._items
            return
        while (item := self._coming.popleft().result()) is not None:
            self._coming.append(self._ask())
            yield item

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._items.close()


def mapped(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map` on several threads. Unlike an executor's, it takes items only as fast as its results are taken."""
    if threads <= 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, "melenc-map") as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
