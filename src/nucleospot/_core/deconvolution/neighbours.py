"""Each spot's nearest neighbours within its section."""

import numpy as np
from scipy.spatial import KDTree


def nearest_neighbours(positions: np.ndarray, sections: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the `k` nearest other spots and their distances, nearest first, padded with -1 and inf.

    Spots without a position neither have neighbours nor are any.
    """
    rows = np.full((len(positions), k), -1, np.int32)
    distances = np.full((len(positions), k), np.inf)
    placed = np.isfinite(positions).all(axis=1)
    for section in np.unique(sections[placed]):
        members = np.flatnonzero(placed & (sections == section))
        # In this order, which of two equally near spots is kept does not depend on the input's order.
        members = members[np.lexsort(positions[members].T)]
        tree = KDTree(positions[members], balanced_tree=False)
        found_distances, found = tree.query(tree.data, k + 1)
        itself = (found == np.arange(len(members))[:, None]).argmax(axis=1)
        others = np.arange(k + 1) != itself[:, None]
        rows[members] = np.append(members, -1)[found[others].reshape(-1, k)]
        distances[members] = found_distances[others].reshape(-1, k)
    return rows, distances
