from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nucleospot import _keys
from nucleospot._core.cells.lattice import group_sums
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide.genes import similar_genes
from nucleospot._slide.matrix import open_rows
from nucleospot._store.records import record_of
from nucleospot.tl._cell_table import type_codes
from nucleospot.tl._steps import find_cell_table, find_counted

if TYPE_CHECKING:
    from anndata import AnnData
    from spatialdata import SpatialData

    from nucleospot.tl._expression_model import ExpressionModel

_CELLS_PER_BLOCK = 32_768


def expression(
    sdata: "SpatialData", genes: str | Sequence[str], *, key_added: str | None = None
) -> pd.DataFrame:
    """Each cell's expected counts of some genes, without the sampling noise of ``cell_table.X``.

    Measured cells of a spot sum to that spot. Unassigned cells are NaN. Cells made of bins have their
    own counts. Genes that share a name are summed.

    Parameters
    ----------
    sdata
        After :func:`~nucleospot.tl.decompose`. Its table of spots must still hold the same counts.
    genes
        Names from the slide's ``var_names``.
    key_added
        The prefix that the steps were given.

    Returns
    -------
    Cells x genes, in the order of ``cell_table``.
    """
    names = [genes] if isinstance(genes, str) else list(genes)
    name = _keys.element_name(_keys.CELL_TABLE, key_added)
    record = record_of(sdata, name)
    if record and record.step == "gather_bins":
        table = sdata[name]
        columns, owners = _columns(table.var_names, names)
        values = _own_counts(table, columns)
    else:
        table, values, owners = _expected(sdata, names, key_added)
    return pd.DataFrame(group_sums(values.T, owners, len(names)).T, table.obs_names, names)


def _columns(known: pd.Index, names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The columns of these genes, and for each column the place of its name."""
    if missing := [name for name in names if name not in known]:
        raise NucleospotError(
            f"The slide has no gene {listing(missing)}. Its names look like "
            f"{similar_genes(missing[0], known)}."
        )
    found = [known.get_indexer_for([name]) for name in names]
    owners = np.repeat(np.arange(len(names)), [len(columns) for columns in found])
    return np.concatenate([np.empty(0, np.intp), *found]), owners


def _own_counts(table: "AnnData", columns: np.ndarray) -> np.ndarray:
    source = open_rows(table.X)
    values = np.vstack([source.read(*block)[:, columns].toarray() for block in source.blocks()])
    return np.where(type_codes(table)[:, None] >= 0, values, np.nan).astype(np.float32)


def _expected(
    sdata: "SpatialData", names: list[str], key_added: str | None
) -> tuple["AnnData", np.ndarray, np.ndarray]:
    from nucleospot.tl._expression_model import ExpressionModel, SpotCounts

    slide = find_counted(sdata, key_added)
    table, record = find_cell_table(sdata, slide, key_added, after="decompose", whole=False)
    columns, owners = _columns(slide.deconvolved.var.index, names)
    layout, counts = slide.layout, SpotCounts(slide.deconvolved.counts(), slide.layout.rows)
    stored = table.uns[_keys.EXPRESSION_MODEL]
    model = ExpressionModel.from_uns(stored, layout.lattice, layout.rows, slide.cell_counts).only(columns)
    # The user may have filtered or sorted the table.
    nuclei = pd.Index(slide.nuclei.obs[_keys.CELL_ID]).get_indexer(table.obs[_keys.CELL_ID])
    types, spots = type_codes(table), layout.spots[nuclei]
    values = np.full((table.n_obs, len(columns)), np.nan, np.float32)
    measured = (types >= 0) & (spots >= 0)
    values[measured] = _split(model, counts.columns(columns), columns, spots[measured], types[measured])
    if record.parameters.get("impute", {}).get("method") == "kernel":
        model = model.by_smoothing(counts)
    imputed = np.flatnonzero((types >= 0) & (spots < 0))
    for start in range(0, len(imputed), _CELLS_PER_BLOCK):
        rows = imputed[start : start + _CELLS_PER_BLOCK]
        points, anchors = layout.points[nuclei[rows]], layout.anchors[nuclei[rows]]
        shares = model.profiles(points, anchors, types[rows]).dense(columns)
        values[rows] = shares * model.imputed_depths(points, types[rows])[0][:, None]
    return table, values, owners


def _split(
    model: "ExpressionModel", observed: np.ndarray, columns: np.ndarray, spots: np.ndarray, types: np.ndarray
) -> np.ndarray:
    """The part of its spot's counts that each measured cell expects."""
    mixtures = model.spots
    pair_spots, pair_types = np.nonzero(mixtures.cell_counts)
    rates = model.spot_profiles(pair_spots, pair_types).dense(columns)
    rates *= mixtures.shares[pair_spots, pair_types, None]
    parts = rates / group_sums(rates, pair_spots, len(observed))[pair_spots] * observed[pair_spots]
    pair_of = np.full(mixtures.cell_counts.shape, -1)
    pair_of[pair_spots, pair_types] = np.arange(len(pair_spots))
    pairs = pair_of[spots, types]
    if (pairs < 0).any():
        raise NucleospotError(
            f"Some measured cells' obs[{_keys.CELL_TYPE!r}] was changed to a type that their spot lacks. "
            "Restore it, and keep your own labels in another column."
        )
    return parts[pairs] / mixtures.cell_counts[spots, types, None]
