"""What the adaptive method takes from the reference: genes, signatures and variation within types."""

from dataclasses import dataclass

import numpy as np

from nucleospot._core.components import leading_components
from nucleospot._core.deconvolution.problem import Problem
from nucleospot._core.reference import ReferenceSummary

_GENES, _GENES_PER_TYPE = 600, 12
_BLEND = 0.02  # of the mean over types, so that no count is impossible
_N_PROGRAMMES = 14
_CELLS, _CELLS_PER_TYPE = 2400, 200
_POOLING, _POOLING_CELLS = 0.2, 10  # of a type's programme covariance with that of all types
_MARGIN = 1.4  # standard errors taken off a marker's expression, so that chance does not choose it


@dataclass(frozen=True)
class Programmes:
    """Directions in which single cells differ from their type's mean, such as stress or a subtype."""

    loadings: np.ndarray  # programmes x genes
    covariances: np.ndarray  # types x programmes x programmes, of a cell's scores

    @classmethod
    def none(cls, n_types: int, n_genes: int) -> "Programmes":
        return cls(np.zeros((0, n_genes)), np.zeros((n_types, 0, 0)))


def choose_genes(problem: Problem) -> np.ndarray:
    """Each type in turn takes its best gene, by fold change over the other types and over the runner-up."""
    reference = problem.reference
    n_types = len(reference.mean)
    # A gene that the slide should show and never does was not measured.
    expected = reference.mean.mean(axis=0) * problem.gene_totals.sum()
    usable = np.flatnonzero((expected > 0) & ((problem.gene_totals > 0) | (expected < 3)))
    n_genes = max(_GENES, _GENES_PER_TYPE * n_types)
    if len(usable) <= n_genes:
        return usable
    mean = reference.mean[:, usable].astype(np.float32)
    error = np.sqrt(reference.variance[:, usable] / reference.n_cells[:, None], dtype=np.float32)
    # The floor keeps out genes that are too rare to be seen at this slide's depth.
    floor = np.float32(0.2 / len(usable) + 0.05 / np.median(problem.totals[problem.totals > 0]))
    own = np.maximum(mean - _MARGIN * error, 0) + floor
    second, first = np.partition(mean, -2, axis=0)[-2:]
    others = (mean.sum(axis=0) - mean) / (n_types - 1)
    scores = own / (others + floor) * own / (np.where(mean == first, second, first) + floor)
    turns = np.argsort(-scores, axis=1)[:, :n_genes].T.ravel()
    first_turns = np.sort(np.unique(turns, return_index=True)[1])
    return usable[np.sort(turns[first_turns[:n_genes]])]


def blended(mean: np.ndarray) -> np.ndarray:
    return (1 - _BLEND) * mean + _BLEND * mean.mean(axis=0)


def relative_errors(problem: Problem, genes: np.ndarray) -> np.ndarray:
    """The squared relative sampling error of each signature value. A zero among few cells is not certain."""
    reference = problem.reference
    mean, n_cells = reference.mean[:, genes], reference.n_cells[:, None]
    unseen = mean.mean(axis=0) / (reference.library_size[:, None] * n_cells)
    return (reference.variance[:, genes] + unseen) / n_cells / blended(mean) ** 2


def size_variance(reference: ReferenceSummary) -> float:
    """The squared relative spread of RNA among the cells of a type. A filtered reference understates it."""
    spreads = reference.library_variance / reference.library_size**2
    return float(np.clip(np.median(spreads), 0.15, 0.5)) if reference.has_cells else 0.3


def find_programmes(problem: Problem, genes: np.ndarray) -> Programmes:
    """The principal components of the cells' residuals that stand above noise."""
    n_types = len(problem.types)
    if not problem.reference.has_cells:
        return Programmes.none(n_types, len(genes))
    counts, totals, codes = problem.reference_cells(min(_CELLS // n_types + 10, _CELLS_PER_TYPE), genes)
    residuals = counts / totals[:, None].astype(np.float32)
    residuals -= problem.reference.mean[:, genes].astype(np.float32)[codes]
    residuals *= np.sqrt(totals / totals.mean(), dtype=np.float32)[:, None]
    spreads = np.sqrt(np.einsum("cg,cg->g", residuals, residuals) / len(residuals)) + 1e-9
    residuals /= spreads
    # The start is dealt to the cells by their size, which does not depend on the names of genes or types.
    ranks = np.square(residuals, dtype=np.float64).sum(axis=1).argsort().argsort()
    left, sizes, directions = leading_components(
        residuals, _N_PROGRAMMES, n_rounds=5, seed=problem.seed, row_ranks=ranks
    )
    scores, variances = left * np.sqrt(len(residuals)), sizes**2 / len(residuals)
    # Noise alone reaches the Marchenko-Pastur edge, and inflates the components beyond it.
    ratio = len(genes) / len(residuals)
    real = variances > (1 + np.sqrt(ratio)) ** 2
    middle = (variances[real] + 1 - ratio) / 2
    signal = middle + np.sqrt(np.maximum(middle**2 - variances[real], 0)) - 1
    loadings = directions[real] * np.sqrt(signal)[:, None] * spreads
    return Programmes(loadings, np.array([_covariance(scores[codes == k][:, real]) for k in range(n_types)]))


def _covariance(scores: np.ndarray) -> np.ndarray:
    pooled = np.eye(scores.shape[1])
    own = (scores.T @ scores + _POOLING_CELLS * pooled) / (len(scores) + _POOLING_CELLS)
    return (1 - _POOLING) * own + _POOLING * pooled
