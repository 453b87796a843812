"""How each type's expression varies over the section.

A pattern's value in a spot is the sum over types of RNA share times a Gaussian process. Each type has its
own variance, so a regional programme goes to the type whose presence it follows, not to its neighbours.
"""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from nucleospot._core.cells.mixtures import Mixtures
from nucleospot._core.cells.variation import Variation
from nucleospot._core.csr import entry_rows

PATTERNS_PER_TASK = 32
_LEAST_FOLD = 0.05


class RegionalProcess:
    """The Gaussian processes of all types, over all spots."""

    def __init__(self, spots: Mixtures, variation: Variation) -> None:
        self.spots, self.variation = spots, variation
        self._reachable = spots.lattice.reachable(int(np.ceil(variation.support)))

    def closeness(self, points: np.ndarray, anchors: np.ndarray) -> sparse.csr_matrix:
        """The correlation of each point with each spot that tissue joins it to."""
        lattice, near = self.spots.lattice, self._reachable[anchors]
        offsets = (points[entry_rows(near)] - lattice.positions[near.indices]) / lattice.spacing
        return _with_values(near, self.variation.kernel.correlation(offsets))

    def weights(
        self, points: np.ndarray, anchors: np.ndarray, types: np.ndarray, amounts: np.ndarray
    ) -> sparse.csr_matrix:
        """Closeness times how much of the point's own type each spot holds."""
        near = self.closeness(points, anchors)
        return _with_values(
            near, near.data * amounts[near.indices, types[entry_rows(near)]].astype(np.float32)
        )

    @cached_property
    def system(self) -> tuple[sparse.csr_matrix, np.ndarray, np.ndarray]:
        """The correlated pairs of spots, each type's part in their covariance, and what gaps cut off."""
        lattice, shares = self.spots.lattice, self.spots.shares
        pairs = self.closeness(lattice.positions, np.arange(len(shares)))
        design = shares[entry_rows(pairs)]
        design *= shares[pairs.indices]
        design *= pairs.data[:, None]
        near = lattice.tree.query_pairs(self.variation.support * lattice.spacing, output_type="ndarray")
        offsets = (lattice.positions[near[:, 0]] - lattice.positions[near[:, 1]]) / lattice.spacing
        uncut = 1 + np.bincount(
            near.ravel(), np.repeat(self.variation.kernel.correlation(offsets), 2), len(shares)
        )
        return pairs, design, np.maximum(uncut - np.asarray(pairs.sum(axis=1)).ravel(), 0).astype(np.float32)

    def solve(
        self, values: np.ndarray, variances: np.ndarray, means: np.ndarray, squares: np.ndarray
    ) -> np.ndarray:
        """The inverse covariance times some patterns' values.

        `means` and `squares` are each type's expression of the pattern's genes, which set its noise.
        """
        pairs, design, severed = self.system
        signal = self.spots.shares**2 @ variances
        # Cutting pairs across a gap keeps the covariance positive if the diagonal takes up what was cut.
        noise = _noise(self.spots, values, signal, means, squares) + signal * severed[:, None]
        solved = np.empty_like(values)
        for column, entries in enumerate(variances.T @ design.T):
            covariance = sparse.csr_matrix((entries, pairs.indices, pairs.indptr), pairs.shape)
            solved[:, column] = _conjugate_gradients(
                covariance, noise[:, column], signal[:, column], values[:, column]
            )
        return solved


def posterior_shares(
    weights: sparse.csr_matrix,
    types: np.ndarray,
    signatures: np.ndarray,
    variation: Variation,
    solved: np.ndarray,
) -> np.ndarray:
    """Each point's expected shares of the regional genes, for its type."""
    base = signatures[:, variation.genes][types]
    return np.maximum(
        base + variation.to_genes(variation.variances[types] * (weights @ solved)), _LEAST_FOLD * base
    )


def smoothed_shares(
    weights: sparse.csr_matrix,
    types: np.ndarray,
    signatures: np.ndarray,
    variation: Variation,
    ratios: np.ndarray,
) -> np.ndarray:
    """As `posterior_shares`, from a weighted mean of the spots' ratios of observed to expected counts."""
    total = np.asarray(weights.sum(axis=1), np.float32) + 1e-3
    return signatures[:, variation.genes][types] * np.maximum((weights @ ratios + 1e-3) / total, _LEAST_FOLD)


def _with_values(pattern: sparse.csr_matrix, values: np.ndarray) -> sparse.csr_matrix:
    matrix = sparse.csr_matrix((values, pattern.indices, pattern.indptr), pattern.shape, copy=True)
    matrix.eliminate_zeros()
    return matrix


def _noise(
    spots: Mixtures, values: np.ndarray, signal: np.ndarray, means: np.ndarray, squares: np.ndarray
) -> np.ndarray:
    """Counting noise, plus differences between cells, which average out as a spot holds more of them."""
    expected = spots.shares @ means
    counting = (expected + 0.05 * expected.mean(axis=0)) / spots.depths[:, None]
    between_cells = (spots.shares**2 / spots.cell_counts.astype(np.float32).clip(1)) @ squares
    excess = spots.trust @ (values**2 - counting - signal) / (spots.trust @ between_cells + 1e-30)
    return counting + between_cells * np.maximum(excess, 0.05) + 0.05 * signal


def _conjugate_gradients(
    covariance: sparse.csr_matrix, noise: np.ndarray, signal: np.ndarray, target: np.ndarray
) -> np.ndarray:
    scale = 1 / np.sqrt(noise + signal)
    system = LinearOperator(
        covariance.shape, lambda x: scale * (covariance @ (scale * x) + noise * scale * x), dtype=np.float32
    )
    return scale * cg(system, scale * target, rtol=1e-2, maxiter=50)[0]
