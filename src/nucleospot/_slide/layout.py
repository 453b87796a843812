"""Spots and nuclei of all sections on one plane, in micrometres."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import KDTree

from nucleospot import _keys
from nucleospot._core.cells.lattice import Lattice, curve_order, side_by_side, typical_spacing
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide.cells import nucleus_records
from nucleospot._slide.counts import RAW, Counts, find_counts
from nucleospot._slide.spots import Spots, centroids, find_spots, require_spatialdata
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


@dataclass(frozen=True)
class Layout:
    """Where the usable spots and the nuclei lie. Spots come in an order that depends on position alone."""

    lattice: Lattice
    rows: np.ndarray  # each of the lattice's spots in the table
    points: np.ndarray  # the nuclei
    table_rows: np.ndarray  # for each nucleus, the table's row of the spot that holds its centre, or -1
    spots: np.ndarray  # the same in the lattice

    @cached_property
    def measured(self) -> np.ndarray:
        return np.flatnonzero(self.spots >= 0)

    @cached_property
    def weights(self) -> np.ndarray:
        """A spot with few cells is a noisier sample of its surroundings."""
        return np.maximum(np.bincount(self.spots[self.measured], minlength=len(self.rows)), 1.0)

    @cached_property
    def anchors(self) -> np.ndarray:
        """Each nucleus's own or nearest spot in the lattice, or -1 if it is far from all."""
        return np.where(self.spots >= 0, self.spots, self.lattice.anchors(self.points))


def lay_out(deconvolved: Deconvolved, nuclei: Nuclei, reach: dict[str, float]) -> Layout:
    """`reach` is how far from its centre, in micrometres, each section's spots capture."""
    spots, scales = deconvolved.spots, nuclei.microns_per_unit
    cell_sections = pd.Categorical(nuclei.obs[_keys.SECTION], spots.sections.categories).codes
    scale = np.array([scales[name] for name in spots.sections.categories])
    sections = np.concatenate([spots.sections.codes, cell_sections])
    plane = on_one_plane(
        np.concatenate([spots.positions, nuclei.positions]) * scale[sections, None], sections
    )
    centres, points = np.split(plane, [len(spots.positions)])
    placed = in_curve_order(centres, np.isfinite(centres[:, 0]))
    distances, nearest = KDTree(centres[placed]).query(points)
    radii = np.array([reach[name] for name in spots.sections.categories])
    table_rows = np.where(distances <= radii[cell_sections], placed[nearest], -1)
    rows = placed[deconvolved.usable[placed]]
    in_lattice = np.full(len(centres) + 1, -1)
    in_lattice[rows] = np.arange(len(rows))
    # A grid's pitch exceeds its spots' width, and gives the same answer for a lone spot as for many.
    spacing = max(typical_spacing(centres[placed]) or 4 * radii.max(), 1.4 * radii.max())
    lattice = Lattice(centres[rows], spacing, np.isin(rows, table_rows))
    return Layout(lattice, rows, points, table_rows, in_lattice[table_rows])


def require_same_sections(nuclei: Nuclei, spots: Spots) -> None:
    if set(nuclei.microns_per_unit) != set(spots.sections.categories):
        raise NucleospotError(
            f"Nuclei were found in {listing(nuclei.microns_per_unit)}, but the spots are in "
            f"{listing(spots.sections.categories)}. Run ns.im.segment_nuclei() with the table_key of the "
            "other steps, and leave out any section whose image shows no nuclei."
        )


def on_one_plane(positions: np.ndarray, sections: np.ndarray) -> np.ndarray:
    """Move sections, given by their codes, far apart."""
    extents = pd.Series(positions[:, 0]).groupby(sections).agg(["min", "max"]).fillna(0)
    plane = positions.copy()
    plane[:, 0] += side_by_side(extents.to_numpy())[extents.index.get_indexer(sections)]
    return plane


def in_curve_order(positions: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(chosen)
    return rows[curve_order(positions[rows])]
