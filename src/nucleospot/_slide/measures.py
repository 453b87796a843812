"""Micrometres: what the user gave, what the store saved, or what a Visium array implies."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from nucleospot import _keys
from nucleospot._errors import NucleospotError, with_flag

if TYPE_CHECKING:
    from spatialdata import SpatialData

    from nucleospot._slide.spots import Spots

_VISIUM_PITCH = 100.0
VISIUM_DIAMETER = 55.0
_VISIUM_BARCODE = re.compile(r"[ACGT]{16}-\d")
_HD_BARCODE = re.compile(r"s_(\d{3})um_\d+_\d+")
_MAX_SAMPLE = 2_000
_WIDEST_GAP = 0.72  # of the pitch: no place within a lattice is further from a spot
_PILED_SHARE = 0.1
_MAX_OVERLAP = 1.5  # circles drawn round square bins overlap by the root of two


def positive(value: float | None, name: str) -> float | None:
    if value is not None and not (isinstance(value, int | float | np.number) and 0 < value < np.inf):
        raise NucleospotError(f"{with_flag(name)} must be a positive number of micrometres, not {value!r}.")
    return None if value is None else float(value)


def saved(sdata: "SpatialData", name: str, section: str | None = None) -> float | None:
    """Spots carry their own measures too, because concatenating stores drops or mixes their attrs."""
    if section in sdata.shapes and name in sdata[section]:
        return float(sdata[section][name].iloc[0])
    measures = sdata.attrs.get(_keys.RECORD)
    return measures.get(name) if isinstance(measures, Mapping) else None


def neighbour_distances(positions: np.ndarray, k: int = 1) -> np.ndarray:
    """The median distance from a spot to each of its k nearest; infinite where there are too few."""
    known = positions[np.isfinite(positions).all(axis=1)]
    if len(known) <= k:
        return np.full(k, np.inf)
    sample = known[np.lexsort(known.T)[:: 1 + len(known) // _MAX_SAMPLE]]
    return np.median(KDTree(known, balanced_tree=False).query(sample, k + 1)[0][:, 1:], axis=0)


def are_piled(positions: np.ndarray, groups: np.ndarray) -> bool:
    """Whether groups of spots lie on top of one another, and so cannot be parts of one array."""
    placed = np.isfinite(positions).all(axis=1)
    if not groups[placed].any():
        return False
    largest = groups == np.bincount(groups[placed]).argmax()
    own, others = positions[placed & largest], positions[placed & ~largest]
    if len(own) < 2 or not len(others):
        return False
    gaps = KDTree(own, balanced_tree=False).query(others)[0]
    return bool((gaps < _WIDEST_GAP * neighbour_distances(own)[0]).mean() > _PILED_SHARE)


def visium_scale(positions: np.ndarray) -> float:
    """Micrometres per unit of a Visium array; zero for a single spot."""
    distances = neighbour_distances(positions, max(min(6, len(positions) - 1), 1))
    return _VISIUM_PITCH / distances[distances <= 1.05 * distances[0]].mean()


def visium_geometry(obs: pd.DataFrame, positions: np.ndarray) -> tuple[float, float] | None:
    """Micrometres per unit and the spots' diameter, for a slide that is Visium or Visium HD."""
    names = [str(name) for name in obs.index[:20]]
    bins = [_HD_BARCODE.search(name) for name in names]
    is_hd = all(bins)
    if not names or not (is_hd or all(_VISIUM_BARCODE.search(name) for name in names)):
        return None
    distances = neighbour_distances(positions, 3)
    # Droplet barcodes look the same, so the spots must also lie on a lattice.
    if not 0 < distances[2] < 1.05 * distances[0]:
        return None
    if is_hd and bins[0]:
        size = float(bins[0].group(1))
        return size / distances[:2].mean(), size
    return visium_scale(positions), VISIUM_DIAMETER


def drawn_diameter(shapes: Any) -> float:
    """The diameter of circles, or the width of squares, in their own units."""
    if "radius" in shapes:
        return 2 * float(shapes["radius"].median())
    return float(np.sqrt(shapes.geometry.area.median()))


def require_apart(diameter: float, positions: np.ndarray) -> None:
    """Spots that overlap show that a measure is wrong. Positions are in micrometres."""
    pitch = neighbour_distances(positions)[0]
    if diameter > _MAX_OVERLAP * pitch:
        raise NucleospotError(
            f"Spots {diameter:.3g} µm wide would overlap: their centres are {pitch:.3g} µm apart. Check "
            "spot_diameter (--spot-diameter) and microns_per_pixel (--microns-per-pixel), both in "
            "micrometres, and that the positions are one section's, in full-resolution pixels."
        )


def spot_diameter(
    sdata: "SpatialData", spots: "Spots", section: str, microns_per_unit: float, given: float | None
) -> float:
    """The width of a section's spots in micrometres."""
    rows = spots.sections == section
    diameter = positive(given, "spot_diameter") or saved(sdata, _keys.SPOT_DIAMETER, section)
    # Space Ranger draws Visium's 55 µm spots 65 µm wide, so the array's design comes before the drawing.
    if diameter is None and (visium := visium_geometry(spots.table.obs[rows], spots.positions[rows])):
        diameter = visium[1]
    if diameter is None and section in sdata.shapes:
        diameter = drawn_diameter(sdata[section]) * microns_per_unit
    if not diameter:
        raise NucleospotError(
            f"The size of the spots {section!r} is unknown. Give it in micrometres with spot_diameter "
            "(--spot-diameter)."
        )
    require_apart(diameter, spots.positions[rows] * microns_per_unit)
    return diameter


def spot_reach(sdata: "SpatialData", section: str, diameter: float) -> float:
    """How far from its centre a spot captures: a circle's radius, or half a square's diagonal."""
    is_square = section in sdata.shapes and "radius" not in sdata[section]
    if is_square:
        is_square = sdata[section].geometry.iloc[:1].count_coordinates().item() == 5
    return diameter / np.sqrt(2) if is_square else diameter / 2
