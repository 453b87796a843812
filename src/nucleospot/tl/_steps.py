"""What the cell steps share: the counted slide, and the checks of what came before."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from nucleospot import _keys
from nucleospot._errors import NucleospotError
from nucleospot._slide.layout import Layout, lay_out
from nucleospot._slide.results import Deconvolved, Nuclei, find_deconvolved, find_nuclei, require_unchanged
from nucleospot._store.records import Record, fingerprint, record_of
from nucleospot.tl._cell_table import type_codes

if TYPE_CHECKING:
    from spatialdata import SpatialData


@dataclass(frozen=True)
class Counted:
    """A slide whose cells have been counted, checked against what the count was made from."""

    deconvolved: Deconvolved
    nuclei: Nuclei
    layout: Layout

    @property
    def types(self) -> pd.Index:
        return self.deconvolved.table.var_names

    @property
    def shares(self) -> np.ndarray:
        return self.deconvolved.table.X[self.layout.rows]

    @property
    def cell_counts(self) -> np.ndarray:
        return self.deconvolved.table.layers[_keys.CELL_COUNTS][self.layout.rows]

    def fingerprint(self) -> str:
        return fingerprint(self.shares, self.cell_counts, self.nuclei.fingerprint())


def find_counted(sdata: "SpatialData", key_added: str | None) -> Counted:
    deconvolved, nuclei = find_deconvolved(sdata, key_added), find_nuclei(sdata, key_added)
    counted = deconvolved.record.parameters.get("count_cells")
    if counted is None:
        raise NucleospotError("The cells of each spot have not been counted. Run ns.tl.count_cells() first.")
    now, then = (nuclei.parents, nuclei.fingerprint()), (deconvolved.record.parents, counted["nuclei"])
    require_unchanged(now, then, "nuclei", "ns.tl.count_cells()")
    return Counted(deconvolved, nuclei, lay_out(deconvolved, nuclei, counted["reach"]))


def find_cell_table(
    sdata: "SpatialData",
    slide: Counted,
    key_added: str | None,
    *,
    after: str | None = None,
    whole: bool = True,
) -> tuple[AnnData, Record]:
    """The cell table, if it is current and the step `after` has run on it."""
    name = _keys.element_name(_keys.CELL_TABLE, key_added)
    record = record_of(sdata, name)
    step = "ns.tl.assign_cell_types()"
    if record is None:
        raise NucleospotError(f"The nuclei have no types yet. Run {step} first.")
    now = (slide.fingerprint(), slide.deconvolved.record.fingerprint in record.parents)
    require_unchanged(now, (record.inputs.get("counted"), True), "proportions, cell counts or nuclei", step)
    if whole:
        same_rows = sdata[name].obs_names.equals(slide.nuclei.obs.index)
        same_genes = sdata[name].var_names.equals(slide.deconvolved.var.index)
        require_unchanged(same_rows and same_genes, True, f"cells or genes of {name!r}", step)
    if after and after not in record.parameters:
        raise NucleospotError(f"{name!r} has no expression yet. Run ns.tl.{after}() first.")
    return sdata[name], record


def measured_types(table: AnnData, slide: Counted) -> np.ndarray:
    """The types of the measured cells, and -1 for the rest. They must still add up to what was counted."""
    layout = slide.layout
    types = np.where(layout.spots >= 0, type_codes(table), -1)
    found = np.zeros_like(slide.cell_counts)
    np.add.at(found, (layout.spots[types >= 0], types[types >= 0]), 1)
    same = np.array_equal(found, slide.cell_counts)
    require_unchanged(same, True, "types of measured cells", "ns.tl.assign_cell_types()")
    return types
