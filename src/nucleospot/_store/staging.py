"""Write one element, with spatialdata's own writers, where readers do not look."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata
import zarr
from anndata import AnnData
from scipy import sparse
from spatialdata import SpatialData
from spatialdata._io.format import SpatialDataContainerFormatV01
from upath import UPath

from nucleospot import _keys
from nucleospot._store.counts import write_counts
from nucleospot._store.journal import marker_last
from nucleospot._store.location import is_local, remove
from nucleospot._store.records import Record
from nucleospot._store.tables import replace_counts
from nucleospot._tiling.execute import on_threads
from nucleospot._tiling.progress import graph_progress
from nucleospot._tiling.threads import stream_blocks


def stage(element: Any, name: str, record: Record, target: UPath, zarr_format: int) -> None:
    """Make a store that holds this element alone. The record goes in last, and says that it is whole."""
    remove(target)
    if is_local(target):
        _write(element, name, record, Path(target.path), zarr_format)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, name)
        kind = _write(element, name, record, folder, zarr_format)
        upload(folder, target, marked=f"{kind}/{name}/")


def upload(folder: Path, target: UPath, marked: str = "") -> None:
    """Copy a local store. The group `marked` cannot be opened until all the rest has arrived."""
    files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    for names in marker_last(files, marked):
        target.fs.put([str(folder / name) for name in names], [f"{target.path}/{name}" for name in names])


def _write(element: Any, name: str, record: Record, folder: Path, zarr_format: int) -> str:
    streamed = isinstance(element, AnnData) and (hasattr(element.X, "dask") or sparse.issparse(element.X))
    formats = SpatialDataContainerFormatV01() if zarr_format == 2 else None
    # Workers on other machines would each write to a disk of their own.
    with quiet_spatialdata(), on_threads():
        staged = SpatialData.init_from_elements(
            {name: replace_counts(element, None) if streamed else element}
        )
        with graph_progress(f"Writing {name}"):
            staged.write(folder, consolidate_metadata=False, update_sdata_path=False, sdata_formats=formats)
        ((kind, _, _),) = staged.gen_elements()
        group = zarr.open_group(folder / kind / name, mode="r+", use_consolidated=False)
        if streamed:
            write_counts(group, stream_blocks(element.X, f"Writing {name}"), element.shape, element.X.dtype)
    group.attrs[_keys.RECORD] = record.to_json()
    return kind


@contextmanager
def quiet_spatialdata() -> Iterator[None]:
    """Hide remarks on what we do on purpose."""
    logger = logging.getLogger("spatialdata._logging")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(), anndata.settings.override(allow_write_nullable_strings=True):
            warnings.filterwarnings("ignore", "The table is annotating")  # elements that are staged apart
            warnings.filterwarnings("ignore", "(?is).*zarr.?v2")  # the user's store decides the format
            warnings.filterwarnings("ignore", "zarr v3 autosharding")
            yield
    finally:
        logger.setLevel(level)
