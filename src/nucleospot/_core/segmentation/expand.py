"""Grow nuclei into cell outlines that do not overlap.

A cell is its nucleus's convex hull, moved outwards along fixed directions and cut by one straight line
through the middle of the gap to each neighbour. Both cells of a pair use the same line.
"""

import numpy as np
import shapely

from nucleospot._core.kernels import kernel
from nucleospot._core.polygons import centroids, repaired
from nucleospot._core.segmentation.outlines import Outlines
from nucleospot._core.segmentation.suppress import ray_directions

_N_DIRECTIONS = 32
_HALF = ray_directions(_N_DIRECTIONS)[: _N_DIRECTIONS // 2].round(15)
_DIRECTIONS = np.concatenate([_HALF, -_HALF])  # exact opposites, so that two cells agree on their line
_BATCH = 10_000


class Expansion:
    """Grows any range of a section's nuclei, with the same outcome however the ranges are cut."""

    def __init__(self, nuclei: np.ndarray, to_microns: np.ndarray, distance: float) -> None:
        self.nuclei, self.tree = nuclei, shapely.STRtree(nuclei)
        micron = np.linalg.norm(_DIRECTIONS @ np.linalg.inv(to_microns[:2, :2]), axis=1)
        self.growth = distance * micron
        self.hair = 1e-6 * micron.mean()  # keeps rounding from making neighbours overlap

    def batches(self) -> list[np.ndarray]:
        return np.split(np.arange(len(self.nuclei)), np.arange(_BATCH, len(self.nuclei), _BATCH))

    def grow(self, rows: np.ndarray) -> np.ndarray:
        first, second = self._neighbours(rows)
        gaps, limits = self._limits(rows, first, second, self.growth)
        cells = _polygons(*limits)
        # No line parts nuclei that interlock without overlapping: they keep their own shape there.
        first, second = first[gaps < 2 * self.hair], second[gaps < 2 * self.hair]
        apart = ~self._overlap(rows[first], second)
        first, second = first[apart], second[apart]
        if len(first):
            involved = np.union1d(rows[first], second)
            cores = self._cores(involved)
            for pairs in _rounds(first):
                others = cores[np.searchsorted(involved, second[pairs])]
                cells[first[pairs]] = shapely.difference(cells[first[pairs]], others)
            own = np.unique(first)
            core = cores[np.searchsorted(involved, rows[own])]
            cells[own] = _parts_on(shapely.union(cells[own], core), core)
        return cells

    def _neighbours(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a position in `rows` and another nucleus whose cell could meet its own."""
        boxes = shapely.bounds(self.nuclei[rows]) + 2.01 * self.growth.max() * np.array([-1, -1, 1, 1])
        first, second = self.tree.query(shapely.box(*boxes.T))
        other = rows[first] != second
        return first[other], second[other]

    def _overlap(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = self.nuclei[np.minimum(a, b)], self.nuclei[np.maximum(a, b)]
        return shapely.relate_pattern(a, b, "T********")

    def _limits(
        self, rows: np.ndarray, first: np.ndarray, second: np.ndarray, growth: np.ndarray
    ) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        """The gap in each pair; and for each row, its centre and how far it may go in each direction."""
        involved = np.union1d(rows, second)
        # A nudge gives nuclei that coincide a side each.
        nudge = 1e3 * self.hair * np.column_stack([np.cos(involved), np.sin(involved)])
        centres, reach = centroids(self.nuclei[involved]) + nudge, np.empty((len(involved), _N_DIRECTIONS))
        _support(*Outlines.of(self.nuclei[involved]), centres, _DIRECTIONS, reach)
        own, gaps = np.searchsorted(involved, rows), np.empty(len(first))
        limits = reach[own] + growth
        pairs = np.column_stack([first, own[first], np.searchsorted(involved, second)])
        _divide(pairs, centres, reach, _DIRECTIONS, self.hair, limits, gaps)
        return gaps, (centres[own], limits)

    def _cores(self, rows: np.ndarray) -> np.ndarray:
        """Nuclei, less what they give up to nuclei that they overlap."""
        first, second = self.tree.query(self.nuclei[rows], "intersects")
        overlap = (rows[first] != second) & self._overlap(rows[first], second)
        first, second, cores = first[overlap], second[overlap], self.nuclei[rows]
        if len(first):
            cut = np.unique(first)
            centres, limits = self._limits(rows, first, second, self.growth)[1]
            cores[cut] = shapely.intersection(cores[cut], _polygons(centres[cut], limits[cut]))
        return cores


def _rounds(first: np.ndarray) -> list[np.ndarray]:
    """Positions in a sorted array, in groups that hold each value at most once."""
    rank = np.arange(len(first)) - np.searchsorted(first, first)
    return [np.flatnonzero(rank == r) for r in range(rank.max() + 1)]


def _parts_on(cells: np.ndarray, cores: np.ndarray) -> np.ndarray:
    """Drop the slivers that a neighbour has cut off from the nucleus."""
    for i in np.flatnonzero(shapely.get_type_id(cells) != shapely.GeometryType.POLYGON):
        parts = shapely.get_parts(cells[i])
        parts = parts[shapely.area(parts) > 0]
        held = shapely.area(shapely.intersection(parts, cores[i])) > 0
        cells[i] = shapely.union_all(parts[held] if held.any() else parts)
    return cells


def _polygons(centres: np.ndarray, limits: np.ndarray) -> np.ndarray:
    corners = np.empty((len(centres) * (_N_DIRECTIONS + 4), 3))
    corners = corners[: _intersect(centres, limits, _DIRECTIONS, corners)]
    return repaired(
        shapely.polygons(shapely.linearrings(corners[:, :2], indices=corners[:, 2].astype(np.intp)))
    )


@kernel
def _support(
    xy: np.ndarray, starts: np.ndarray, centres: np.ndarray, directions: np.ndarray, out: np.ndarray
) -> None:
    """How far each polygon reaches from its centre in each direction."""
    for n in range(len(centres)):
        for k in range(len(directions)):
            most = 0.0
            for v in range(starts[n], starts[n + 1]):
                x, y = xy[v, 0] - centres[n, 0], xy[v, 1] - centres[n, 1]
                most = max(most, x * directions[k, 0] + y * directions[k, 1])
            out[n, k] = most


@kernel
def _divide(
    pairs: np.ndarray,
    centres: np.ndarray,
    reach: np.ndarray,
    directions: np.ndarray,
    hair: float,
    limits: np.ndarray,
    gaps: np.ndarray,
) -> None:
    """Lower each limit to the line across the widest gap, or the shallowest overlap, with each neighbour."""
    n = len(directions)
    for p in range(len(pairs)):
        row, own, other = pairs[p, 0], pairs[p, 1], pairs[p, 2]
        a, b = min(own, other), max(own, other)
        dx, dy = centres[b, 0] - centres[a, 0], centres[b, 1] - centres[a, 1]
        best, gap, apart = 0, -np.inf, 0.0
        for k in range(n):
            along = dx * directions[k, 0] + dy * directions[k, 1]
            room = along - reach[a, k] - reach[b, (k + n // 2) % n]
            if along > 0.3 * max(abs(dx), abs(dy)) or room > 0:
                best, gap, apart = (k, room, along) if room > gap else (best, gap, apart)
        line = reach[a, best] + gap / 2
        if gap < 0:  # each keeps its own centre, even inside the other
            line = min(max(line, 0.05 * apart), 0.95 * apart)
        k, limit = (best, line) if own == a else ((best + n // 2) % n, apart - line)
        limits[row, k], gaps[p] = min(limits[row, k], max(limit - hair, limit / 2)), gap


@kernel
def _intersect(centres: np.ndarray, limits: np.ndarray, directions: np.ndarray, out: np.ndarray) -> int:
    """Clip a box by each half-plane in turn. Writes x, y and the polygon's number; returns the rows used."""
    n, used = len(directions), 0
    old, new = np.empty((2 * n, 2)), np.empty((2 * n, 2))
    for cell in range(len(centres)):
        limit, size = limits[cell], 4
        for v in range(4):
            old[v, 0] = limit[0] if v in (0, 3) else -limit[n // 2]
            old[v, 1] = limit[n // 4] if v < 2 else -limit[3 * n // 4]
        for k in range(n):
            kept = 0
            for v in range(size):
                w = v + 1 if v + 1 < size else 0
                here = old[v, 0] * directions[k, 0] + old[v, 1] * directions[k, 1] - limit[k]
                there = old[w, 0] * directions[k, 0] + old[w, 1] * directions[k, 1] - limit[k]
                if here <= 1e-9:
                    new[kept, 0], new[kept, 1], kept = old[v, 0], old[v, 1], kept + 1
                if min(here, there) < -1e-9 and max(here, there) > 1e-9:
                    for axis in range(2):
                        new[kept, axis] = old[v, axis] + (old[w, axis] - old[v, axis]) * here / (here - there)
                    kept += 1
            old, new, size = new, old, kept
        for v in range(size):
            out[used, 0], out[used, 1] = centres[cell, 0] + old[v, 0], centres[cell, 1] + old[v, 1]
            out[used, 2], used = cell, used + 1
    return used
