"""Find the nuclei and the proportions that earlier steps made, and check that they still hold."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from nucleospot import _keys
from nucleospot._core.polygons import centroids
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide.cells import nucleus_records
from nucleospot._slide.counts import RAW, Counts, find_counts
from nucleospot._slide.spots import Spots, find_spots, require_spatialdata
from nucleospot._slide.transforms import apply
from nucleospot._store.records import Record, fingerprint, record_of

if TYPE_CHECKING:
    from spatialdata import SpatialData


@dataclass(frozen=True)
class Nuclei:
    """Every section's nuclei, in the order of their elements."""

    obs: pd.DataFrame  # cell_id, section and source_id
    positions: np.ndarray  # in the spots' own units
    features: np.ndarray
    microns_per_unit: dict[str, float]
    parents: list[str]

    def fingerprint(self) -> str:
        return fingerprint(self.obs[_keys.CELL_ID].to_numpy(), self.positions)


def find_nuclei(sdata: "SpatialData", key_added: str | None) -> Nuclei:
    require_spatialdata(sdata)
    records = nucleus_records(sdata, key_added)
    if not records:
        raise NucleospotError(
            f"There are no nuclei yet{_under(key_added)}. Run ns.im.segment_nuclei() first; its nuclei_key "
            "takes nuclei of your own."
        )
    frames, positions, features, scales = [], [], [], {}
    for name, record in records.items():
        shapes, section = sdata[name], record.parameters["section"]
        scales[section] = record.parameters["microns_per_unit"]
        source = shapes.get(_keys.SOURCE_ID, shapes.index)
        columns = {
            _keys.CELL_ID: shapes.index,
            _keys.SECTION: section,
            _keys.SOURCE_ID: list(map(str, source)),
        }
        frames.append(pd.DataFrame(columns))
        to_microns = np.array(record.parameters[_keys.TO_MICRONS])
        positions.append(apply(to_microns, centroids(shapes)) / scales[section])
        features.append(pd.DataFrame(shapes[record.parameters[_keys.FEATURES]]))
    obs = pd.concat(frames, ignore_index=True).astype({_keys.SECTION: "category", _keys.CELL_ID: np.int64})
    obs.index = obs[_keys.CELL_ID].astype(str).rename(None)
    parents = [record.fingerprint for record in records.values()]
    return Nuclei(obs, np.concatenate(positions), pd.concat(features).to_numpy(np.float32), scales, parents)


@dataclass(frozen=True)
class Deconvolved:
    """The table of proportions, with the spots that it was made from."""

    name: str
    table: AnnData
    record: Record
    spots: Spots

    @property
    def var(self) -> pd.DataFrame:
        """The genes of the counts, which in `.raw` may be more than the table's."""
        table = self.spots.table
        return table.raw.var if self.record.parameters["layer"] == RAW else table.var

    def counts(self) -> Counts:
        counts = find_counts(self.spots.table, layer=self.record.parameters["layer"]).held()
        require_unchanged(counts.fingerprint(), self.record.inputs["counts"], "counts", "ns.tl.deconvolve()")
        return counts

    @cached_property
    def usable(self) -> np.ndarray:
        """Which spots have both proportions and a position."""
        return np.isfinite(self.table.X).all(axis=1) & np.isfinite(self.spots.positions).all(axis=1)


def find_deconvolved(sdata: "SpatialData", key_added: str | None) -> Deconvolved:
    require_spatialdata(sdata)
    name = _keys.element_name(_keys.SPOT_PROPORTIONS, key_added)
    record = record_of(sdata, name)
    if record is None:
        raise NucleospotError(
            f"There are no proportions yet{_under(key_added)}. Run ns.tl.deconvolve() first."
        )
    spots = find_spots(sdata, record.parameters["table_key"])
    require_unchanged(spots.fingerprint(), record.inputs["spots"], "spots", "ns.tl.deconvolve()")
    same_rows = sdata[name].obs_names.equals(spots.table.obs_names)
    require_unchanged(same_rows, True, f"rows of {name!r}", "ns.tl.deconvolve()")
    return Deconvolved(name, sdata[name], record, spots)


def require_unchanged(now: object, then: object, what: str, step: str) -> None:
    if now != then:
        raise NucleospotError(
            f"The {what} have changed since {step} ran. Run it, and the later steps, again."
        )


def _under(key_added: str | None) -> str:
    return f" under the prefix {key_added!r}" if key_added else ""


def require_same_sections(nuclei: Nuclei, spots: Spots) -> None:
    if set(nuclei.microns_per_unit) != set(spots.sections.categories):
        raise NucleospotError(
            f"Nuclei were found in {listing(nuclei.microns_per_unit)}, but the spots are in "
            f"{listing(spots.sections.categories)}. Run ns.im.segment_nuclei() with the table_key of the "
            "other steps, and leave out any section whose image shows no nuclei."
        )
