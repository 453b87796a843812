"""Which spots may inform which places: near ones, joined by tissue."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from nucleospot._core.csr import entry_rows

PATCH_SIZE = 32
_PATCH_HOPS = 4
_MAX_LINKS = 8
_LINK_SPACINGS = 1.5  # takes in a square grid's diagonals, and not the spot beyond a missing one
_FAR_SPACINGS = 1.25
_CURVE_BITS = 24


@dataclass(frozen=True)
class Lattice:
    """Measured places. Sections are laid far apart on one plane, so they are simply separate pieces."""

    positions: np.ndarray  # (spots, 2)
    spacing: float
    in_tissue: np.ndarray  # (spots,) a path may end on any spot, but passes only through these

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.positions)

    def anchors(self, points: np.ndarray, max_distance: float | None = None) -> np.ndarray:
        """Each point's nearest spot, or -1 where that is too far to say anything."""
        limit = _FAR_SPACINGS * self.spacing if max_distance is None else max_distance
        distances, nearest = self.tree.query(points, distance_upper_bound=limit)
        return np.where(np.isfinite(distances), nearest, -1)

    @cached_property
    def links(self) -> sparse.csr_matrix:
        """Adjacent spots, each spot with itself included."""
        n = len(self.positions)
        limit = _LINK_SPACINGS * self.spacing
        distances, nearest = self.tree.query(self.positions, _MAX_LINKS + 1, distance_upper_bound=limit)
        rows, ranks = np.nonzero(np.isfinite(distances))
        links = sparse.csr_matrix((np.ones(len(rows), bool), (rows, nearest[rows, ranks])), shape=(n, n))
        return links + links.T + sparse.identity(n, dtype=bool, format="csr")

    @cached_property
    def pieces(self) -> np.ndarray:
        """The piece of tissue that each spot belongs to."""
        inner = self._onward @ sparse.diags(self.in_tissue, dtype=bool)
        pieces = connected_components(inner, directed=False)[1]
        if not self.in_tissue.any():
            return pieces
        return pieces[self.in_tissue][KDTree(self.positions[self.in_tissue]).query(self.positions)[1]]

    @cached_property
    def _onward(self) -> sparse.csr_matrix:
        return sparse.diags(self.in_tissue, dtype=bool) @ self.links

    def reachable(self, hops: int) -> sparse.csr_matrix:
        """The pairs of spots that a short path through tissue joins."""
        reached = self.links
        for _ in range(hops - 1):
            reached = reached + reached @ self._onward
        reached.sort_indices()
        return reached

    @cached_property
    def patches(self) -> np.ndarray:
        """Each spot and then its nearest reachable spots, padded with -1."""
        reached = self.reachable(_PATCH_HOPS)
        rows = entry_rows(reached)
        distances = np.linalg.norm(self.positions[rows] - self.positions[reached.indices], axis=1)
        order = np.lexsort((np.where(rows == reached.indices, -1, distances.astype(np.float32)), rows))
        ranks = np.arange(len(rows)) - reached.indptr[rows]
        patches = np.full((len(self.positions), PATCH_SIZE), -1, np.int32)
        kept = ranks < PATCH_SIZE
        patches[rows[kept], ranks[kept]] = reached.indices[order][kept]
        return patches


def group_sums(values: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """Add up the rows of each group."""
    ones = np.ones(len(groups), values.dtype)
    return sparse.csc_matrix((ones, groups, np.arange(len(groups) + 1)), (n_groups, len(groups))) @ values


def typical_spacing(positions: np.ndarray) -> float | None:
    """A grid's pitch. Scattered points get a larger figure, so that chance holes are not taken for gaps."""
    distinct = np.unique(positions, axis=0)
    if len(distinct) < 2:
        return None
    sample = distinct[:: 1 + len(distinct) // 5_000]
    distances = KDTree(distinct).query(sample, min(4, len(distinct)))[0][:, 1:]
    nearest, farthest = np.median(distances[:, [0, -1]], axis=0)
    on_grid = np.median(np.abs(distances[:, 0] - nearest)) < 0.1 * nearest
    return float(nearest if on_grid else 2 * farthest)


def curve_order(positions: np.ndarray) -> np.ndarray:
    """An order along a Hilbert curve: it keeps neighbours together, and ignores the order given."""
    if not len(positions):
        return np.empty(0, np.intp)
    shifted = positions - positions.min(axis=0)
    x, y = (shifted * ((2**_CURVE_BITS - 1) / max(shifted.max(), 1e-30))).astype(np.int64).T
    index = np.zeros(len(x), np.int64)
    for bit in reversed(range(_CURVE_BITS)):
        right, up = (x >> bit) & 1, (y >> bit) & 1
        index = index << 2 | (3 * right) ^ up
        mirrored = right & (1 - up) == 1
        x, y = np.where(mirrored, ~x, x), np.where(mirrored, ~y, y)
        x, y = np.where(up == 0, y, x), np.where(up == 0, x, y)
    return np.argsort(index, kind="stable")


def side_by_side(extents: np.ndarray) -> np.ndarray:
    """A shift along x for each section, given its least and greatest x, that puts it far from the others."""
    widths = extents[:, 1] - extents[:, 0]
    return np.arange(len(extents)) * 10 * max(widths.max(), 1_000) - extents[:, 0] + extents[0, 0]
