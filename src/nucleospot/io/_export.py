from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData
from upath import UPath

from nucleospot import _keys, get
from nucleospot._errors import NucleospotError, listing
from nucleospot._store.location import StoreLike, locate, shown
from nucleospot._store.reading import read_store
from nucleospot._store.records import record_of, records_of
from nucleospot.io._files import new_file
from nucleospot.io._formats import write_csv, write_h5ad, write_parquet
from nucleospot.io._geojson import write_geojson
from nucleospot.io._tables import unused

_CELLS = "cells"
_SPOT_LAYERS = {
    _keys.PROPORTIONS: None,
    **{layer: layer for layer in (_keys.RNA_SHARE, _keys.CELL_COUNTS, _keys.UNCERTAINTY)},
}
_TABLE_WRITERS = {".csv": write_csv, ".parquet": write_parquet}
_SUFFIXES = (*_TABLE_WRITERS, ".h5ad", ".geojson")


def export(
    store: StoreLike | SpatialData,
    path: StoreLike,
    *,
    what: str = _CELLS,
    section: str | None = None,
    key_added: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write a result to one file, for a spreadsheet, R, scanpy or QuPath.

    Parameters
    ----------
    store
        A SpatialData with results, or the path or URL of its store.
    path
        The file's path or URL. Its suffix sets the format: ``.csv`` or ``.parquet`` for a table, ``.h5ad``
        for the cells with their counts, ``.geojson`` for their typed outlines in the image's pixels.
    what
        ``"cells"``; or, for a table of spots, ``"proportions"``, ``"rna_share"``, ``"cell_counts"`` or
        ``"uncertainty"``.
    section
        The one section to write. GeoJSON needs it if there are several.
    key_added
        The prefix that the results were given.
    overwrite
        Replace the file if it exists.
    storage_options
        For the file system of the URLs.
    """
    target = locate(path, storage_options)
    suffix = _checked_suffix(target, what)
    with new_file(target, overwrite=overwrite) as file:
        sdata = store if isinstance(store, SpatialData) else read_store(locate(store, storage_options))
        table = _result(sdata, _keys.CELL_TABLE if what == _CELLS else _keys.SPOT_PROPORTIONS, key_added)
        rows = _rows_of(table, section)
        if suffix == ".geojson":
            write_geojson(sdata, table, rows, key_added, file)
        elif suffix == ".h5ad":
            write_h5ad(table, rows, file)
        elif what == _CELLS:
            _TABLE_WRITERS[suffix](_cell_frame(table)[rows], file)
        else:
            values = get.proportions(sdata, layer=_SPOT_LAYERS[what], key_added=key_added)
            _TABLE_WRITERS[suffix](_spot_frame(table, values)[rows], file)


def _checked_suffix(target: UPath, what: str) -> str:
    if what != _CELLS and what not in _SPOT_LAYERS:
        raise NucleospotError(
            f"what (--what) must be one of {listing([_CELLS, *_SPOT_LAYERS])}, not {what!r}."
        )
    suffixes = _SUFFIXES if what == _CELLS else tuple(_TABLE_WRITERS)
    if target.suffix.lower() not in suffixes:
        raise NucleospotError(
            f"{shown(target)} names no format for {what!r}. End its name in one of {listing(suffixes)}."
        )
    return target.suffix.lower()


def _result(sdata: SpatialData, base: str, key_added: str | None) -> AnnData:
    name = _keys.element_name(base, key_added)
    if record_of(sdata, name):
        return sdata[name]
    ours = [name for name in records_of(sdata) if name in sdata.tables]
    fix = "Choose among them with what (--what) and key_added (--key-added)" if ours else "Run it first"
    raise NucleospotError(
        f"There is no result {name!r}. The tables that nucleospot made: {listing(ours)}. {fix}."
    )


def _rows_of(table: AnnData, section: str | None) -> np.ndarray:
    sections = table.obs[_keys.SECTION]
    if section is None:
        return np.ones(table.n_obs, bool)
    if not (rows := (sections == section).to_numpy(bool)).any():
        raise NucleospotError(
            f"There is no section {section!r}. Set section (--section) to one of "
            f"{listing(sections.unique())}."
        )
    return rows


def _described(table: AnnData) -> pd.DataFrame:
    """The table's obs with its positions, and without what only links it to other elements."""
    frame = table.obs.drop(columns=[_keys.REGION, _keys.SPOT_ID], errors="ignore").reset_index(drop=True)
    x, y = np.asarray(table.obsm[_keys.SPATIAL]).T
    return frame.assign(x=x, y=y)


def _cell_frame(table: AnnData) -> pd.DataFrame:
    names = [f"probability_{label}" for label in table.uns[_keys.CELL_TYPES]]
    return _described(table).join(pd.DataFrame(table.obsm[_keys.TYPE_PROBABILITIES], columns=names))


def _spot_frame(table: AnnData, values: pd.DataFrame) -> pd.DataFrame:
    frame, values = _described(table), values.rename(columns=str).reset_index(drop=True)
    frame.insert(0, _keys.SPOT, table.obs_names)
    # A type may be called "x" or "status", and keeps its name.
    return frame.rename(columns=lambda name: unused(name, values.columns)).join(values)
