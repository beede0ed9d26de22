"""Running an iterator ahead of its consumer."""

from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_DONE: Any = object()


def prefetched(items: Iterable[T], ahead: int = 2) -> Generator[T, None, None]:
    """The same items and errors, made on another thread up to `ahead` items early, from now."""
    iterator = iter(items)
    pool = ThreadPoolExecutor(1, "pdiff-prefetch")
    pending = [pool.submit(next, iterator, _DONE) for _ in range(ahead)]

    def results() -> Generator[T, None, None]:
        try:
            while (item := pending.pop(0).result()) is not _DONE:
                pending.append(pool.submit(next, iterator, _DONE))
                yield item
        finally:
            pool.shutdown(cancel_futures=True)

    return results()
