"""Spearman correlations between types, over all spots and around each one."""

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from nucleospot._core.kernels import kernel

_LEAST_SPOTS = 3
_NEIGHBOURS_PER_BLOCK = 2_000_000


def overall(shares: np.ndarray) -> np.ndarray:
    """Types x types, over the spots that have proportions."""
    known = shares[np.isfinite(shares).all(axis=1)]
    if len(known) < _LEAST_SPOTS:
        return np.full((shares.shape[1],) * 2, np.nan)
    ranks = pd.DataFrame(known).rank().to_numpy() - (len(known) + 1) / 2
    lengths = np.linalg.norm(ranks, axis=0)
    ranks /= np.where(lengths > 0, lengths, np.nan)
    return np.clip(ranks.T @ ranks, -1, 1)


def local(shares: np.ndarray, positions: np.ndarray, pairs: np.ndarray, bandwidth: float) -> np.ndarray:
    """Spots x pairs for one section: the correlation over each spot and those within the bandwidth.

    The bandwidth is in units of the median distance to the nearest spot.
    """
    scores = np.full((len(shares), len(pairs)), np.nan, np.float32)
    placed = np.isfinite(positions).all(axis=1)
    rows = np.flatnonzero(placed & np.isfinite(shares).all(axis=1))
    if len(rows) < _LEAST_SPOTS:
        return scores
    reach = bandwidth * np.median(KDTree(positions[placed]).query(positions[placed], 2)[0][:, 1])
    tree = KDTree(positions[rows])
    types, places = np.unique(pairs, return_inverse=True)
    values, places = np.ascontiguousarray(shares[np.ix_(rows, types)], np.float32), places.reshape(-1, 2)
    size = _NEIGHBOURS_PER_BLOCK // int(4 * bandwidth**2 + 1)
    for start in range(0, len(rows), size):
        block = KDTree(tree.data[start : start + size], balanced_tree=False)
        near = block.sparse_distance_matrix(tree, reach, output_type="ndarray")
        near = sparse.csr_array((np.ones(len(near), bool), (near["i"], near["j"])), (block.n, len(rows)))
        scores[rows[start : start + size]] = _correlations(near.indptr, near.indices, values, places)
    return np.clip(scores, -1, 1, out=scores)


@kernel
def _correlations(indptr: np.ndarray, near: np.ndarray, values: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A rank less the mean rank is half the number of smaller values less that of larger ones."""
    n_types = values.shape[1]
    scores = np.empty((len(indptr) - 1, len(pairs)), np.float32)
    squares, products, ranks = np.empty(n_types), np.empty(len(pairs)), np.empty(n_types, np.int32)
    for spot in range(len(scores)):
        members = near[indptr[spot] : indptr[spot + 1]]
        squares[:], products[:] = 0, 0
        for member in members:
            ranks[:] = 0
            for other in members:
                for kind in range(n_types):
                    own, theirs = values[member, kind], values[other, kind]
                    ranks[kind] += np.int32(own > theirs) - np.int32(own < theirs)
            for kind in range(n_types):
                squares[kind] += ranks[kind] ** 2
            for pair in range(len(pairs)):
                products[pair] += ranks[np.uint32(pairs[pair, 0])] * ranks[np.uint32(pairs[pair, 1])]
        for pair in range(len(pairs)):
            lengths = np.sqrt(squares[pairs[pair, 0]] * squares[pairs[pair, 1]])
            scores[spot, pair] = products[pair] / lengths if len(members) >= _LEAST_SPOTS else np.nan
    return scores
