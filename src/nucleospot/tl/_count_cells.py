from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from nucleospot import _keys
from nucleospot._core.cells.rounding import balanced_counts, largest_remainders
from nucleospot._errors import NucleospotError, require_one_of
from nucleospot._slide import measures
from nucleospot._slide.layout import Layout, lay_out
from nucleospot._slide.results import Deconvolved, find_deconvolved, find_nuclei, require_same_sections
from nucleospot._store.records import deliver_table

if TYPE_CHECKING:
    from spatialdata import SpatialData

MAX_NUCLEI_PER_SPOT = 5_000


def count_cells(
    sdata: "SpatialData",
    *,
    method: Literal["balanced", "spotiphy"] = "balanced",
    spot_diameter: float | None = None,
    key_added: str | None = None,
    inplace: bool = True,
) -> AnnData | None:
    """Count each spot's nuclei, and turn its proportions into whole numbers of cells.

    A nucleus belongs to the spot that holds its centre. Adds ``layers["cell_counts"]`` and
    ``obs["n_nuclei"]`` to ``spot_proportions``. A spot without nuclei gets the status ``"no_nuclei"``.

    Parameters
    ----------
    sdata
        After :func:`~nucleospot.im.segment_nuclei` and :func:`~nucleospot.tl.deconvolve`.
    method
        ``"balanced"`` rounds so that each type also keeps its total, in every region and over the slide.
        ``"spotiphy"`` rounds each spot alone, as that paper does, which loses rare types.
    spot_diameter
        In micrometres. By default the saved one, Visium's, or that of the spots' shapes.
    key_added
        The prefix that the earlier steps were given.
    inplace
        If false, return the table and leave ``sdata`` as it is.
    """
    require_one_of("method", method, ["balanced", "spotiphy"])
    deconvolved, nuclei = find_deconvolved(sdata, key_added), find_nuclei(sdata, key_added)
    require_same_sections(nuclei, deconvolved.spots)
    reach = {
        section: measures.spot_reach(
            sdata, section, measures.spot_diameter(sdata, deconvolved.spots, section, scale, spot_diameter)
        )
        for section, scale in nuclei.microns_per_unit.items()
    }
    layout = lay_out(deconvolved, nuclei, reach)
    table = deconvolved.table.copy()
    n_nuclei = np.bincount(layout.table_rows[layout.table_rows >= 0], minlength=table.n_obs)
    _require_plausible(layout, n_nuclei)
    table.layers[_keys.CELL_COUNTS] = _whole_numbers(table.X, n_nuclei, layout, method)
    table.obs[_keys.N_NUCLEI] = n_nuclei.astype(np.int32)
    table.obs[_keys.STATUS] = _status(deconvolved, n_nuclei)
    record = deconvolved.record.extended(
        "count_cells", method=method, reach=reach, nuclei=nuclei.fingerprint()
    )
    return deliver_table(sdata, deconvolved.name, table, replace(record, parents=nuclei.parents), inplace)


def _require_plausible(layout: Layout, n_nuclei: np.ndarray) -> None:
    check = "Check the image, microns_per_pixel (--microns-per-pixel) and spot_diameter (--spot-diameter)."
    if not len(layout.measured):
        raise NucleospotError(
            f"None of the {len(layout.points):,} nuclei lies in a spot with counts. {check}"
        )
    if n_nuclei.max() > MAX_NUCLEI_PER_SPOT:
        raise NucleospotError(
            f"One spot holds {n_nuclei.max():,} nuclei, and the limit is {MAX_NUCLEI_PER_SPOT:,}. {check}"
        )


def _whole_numbers(shares: np.ndarray, n_nuclei: np.ndarray, layout: Layout, method: str) -> np.ndarray:
    totals, expected = n_nuclei[layout.rows], shares[layout.rows].astype(np.float64)
    expected *= (totals / expected.sum(axis=1))[:, None]
    counts = np.zeros(shares.shape, np.int32)
    if method == "spotiphy":
        counts[layout.rows] = largest_remainders(expected, totals)
    else:
        counts[layout.rows] = balanced_counts(
            expected, totals, layout.lattice.positions, layout.lattice.pieces
        )
    return counts


def _status(deconvolved: Deconvolved, n_nuclei: np.ndarray) -> pd.Categorical:
    status = deconvolved.table.obs[_keys.STATUS].to_numpy(object, copy=True)
    solved = np.isfinite(deconvolved.table.X).all(axis=1)
    status[solved] = _keys.STATUS_OK
    status[solved & (n_nuclei == 0)] = _keys.STATUS_NO_NUCLEI
    status[solved & ~deconvolved.usable] = _keys.STATUS_NO_POSITION
    return pd.Categorical(status)
