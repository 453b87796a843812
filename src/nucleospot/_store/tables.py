"""Tables whose count matrices are read only when they are needed."""

from typing import Any

import numpy as np
import zarr
from anndata import AnnData
from anndata.experimental import read_elem_lazy
from anndata.io import read_elem, sparse_dataset

_VALUES_PER_BLOCK = 8_000_000
_SMALL_SLOTS = ("obs", "var", "uns", "obsm", "varm", "obsp", "varp")

_stored: dict[str, Any] = {}  # what each lazy matrix reads from, by its Dask name


def read_table(group: zarr.Group, *, lazy: bool) -> AnnData:
    members = dict(group.members())
    slots = {slot: read_elem(members[slot]) for slot in _SMALL_SLOTS if slot in members}
    annotation = slots.get("uns", {}).get("spatialdata_attrs", {})
    if isinstance(annotation.get("region"), np.ndarray):
        annotation["region"] = annotation["region"].tolist()
    read = lazy_matrix if lazy else read_elem
    if "X" in members:
        slots["X"] = read(members["X"])
    if "layers" in members:
        slots["layers"] = {name: read(layer) for name, layer in _members(members["layers"])}
    if isinstance(members.get("raw"), zarr.Group):
        raw = _members(members["raw"])
        slots["raw"] = {name: read(part) if name == "X" else read_elem(part) for name, part in raw}
    return AnnData(**slots)


def _members(group: Any) -> list[tuple[str, Any]]:
    return sorted(group.members(), key=lambda member: member[0])


def lazy_matrix(stored: Any) -> Any:
    chunks = None
    if stored.attrs.get("encoding-type") == "csr_matrix":
        n_rows, n_columns = stored.attrs["shape"]
        rows = _VALUES_PER_BLOCK * n_rows // max(stored["data"].shape[0], 1)
        chunks = (max(min(rows, n_rows), 1), n_columns)
    matrix = read_elem_lazy(stored, chunks=chunks)
    _stored[matrix.name] = stored
    return matrix


def stored_matrix(matrix: Any) -> Any:
    """The zarr array or sparse dataset behind a lazy matrix that is still as we opened it; else the matrix.

    It reads exactly the rows asked for, where Dask reads whole chunks.
    """
    stored = _stored.get(matrix.name, matrix) if hasattr(matrix, "dask") else matrix
    return sparse_dataset(stored) if isinstance(stored, zarr.Group) else stored


def replace_counts(table: AnnData, counts: Any) -> AnnData:
    """A new table with another X, so that the one that a caller holds stays as it is."""
    parts = {slot: dict(getattr(table, slot)) for slot in ("obsm", "varm", "obsp", "varp", "uns")}
    layers = {name: layer for name, layer in table.layers.items() if name is not None}
    return AnnData(counts, obs=table.obs.copy(), var=table.var.copy(), layers=layers, raw=table.raw, **parts)
