"""Spots and nuclei of all sections on one plane, in micrometres."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from nucleospot import _keys
from nucleospot._core.cells.lattice import Lattice, curve_order, side_by_side, typical_spacing
from nucleospot._slide.results import Deconvolved, Nuclei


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


def on_one_plane(positions: np.ndarray, sections: np.ndarray) -> np.ndarray:
    """Move sections, given by their codes, far apart."""
    extents = pd.Series(positions[:, 0]).groupby(sections).agg(["min", "max"]).fillna(0)
    plane = positions.copy()
    plane[:, 0] += side_by_side(extents.to_numpy())[extents.index.get_indexer(sections)]
    return plane


def in_curve_order(positions: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(chosen)
    return rows[curve_order(positions[rows])]
