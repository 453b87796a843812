"""The cell table: make it, and write and read its types."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from nucleospot import _keys
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide.cells import link_to_outlines
from nucleospot._slide.palette import type_colours
from nucleospot._slide.results import Nuclei
from nucleospot._store.records import Record, deliver_table

if TYPE_CHECKING:
    from spatialdata import SpatialData

ORIGINS = [_keys.MEASURED, _keys.IMPUTED, _keys.UNASSIGNED]


def new_cell_table(nuclei: Nuclei, var: pd.DataFrame, types: pd.Index) -> AnnData:
    """A row for each nucleus, with no type and no counts."""
    n = len(nuclei.obs)
    table = AnnData(
        sparse.csr_matrix((n, len(var)), dtype=np.int32),
        obs=nuclei.obs.copy(),
        var=var.copy(),
        obsm={_keys.SPATIAL: nuclei.positions.copy()},
        uns={_keys.CELL_TYPES: types.to_numpy(object)},
    )
    set_types(table, np.full(n, -1), np.zeros((n, len(types)), np.float32), np.zeros(n, bool))
    return table


def set_types(table: AnnData, types: np.ndarray, probabilities: np.ndarray, measured: np.ndarray) -> None:
    """Write each cell's type, given by its code. A code of -1 leaves it unassigned."""
    names = np.array([*table.uns[_keys.CELL_TYPES], _keys.UNASSIGNED], object)
    categories = pd.unique(names)
    codes = pd.Index(categories).get_indexer(names)[types]
    table.obs[_keys.CELL_TYPE] = pd.Categorical.from_codes(codes, categories).remove_unused_categories()
    colours, present = type_colours(names), table.obs[_keys.CELL_TYPE].cat.categories
    table.uns[_keys.CELL_TYPE_COLORS] = np.array([colours[name] for name in present], object)
    chosen = probabilities[np.arange(len(types)), types]
    table.obs[_keys.CONFIDENCE] = np.where(types >= 0, chosen, 0).astype(np.float32)
    origins = np.where(types < 0, 2, np.where(measured, 0, 1))
    table.obs[_keys.ORIGIN] = pd.Categorical.from_codes(origins, ORIGINS).remove_unused_categories()
    table.obsm[_keys.TYPE_PROBABILITIES] = probabilities.astype(np.float32)


def type_codes(table: AnnData) -> np.ndarray:
    """The inverse of `set_types`."""
    assigned = (table.obs[_keys.ORIGIN] != _keys.UNASSIGNED).to_numpy()
    codes = pd.Index(table.uns[_keys.CELL_TYPES]).get_indexer(table.obs[_keys.CELL_TYPE].astype(object))
    if (codes[assigned] < 0).any():
        raise NucleospotError(
            f"The labels in obs[{_keys.CELL_TYPE!r}] were changed, and the model knows only "
            f"{listing(table.uns[_keys.CELL_TYPES])}. Restore them, and keep your own in another column."
        )
    return np.where(assigned, codes, -1).astype(np.int64)


def deliver_cell_table(
    sdata: "SpatialData", table: AnnData, record: Record, key_added: str | None, inplace: bool
) -> AnnData | None:
    link_to_outlines(sdata, table, key_added)
    return deliver_table(sdata, _keys.element_name(_keys.CELL_TABLE, key_added), table, record, inplace)
