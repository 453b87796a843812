"""Run tasks on Dask's threads, or on the active cluster, with a progress bar."""

import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import dask
from dask.callbacks import Callback
from dask.delayed import Delayed

from nucleospot._errors import NucleospotError
from nucleospot._tiling.progress import progress
from nucleospot._tiling.threads import Item, Result, single_threaded

_CONNECT_SECONDS = 10
NO_WORKER_SECONDS = 600.0  # workers may be waiting in a queue


def active_client() -> Any:
    """The distributed client that Dask would use now, or None."""
    if "distributed" not in sys.modules:
        return None
    return getattr(dask.base.get_scheduler(), "__self__", None)


@contextmanager
def on_threads() -> Iterator[None]:
    """Compute in this process, even if a cluster is active."""
    with dask.config.set({"scheduler": "threads"} if active_client() else {}):
        yield


@contextmanager
def on_cluster(address: str | None) -> Iterator[None]:
    """Compute on the scheduler at this address. Without one, nothing changes."""
    if address is None:
        yield
        return
    from distributed import Client

    try:
        client = Client(address, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError) as error:
        raise NucleospotError(
            f"No Dask scheduler answers at {address}: {error} Start one with 'dask scheduler', or leave out "
            "scheduler (--scheduler) to use this machine's cores."
        ) from None
    with client:
        yield


def compute_tasks(tasks: list[Delayed], description: str) -> list[Any]:
    """Compute delayed tasks together, and return their results in order."""
    if client := active_client():
        return _gather(client, client.compute(tasks), description)
    keys = {task.key for task in tasks}
    with (
        single_threaded(),
        progress(description, total=len(tasks)) as bar,
        Callback(posttask=lambda key, *_: bar.update(key in keys)),
    ):
        return list(dask.compute(*tasks))


def map_tasks(function: Callable[[Item], Result], items: Iterable[Item], description: str) -> list[Result]:
    """Call a function on each item as one Dask task, and return the results in order."""
    # One task holds the function, so a model in it travels to each worker once.
    shared = dask.delayed(_Opaque(as_task(function)), pure=False, traverse=False)
    call = dask.delayed(_call, pure=False)
    return compute_tasks(
        [call(shared, dask.delayed(_Opaque(item), pure=False)) for item in items], description
    )


def as_task(function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """The same function, which holds a cluster's worker to one thread of BLAS and torch."""
    return partial(_call_on_worker, function) if active_client() else partial(function)


class _Opaque:
    """Something that Dask should neither search nor hash."""

    def __init__(self, content: Any) -> None:
        self.content, self._token = content, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self._token


def _call(function: _Opaque, item: _Opaque) -> Any:
    return function.content(item.content)


def _call_on_worker(function: Callable[[Item], Result], item: Item) -> Result:
    single_threaded()  # never undone: a worker's threads would restore each other's limits in mid-task
    return function(item)


def _gather(client: Any, futures: list[Any], description: str) -> list[Any]:
    from distributed import KilledWorker, wait

    pending, last_worker = set(futures), time.monotonic()
    try:
        with progress(description, total=len(futures)) as bar:
            while pending:
                with suppress(TimeoutError):
                    wait(pending, timeout=1)
                done = {future for future in pending if future.done()}
                client.gather([future for future in done if future.status != "finished"])  # raises
                bar.update(len(done))
                pending -= done
                if done or client.nthreads():
                    last_worker = time.monotonic()
                elif time.monotonic() - last_worker > NO_WORKER_SECONDS:
                    raise ConnectionError(f"it has had no worker for {NO_WORKER_SECONDS:.0f} s")
        return client.gather(futures)
    except (KilledWorker, CancelledError, OSError) as error:
        raise NucleospotError(
            f"{description} failed on the cluster: {error}. Check that the workers are alive, have "
            "about 2 GB for each thread, and see the store at the same path or URL. Then repeat the command."
        ) from error
