"""This process's threads: how many there are, what each may use, and work on them in order."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import Any, TypeVar

import dask
from dask.system import CPU_COUNT
from threadpoolctl import ThreadpoolController

from nucleospot._tiling.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")


_MOST_BLOCKS_AT_ONCE = 8


@cache
def _thread_pools(n_loaded_modules: int) -> ThreadpoolController:
    # Searching for the pools takes milliseconds, and only an import can add one.
    return ThreadpoolController()


def single_threaded() -> ExitStack:
    """Hold BLAS, OpenMP and torch to one thread, from this call to the end of its `with` block.

    Dask supplies the parallelism, and sums are then taken in one order on every machine size.
    """
    stack = ExitStack()
    if torch := sys.modules.get("torch"):
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
    stack.enter_context(_thread_pools(len(sys.modules)).limit(limits=1))
    return stack


def local_threads() -> int:
    return dask.config.get("num_workers", None) or CPU_COUNT


def map_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Results in order, from this process's threads. Only a few are computed before they are taken."""
    n_threads = min(local_threads(), _MOST_BLOCKS_AT_ONCE)
    running: deque[Future] = deque()
    with single_threaded(), ThreadPoolExecutor(n_threads) as pool:
        try:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) > n_threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def stream_blocks(array: Any, description: str) -> Iterable[Any]:
    """The blocks of a Dask array in order, a few at a time. Any other array is one block."""
    if not hasattr(array, "dask"):
        return [array]
    blocks = array.to_delayed().ravel().tolist()
    computed = map_threads(lambda block: block.compute(scheduler="synchronous", callbacks=()), blocks)
    return progress(description, iterable=computed, total=len(blocks))
