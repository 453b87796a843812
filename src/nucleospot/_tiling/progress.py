"""Progress bars, which show only for long steps."""

import sys
from typing import Any

from tqdm.dask import TqdmCallback
from tqdm.std import tqdm

_BAR_DELAY_SECONDS = 1.0


def progress(description: str, **options: Any) -> tqdm:
    """A bar that shows only once its step has proved long, and rarely redraws in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10.0
    return tqdm(desc=description, delay=_BAR_DELAY_SECONDS, mininterval=interval, **options)


def graph_progress(description: str) -> TqdmCallback:
    """A bar over every Dask graph that is computed locally inside the block."""
    return TqdmCallback(tqdm_class=lambda **options: progress(description, **options))
