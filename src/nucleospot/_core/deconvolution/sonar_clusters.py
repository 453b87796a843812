"""SONAR's pre-clustering of spots, after Seurat's standard pipeline."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nucleospot._core.components import leading_components
from nucleospot._core.deconvolution.problem import Batch, Problem

_SAMPLE_SPOTS = 2000
_VARIABLE_GENES = 2000
_COMPONENTS = 30
_GRAPH_NEIGHBOURS = 20
_LEAST_OVERLAP = 1 / 15
_LARGEST_SCALED = 10


def _logged(counts: sparse.csr_array, totals: np.ndarray) -> np.ndarray:
    return np.log1p(counts.toarray() * (1e4 / np.where(totals > 0, totals, 1).astype(np.float64))[:, None])


def _variable_genes(counts: sparse.csr_array) -> np.ndarray:
    """The genes whose variance lies highest above its trend with the mean."""
    counts = counts.astype(np.float64)
    mean = counts.mean(axis=0)
    variance = counts.power(2).mean(axis=0) - mean**2
    genes = np.flatnonzero(variance > 1e-9)
    if len(genes) > _VARIABLE_GENES:
        x, y = np.log(mean[genes]), np.log(variance[genes])
        powers = np.vander(x, 3)
        above = y - powers @ np.linalg.lstsq(powers, y)[0]
        genes = genes[above >= np.sort(above)[-_VARIABLE_GENES]]
    return genes


def _distances(points: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Squared distances, less a constant for each point."""
    return (known**2).sum(axis=1) - 2 * points @ known.T


def _louvain(scores: np.ndarray, resolution: float, seed: int) -> np.ndarray:
    """Communities of the graph whose edges weigh the overlap of two spots' nearest neighbours."""
    import networkx

    n, k = len(scores), min(_GRAPH_NEIGHBOURS, len(scores))
    nearest = np.argpartition(_distances(scores, scores), k - 1, axis=1)[:, :k]
    member = sparse.csr_array((np.ones(n * k), nearest.ravel(), np.arange(n + 1) * k), shape=(n, n))
    shared = sparse.triu((member @ member.T).sorted_indices(), 1, format="csr")
    shared.data /= 2 * k - shared.data
    shared.data[shared.data < _LEAST_OVERLAP] = 0
    shared.eliminate_zeros()
    labels = np.zeros(n, np.int32)
    graph = networkx.from_scipy_sparse_array(shared)
    for label, spots in enumerate(
        networkx.community.louvain_communities(graph, resolution=resolution, seed=seed)
    ):
        labels[list(spots)] = label
    return labels


@dataclass(frozen=True)
class _Clusters:
    """Clusters of a sample. Every spot joins the sampled spot most like it, which may be itself."""

    totals: np.ndarray
    mean: np.ndarray
    spread: np.ndarray
    axes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def __call__(self, batch: Batch) -> np.ndarray:
        scaled = _scaled(_logged(batch.counts, self.totals[batch.rows]), self.mean, self.spread)
        return self.labels[_distances(scaled @ self.axes, self.scores).argmin(axis=1)]


def _scaled(logged: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return np.minimum((logged - mean) / spread, _LARGEST_SCALED)


def cluster_spots(problem: Problem, resolution: float) -> np.ndarray:
    """A cluster for each spot of the slide."""
    sample = problem.sample(_SAMPLE_SPOTS)
    counts = problem.read(sample)
    genes = _variable_genes(counts)
    if len(genes) == 0:
        return np.zeros(len(problem.totals), np.int32)
    logged = _logged(counts[:, genes], problem.totals[sample])
    mean, spread = logged.mean(axis=0), logged.std(axis=0) + 1e-6
    scaled = _scaled(logged, mean, spread)
    axes = leading_components(scaled, _COMPONENTS, n_rounds=4, seed=problem.seed)[2].T
    scores = scaled @ axes
    clusters = _Clusters(
        problem.totals, mean, spread, axes, scores, _louvain(scores, resolution, problem.seed)
    )
    return np.concatenate(problem.map(clusters, genes, batch_size=1024))
