"""Counts that no mixture of the reference's types explains, over all shared genes.

Any gene may have a platform effect, and any cell a burst. So a count is held against the fit only if the
whole slide has implausibly much of its gene, which is how the markers of a missing type look, or if it
is many times what the fit allows.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nucleospot._core.deconvolution.adaptive_reference import blended
from nucleospot._core.deconvolution.problem import Problem
from nucleospot._core.kernels import fast_kernel

_PLAUSIBLE = 2  # standard deviations of the platform effects; one more makes a gene wholly suspect
_GROSS_FOLD = 10


@dataclass(frozen=True)
class Expectation:
    """The reference as it was given. The fitted signatures would hide what they have absorbed."""

    rates: np.ndarray  # genes x types
    effects: np.ndarray  # each gene's platform effect, as far as it is plausible
    suspicion: np.ndarray  # for each gene, from 0 to 1

    @classmethod
    def of(cls, problem: Problem, amounts: np.ndarray, mismatch: float) -> "Expectation":
        """`amounts` is each type's counts on the whole slide."""
        signatures = blended(problem.reference.mean)
        scores = np.log((problem.gene_totals + 1) / (amounts @ signatures + 1)) / mismatch
        effects = np.exp(np.minimum(scores, _PLAUSIBLE) * mismatch)
        return cls(
            np.ascontiguousarray(signatures.T, np.float32), effects, np.clip(scores - _PLAUSIBLE, 0, 1)
        )

    def unexplained(self, counts: sparse.csr_array, amounts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Unexplained counts by spot and by gene, given each spot's counts of each type."""
        arrays = counts.indptr, counts.indices, counts.data
        return _sum_excess(*arrays, amounts, self.rates, self.effects, self.suspicion)


@fast_kernel
def _sum_excess(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    amounts: np.ndarray,
    rates: np.ndarray,
    effects: np.ndarray,
    suspicion: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    by_spot, by_gene = np.zeros(len(amounts)), np.zeros(len(rates))
    candidates = np.empty(len(rates) + 1, np.uint64)
    for spot in range(len(amounts)):
        n_candidates = 0
        for entry in range(np.uint64(indptr[spot]), np.uint64(indptr[spot + 1])):
            candidates[n_candidates] = entry
            # Smaller counts cannot pass the tests below.
            n_candidates += values[entry] > (1 if suspicion[np.uint64(indices[entry])] > 0 else 4)
        for entry in candidates[:n_candidates]:
            gene, count, plain = np.uint64(indices[entry]), values[entry], np.float32(0)
            for k in range(rates.shape[1]):
                plain += amounts[spot, k] * rates[gene, k]
            expected, excess = plain * effects[gene], 0.0
            if count > _GROSS_FOLD * expected + 4:
                excess = count - expected
            if count > 1.5 * plain + 2 * np.sqrt(plain) + 1:
                excess = max(excess, suspicion[gene] * (count - plain))
            by_spot[spot] += excess
            by_gene[gene] += excess
    return by_spot, by_gene
