"""Each type's expression of every gene, as this slide measures it."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nucleospot._core.cells.mixtures import Mixtures
from nucleospot._core.csr import row_range
from nucleospot._core.kernels import Map, fast_kernel

_BACKGROUND = 0.1  # of the slide's mixture, in every type: RNA leaks, and a reference misses rare genes
_PRIOR_SHAPE = 10.0
_USUAL_BLUR, _BELIEVED = 0.2, 0.5
_ROUNDS = 8
_GENES_PER_BLOCK = 512
_SMALLEST_SHARE = 1e-12


def rna_shares(rna_share: np.ndarray, cell_share: np.ndarray, cell_counts: np.ndarray) -> np.ndarray:
    """Each type's share of a spot's RNA, given that only the types counted there can hold any."""
    sizes = (rna_share.sum(axis=0) + 1e-6) / (cell_share.sum(axis=0) + 1e-6)
    by_number = cell_counts * sizes
    by_number /= np.maximum(by_number.sum(axis=1, keepdims=True), 1e-30)
    shares = (rna_share + 0.02 * by_number) ** 0.75 * by_number**0.25
    shares = np.where(cell_counts.any(axis=1, keepdims=True), shares, rna_share)
    return (shares / shares.sum(axis=1, keepdims=True)).astype(np.float32)


def reference_signatures(means: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The reference's means on the slide's genes. A gene that it lacks is the same in every type."""
    return _floored(np.where(columns >= 0, means[:, columns], 0))


class Signatures(NamedTuple):
    best_fit: np.ndarray
    cautious: np.ndarray  # for splitting spots
    as_dealt: np.ndarray  # what each type's cells then hold on average, and so what imputed cells get


def fit_signatures(
    by_gene: sparse.csr_matrix, spots: Mixtures, reference: np.ndarray, map_blocks: Map = map
) -> Signatures:
    """Poisson EM with the shares fixed, from genes x spots counts.

    A gene's platform effect is free, and each type's departure from the reference has a Gamma prior. Errors
    in the shares make the best fit blur the types into each other, so a departure is only partly believed.
    """
    exposure = spots.shares.T.astype(np.float64) @ spots.depths[:, None].astype(np.float64)
    totals = np.asarray(by_gene.sum(axis=1, dtype=np.float64)).ravel() + 0.1
    shares = np.ascontiguousarray(spots.shares.T, np.float32)

    def on_this_platform(signatures: np.ndarray) -> np.ndarray:
        return signatures * totals / (exposure.T @ signatures)

    def refined(prior: np.ndarray, n_rounds: int) -> np.ndarray:
        def refine(start: int) -> np.ndarray:
            block = row_range(by_gene, start, start + _GENES_PER_BLOCK)
            priors = np.ascontiguousarray(prior[:, start : start + _GENES_PER_BLOCK].T)
            counts = block.indptr, block.indices, block.data.astype(np.float32)
            return _refine(*counts, shares, exposure.ravel(), priors, n_rounds)

        return np.vstack(list(map_blocks(refine, range(0, len(totals), _GENES_PER_BLOCK)))).T

    prior = on_this_platform(reference + _BACKGROUND * (exposure.T @ reference) / exposure.sum())
    fitted = refined(prior, _ROUNDS)
    departure = np.log(fitted / prior)
    believed = _BELIEVED * (departure - departure.clip(-_USUAL_BLUR, _USUAL_BLUR))
    cautious = on_this_platform(prior * np.exp(believed))
    cautious /= cautious.sum(axis=1, keepdims=True)
    dealt = refined(cautious, 1)
    return Signatures(
        _floored(fitted), _floored(cautious), _floored(dealt / dealt.sum(axis=1, keepdims=True))
    )


def _floored(signatures: np.ndarray) -> np.ndarray:
    return np.maximum(signatures, _SMALLEST_SHARE).astype(np.float32, order="C")


@fast_kernel
def _refine(
    indptr: np.ndarray,
    spots: np.ndarray,
    counts: np.ndarray,
    shares: np.ndarray,
    exposure: np.ndarray,
    priors: np.ndarray,
    n_rounds: int,
) -> np.ndarray:
    """Genes x types. Genes are independent, so each takes all its rounds while its spots are in the cache."""
    n_types, n_spots = shares.shape
    fitted, ratios = priors.copy(), np.empty(n_spots, np.float32)
    memory = np.empty(n_types * n_spots, np.float32)
    for gene in range(len(priors)):
        seen, observed = spots[indptr[gene] : indptr[gene + 1]], counts[indptr[gene] : indptr[gene + 1]]
        n = len(seen)
        for kind in range(n_types):
            held, source = memory[kind * n :], shares[kind]
            for entry in range(n):
                held[entry] = source[np.uint32(seen[entry])]
        for _ in range(n_rounds):
            for entry in range(n):
                ratios[entry] = 1e-30
            for kind in range(n_types):
                held, rate = memory[kind * n :], np.float32(fitted[gene, kind])
                for entry in range(n):
                    ratios[entry] += rate * held[entry]
            for entry in range(n):
                ratios[entry] = observed[entry] / ratios[entry]
            for kind in range(n_types):
                held, evidence = memory[kind * n :], np.float32(0)
                for entry in range(n):
                    evidence += ratios[entry] * held[entry]
                weight = _PRIOR_SHAPE / priors[gene, kind] + exposure[kind]
                fitted[gene, kind] = (_PRIOR_SHAPE + fitted[gene, kind] * evidence) / weight
    return fitted
