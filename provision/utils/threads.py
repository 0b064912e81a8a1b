"""A thread pool whose tasks are cancelled together."""

import contextvars
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from provision.utils.process import SubprocessGroup, active_groups


class ThreadPool:
    def __init__(self, pool: ThreadPoolExecutor, family: SubprocessGroup) -> None:
        self._pool = pool
        self._family = family

    def submit[**P, T](self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        context = contextvars.copy_context()
        context.run(active_groups.set, (*active_groups.get(), self._family))
        return self._pool.submit(lambda: context.run(work, *args, **kwargs))


@contextmanager
def open_thread_pool(count: int) -> Iterator[ThreadPool]:
    """If the block raises, Ctrl-C included, the workers' subprocesses are killed rather than waited for."""
    pool, family = ThreadPoolExecutor(max(count, 1)), SubprocessGroup()
    try:
        yield ThreadPool(pool, family)
        pool.shutdown()
    except BaseException:
        family.stop()
        pool.shutdown(cancel_futures=True)
        raise
