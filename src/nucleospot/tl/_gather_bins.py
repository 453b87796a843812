from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely
from anndata import AnnData
from scipy import sparse

from nucleospot import _keys
from nucleospot._core.cells.likelihood import type_probabilities
from nucleospot._core.cells.rounding import balanced_types
from nucleospot._core.seed import Seed
from nucleospot._errors import NucleospotError
from nucleospot._slide.cells import nucleus_records, outline_regions
from nucleospot._slide.counts import Counts, find_counts
from nucleospot._slide.reference import ReferenceLike
from nucleospot._slide.results import Nuclei, find_nuclei, require_same_sections
from nucleospot._slide.spots import Spots, find_spots
from nucleospot._slide.transforms import apply
from nucleospot._store.records import Record, record_of, require_free
from nucleospot._store.tables import replace_counts
from nucleospot._tiling.progress import progress
from nucleospot.tl._cell_table import deliver_cell_table, new_cell_table, set_types
from nucleospot.tl._deconvolve_plan import DeconvolutionOptions, plan_deconvolution

if TYPE_CHECKING:
    from spatialdata import SpatialData

LARGEST_BIN = 10.0  # micrometres; anything wider is a spot that holds several cells
_BINS_AT_ONCE = 500_000


def gather_bins(
    sdata: "SpatialData",
    reference: ReferenceLike,
    *,
    cell_type_key: str | None = None,
    method: str = DeconvolutionOptions.method,
    table_key: str | None = None,
    layer: str | None = None,
    reference_layer: str | None = None,
    device: str = "cpu",
    key_added: str | None = None,
    inplace: bool = True,
    rng: Seed = 0,
) -> AnnData | None:
    """For Visium HD: give each bin to the cell that covers its centre, and then type the cells.

    Adds ``cell_table``. ``X`` is the sum of a cell's bins, and ``obs["n_bins"]`` their number. A cell with
    no counts is ``"unassigned"``. Bins outside every cell stay in the user's table only.

    Parameters
    ----------
    sdata
        After :func:`~nucleospot.im.segment_nuclei` and :func:`~nucleospot.im.expand_nuclei`.
    reference, cell_type_key, method, table_key, layer, reference_layer, device, rng
        As for :func:`deconvolve`, which is run on the cells.
    key_added
        The prefix that the earlier steps were given.
    inplace
        If false, return the table and leave ``sdata`` as it is.
    """
    nuclei = find_nuclei(sdata, key_added)
    records = nucleus_records(sdata, key_added)
    outlines = outline_regions(sdata, key_added)
    if records.keys() & set(outlines.values()):
        raise NucleospotError(
            "Bins are gathered into cells, which have no outlines yet. Run ns.im.expand_nuclei()."
        )
    require_free(sdata, [_keys.element_name(_keys.CELL_TABLE, key_added)] if inplace else [])
    bins = find_spots(sdata, table_key or next(iter(records.values())).parameters["table_key"])
    require_same_sections(nuclei, bins)
    counts, owners = find_counts(bins.table, layer=layer), _owners(sdata, bins, nuclei, outlines)
    gathered = _sum_bins(counts, owners, len(nuclei.obs))
    if not gathered.nnz:
        raise NucleospotError(
            "No bin with counts lies in a cell. Check that the bins lie on the image's tissue."
        )
    cells = AnnData(
        gathered,
        nuclei.obs[[_keys.SECTION]].copy(),
        counts.var.copy(),
        obsm={_keys.SPATIAL: nuclei.positions},
    )
    options = DeconvolutionOptions(
        cell_type_key, method, layer="X", reference_layer=reference_layer, device=device, rng=rng
    )
    plan = plan_deconvolution(cells, reference, options, inplace=False)
    table = _typed(nuclei, cells, plan.execute())
    table.obs[_keys.N_BINS] = np.bincount(owners[owners >= 0], minlength=table.n_obs).astype(np.int32)
    parameters = plan.record.parameters | {"table_key": bins.table_key, "layer": counts.slot}
    inputs = {
        "spots": bins.fingerprint(),
        "counts": counts.fingerprint(),
        "reference": plan.reference.fingerprint(),
    }
    parents = nuclei.parents + [
        record.fingerprint for name in outlines.values() if (record := record_of(sdata, name))
    ]
    return deliver_cell_table(
        sdata, table, Record("gather_bins", parameters, inputs, parents), key_added, inplace
    )


def _owners(sdata: "SpatialData", bins: Spots, nuclei: Nuclei, outlines: dict[str, str]) -> np.ndarray:
    """For each bin, the row of the cell that covers its centre, or -1."""
    owners = np.full(len(bins.positions), -1)
    ids = pd.Index(nuclei.obs[_keys.CELL_ID])
    for section, name in outlines.items():
        record = record_of(sdata, name)
        assert record is not None
        from_microns = np.linalg.inv(record.parameters[_keys.TO_MICRONS])
        tree, cells = shapely.STRtree(sdata[name].geometry.array), ids.get_indexer(sdata[name].index)
        placed = np.flatnonzero((bins.sections == section) & np.isfinite(bins.positions[:, 0]))
        for rows in progress(
            "Gathering bins", iterable=np.array_split(placed, 1 + len(placed) // _BINS_AT_ONCE)
        ):
            xy = apply(from_microns, bins.positions[rows] * nuclei.microns_per_unit[section])
            near, polygons = tree.query(shapely.points(xy))
            inside = shapely.intersects_xy(tree.geometries[polygons], *xy[near].T)
            # A bin on the border of two cells goes to the later one, whatever the tree's order.
            np.maximum.at(owners, rows[near[inside]], cells[polygons[inside]])
    return owners


def _sum_bins(counts: Counts, owners: np.ndarray, n_cells: int) -> sparse.csr_matrix:
    parts, cells = [], []
    for start, stop in counts.blocks():
        bins = np.flatnonzero(owners[start:stop] >= 0)
        own, rows = np.unique(owners[start:stop][bins], return_inverse=True)
        block = counts.rows(start, stop)
        parts.append(_summing(rows, bins, (len(own), stop - start), block.dtype) @ block)
        cells.append(own)
    stacked, rows = sparse.vstack(parts, format="csr"), np.concatenate(cells)
    del parts
    total = _summing(rows, np.arange(len(rows)), (n_cells, len(rows)), stacked.dtype) @ stacked
    total.data = np.rint(total.data).astype(np.int32) if total.dtype.kind == "f" else total.data
    total.eliminate_zeros()
    total.sort_indices()
    return total


def _summing(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int], dtype: np.dtype
) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(rows), dtype), (rows, columns)), shape)


def _typed(nuclei: Nuclei, cells: AnnData, mixtures: Any) -> AnnData:
    table = replace_counts(new_cell_table(nuclei, cells.var, mixtures.var_names), cells.X)
    known = np.isfinite(mixtures.X).all(axis=1)
    probabilities, types = np.zeros(mixtures.shape, np.float32), np.full(table.n_obs, -1)
    probabilities[known] = type_probabilities(mixtures.layers[_keys.RNA_SHARE][known])
    sections = nuclei.obs[_keys.SECTION].cat.codes.to_numpy()[known]
    types[known] = balanced_types(probabilities[known], nuclei.positions[known], sections)
    set_types(table, types, probabilities, known)
    table.obs[_keys.SPOT] = pd.Categorical.from_codes(np.full(table.n_obs, -1), np.empty(0, object))
    return table
