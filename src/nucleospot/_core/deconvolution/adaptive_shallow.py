"""Solve bins from their non-zero counts alone, in time that is linear in the number of types."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from nucleospot._core.deconvolution.adaptive_model import Model
from nucleospot._core.kernels import fast_kernel

_LANES = 64  # bins solved together, one in each vector lane
_STEPS = 8
_PRIOR_WEIGHT = 0.3  # a mode is less sparse than the posterior mean under the same prior
_DISPERSION_WEIGHT = 0.15  # most bins hold far less of a gene than its top type does
_LARGEST_LEAP = np.float32(1.5)


@dataclass(frozen=True)
class ShallowModel(Model):
    """Counts are Poisson, with less weight on overdispersed genes. Programmes are lost in the noise."""

    def alone(self, counts: sparse.csr_array, totals: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        return self.mode(counts, totals, shapes, shapes / np.einsum("bt->b", shapes)[:, None])

    def mode(
        self, counts: sparse.csr_array, totals: np.ndarray, shapes: np.ndarray, start: np.ndarray
    ) -> np.ndarray:
        return self._solve(counts, totals, shapes, start)[0]

    def moments(
        self, counts: sparse.csr_array, totals: np.ndarray, shapes: np.ndarray, start: np.ndarray
    ) -> np.ndarray:
        result = self._solve(counts, totals, shapes, start)
        # A type's own counts are Poisson, but only those that no other type could give are informative.
        result[1] = result[0] / result[1] / self._distinctness
        return result[:2]

    @cached_property
    def _weights(self) -> np.ndarray:
        most = np.float32(_DISPERSION_WEIGHT * self.mean_total) * self.signatures.max(axis=0)
        return 1 / (1 + self.dispersions * most)

    @cached_property
    def _distinctness(self) -> np.ndarray:
        """The part of each type's counts that goes back to it when all types are equally likely."""
        returned = (self.signatures**2 / self.signatures.sum(axis=0)) @ self._weights
        return returned / (self.signatures @ self._weights)

    def _solve(
        self, counts: sparse.csr_array, totals: np.ndarray, shapes: np.ndarray, start: np.ndarray
    ) -> np.ndarray:
        """Shares, exposures and shapes, each bins x types."""
        shapes = np.multiply(shapes, _PRIOR_WEIGHT, dtype=np.float32)
        exposures = np.outer(totals.astype(np.float32), self.signatures @ self._weights)
        exposures += np.einsum("bt->b", shapes)[:, None]
        bins = np.stack([start, exposures, shapes], dtype=np.float32)
        order = np.argsort(np.diff(counts.indptr))  # bins that run together should be equally long
        by_gene = np.ascontiguousarray(self.signatures.T)
        _solve_bins(counts.indptr, counts.indices, counts.data, by_gene, self._weights, order, bins)
        return bins


@fast_kernel
def _solve_bins(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    by_gene: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    bins: np.ndarray,
) -> None:
    """Copy groups of bins into lanes, shortest first, and copy their shares back."""
    n_types, longest = by_gene.shape[1], indptr[order[-1] + 1] - indptr[order[-1]]
    rates = np.ones((longest, n_types, _LANES), np.float32)
    counts = np.zeros((longest, _LANES), np.float32)
    state = np.ones((3, n_types, _LANES), np.float32)
    for first in range(0, len(order), _LANES):
        rows, length = order[first : first + _LANES], 0
        for lane, row in enumerate(rows):
            length = indptr[row + 1] - indptr[row]  # never shorter than what the lane held before
            for entry in range(length):
                gene = np.uint64(indices[indptr[row] + entry])
                counts[entry, lane] = values[indptr[row] + entry] * weights[gene]
                for k in range(n_types):
                    rates[entry, k, lane] = by_gene[gene, k]
            for part in range(3):
                for k in range(n_types):
                    state[part, k, lane] = bins[part, row, k]
        for step in range(_STEPS):
            _step(rates[:length], counts, state[0], state[1], state[2], 0 < step < _STEPS - 1)
        for lane, row in enumerate(rows):
            for k in range(n_types):
                bins[0, row, k] = state[0, k, lane]


@fast_kernel
def _step(
    rates: np.ndarray,
    counts: np.ndarray,
    shares: np.ndarray,
    exposures: np.ndarray,
    shapes: np.ndarray,
    leap: bool,
) -> None:
    """One step of expectation-maximisation. A leap applies it twice, which costs nothing."""
    n_types, n_lanes = shares.shape
    ratios, gains = np.empty(n_lanes, np.float32), np.zeros_like(shares)
    for entry in range(len(rates)):
        ratios.fill(0)
        for k in range(n_types):
            for lane in range(n_lanes):
                ratios[lane] += shares[k, lane] * rates[entry, k, lane]
        for lane in range(n_lanes):
            ratios[lane] = counts[entry, lane] / ratios[lane]
        for k in range(n_types):
            for lane in range(n_lanes):
                gains[k, lane] += ratios[lane] * rates[entry, k, lane]
    for k in range(n_types):
        for lane in range(n_lanes):
            floor, gain = shapes[k, lane] / exposures[k, lane], gains[k, lane] / exposures[k, lane]
            share = floor + shares[k, lane] * gain
            shares[k, lane] = floor + share * min(gain, _LARGEST_LEAP) if leap else share
