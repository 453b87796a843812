"""Find what varies in space within types: programmes of many genes, and then single genes.

Both are found in the spots' residuals, by how well neighbours that hold the same type agree.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from nucleospot._core.cells.gp import Kernel, fit_kernel
from nucleospot._core.cells.mixtures import Mixtures
from nucleospot._core.components import leading_components
from nucleospot._core.kernels import Map

LEAST_SUPPORT, _MOST_SUPPORT = 2.5, 5.0  # in spacings
_MANY_SPOTS = 30_000  # beyond which the widest support would take gigabytes
_MOST_CANDIDATES = 6_000
_MOST_GENES = 1_500
_MOST_VALUES = 25_000_000  # spots x regional genes
_LEAST_COUNTS = 30
_LEAST_Z = 3.5
_DIMENSIONS, _MOST_PROGRAMMES = 64, 32
_NULL_DRAWS, _OVER_NULL = 6, 1.25
_GENES_PER_BLOCK = 64
_FITTED_PATTERNS = 32


@dataclass(frozen=True)
class Variation:
    """Patterns in space: first the programmes, then what they leave of single genes."""

    genes: np.ndarray  # the columns of all genes that vary
    loadings: np.ndarray  # (programmes, those genes)
    singles: np.ndarray  # places in `genes`
    variances: np.ndarray  # (types, patterns)
    support: float  # the distance, in spacings, at which correlation ends

    @classmethod
    def none(cls, n_types: int) -> "Variation":
        nothing = np.empty(0, np.int64)
        return cls(
            nothing, np.empty((0, 0), np.float32), nothing, np.empty((n_types, 0), np.float32), LEAST_SUPPORT
        )

    @property
    def kernel(self) -> Kernel:
        return Kernel("compact", self.support, 0.0, 0.0)

    def to_genes(self, patterns: np.ndarray) -> np.ndarray:
        """The change in each gene's share, from the value of each pattern."""
        # A sparse product adds in one order, however many rows there are; BLAS does not.
        changes = sparse.csr_matrix(patterns[:, : len(self.loadings)]) @ self.loadings
        changes[:, self.singles] += patterns[:, len(self.loadings) :]
        return changes

    def to_patterns(self, residuals: np.ndarray, projection: np.ndarray) -> np.ndarray:
        scores = residuals @ projection
        return np.hstack([scores, residuals[:, self.singles] - scores @ self.loadings[:, self.singles]])

    def pooled(self, by_gene: np.ndarray, projection: np.ndarray) -> np.ndarray:
        """A variance of each pattern, from that of each gene."""
        return np.hstack([by_gene @ projection**2, by_gene[:, self.singles]])

    def only(self, genes: np.ndarray) -> tuple["Variation", np.ndarray]:
        """The part that concerns these genes, and which patterns it keeps."""
        kept = np.isin(self.genes, genes)
        patterns = np.append(np.ones(len(self.loadings), bool), kept[self.singles])
        singles = (np.cumsum(kept) - 1)[self.singles[kept[self.singles]]]
        return Variation(
            self.genes[kept], self.loadings[:, kept], singles, self.variances[:, patterns], self.support
        ), patterns


def find_variation(
    by_gene: sparse.csr_matrix,
    sample: Mixtures,
    signatures: np.ndarray,
    gene_ranks: np.ndarray,
    n_spots: int,
    map_blocks: Map = map,
) -> tuple[Variation, np.ndarray]:
    """The patterns, and the (genes, programmes) matrix that turns residuals into programmes' scores.

    `by_gene` is the sample's counts, genes x spots.
    """
    totals = np.asarray(by_gene.sum(axis=1)).ravel()
    genes = np.lexsort((gene_ranks, -totals))[: min(_MOST_CANDIDATES, (totals >= _LEAST_COUNTS).sum())]
    pairs = _Pairs(sample)
    if not len(genes) or not len(pairs.first):
        return Variation.none(len(signatures)), np.empty((0, 0), np.float32)
    scaled, weighted = np.empty((2, len(sample.depths), len(genes)), np.float32)
    weights = np.sqrt(sample.trust / sample.trust.mean())[:, None]

    def scale(block: slice) -> np.ndarray:
        counts = by_gene[genes[block]].astype(np.float32).T.toarray(order="C")
        residuals = sample.residuals(counts, signatures[:, genes[block]])
        spreads = np.sqrt(sample.trust @ residuals**2 / sample.trust.sum()) + np.float32(1e-12)
        scaled[:, block] = residuals = residuals / spreads
        weighted[:, block] = np.clip(residuals * weights, -6, 6)
        return spreads

    blocks = [slice(start, start + _GENES_PER_BLOCK) for start in range(0, len(genes), _GENES_PER_BLOCK)]
    scales = np.concatenate(list(map_blocks(scale, blocks)))
    loadings = _programmes(sample, weighted, map_blocks)
    scores = scaled @ (np.linalg.pinv(loadings, rtol=1e-3) if len(loadings) else loadings.T)
    left = map_blocks(lambda block: pairs.agreement(scaled[:, block] - scores @ loadings[:, block]), blocks)
    agreement, error = np.concatenate(list(left), axis=2)
    alone = (agreement / np.maximum(error, 1e-30)).max(axis=0) / _LEAST_Z
    strength = np.where(alone > 1, alone, np.abs(loadings).max(axis=0, initial=0))
    kept = np.argsort(-strength, kind="stable")[
        : min(_MOST_GENES, _MOST_VALUES // n_spots, (strength > 0).sum())
    ]
    if not len(kept):
        return Variation.none(len(signatures)), np.empty((0, 0), np.float32)

    # Variances are fitted in units of each gene's spread, at which fourth powers still fit in float32.
    loadings, singles = loadings[:, kept], np.flatnonzero(alone[kept] > 1)
    projection = np.linalg.pinv(loadings, rtol=1e-3) if len(loadings) else loadings.T
    found = Variation(genes[kept], loadings, singles, np.empty(0), LEAST_SUPPORT)
    patterns, means = (
        found.to_patterns(scaled[:, kept], projection),
        signatures[:, found.genes] / scales[kept],
    )
    clearest = patterns[:, :_FITTED_PATTERNS]
    fitted = fit_kernel(sample.lattice, clearest / (clearest.std(axis=0) + 1e-12), sample.trust, "compact")
    widest = _MOST_SUPPORT if n_spots <= _MANY_SPOTS else LEAST_SUPPORT
    found = replace(found, support=float(np.clip(fitted.lengthscale, LEAST_SUPPORT, widest)))
    variances = pairs.attribute(patterns, found.kernel, found.pooled(means**2, projection))
    # A rare type's few pairs of spots can claim any variance, but a share cannot vary far beyond its mean.
    variances = np.minimum(variances, 9 * np.hstack([means @ np.abs(projection), means[:, singles]]) ** 2)
    variances[:, len(loadings) :] *= scales[kept][singles] ** 2
    found = replace(found, loadings=loadings * scales[kept], variances=variances.astype(np.float32))
    return found, projection / scales[kept, None]


def _programmes(sample: Mixtures, weighted: np.ndarray, map_types: Map) -> np.ndarray:
    """Directions in which one type's nearby spots agree by more than they do with their signs flipped."""
    left, sizes, directions = leading_components(weighted, _DIMENSIONS, n_rounds=4, seed=0)
    scores = left * sizes
    adjacent, second, third = (sample.lattice.reachable(hops).astype(np.float32) for hops in (1, 2, 3))
    near = adjacent + second + third
    near.setdiag(0)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (1 + _NULL_DRAWS, len(scores), 1))
    signs[0] = 1

    def lag(share: np.ndarray) -> list[np.ndarray]:
        holding = np.flatnonzero(share)
        between, parts = near[holding][:, holding], scores[holding] * share[holding, None] * signs[:, holding]
        return [part.T @ (between @ part) for part in parts]

    lagged = np.array(list(map_types(lag, sample.shares.T)))
    loadings: list[np.ndarray] = []
    while len(loadings) < min(_MOST_PROGRAMMES, len(sizes)):
        largest = np.linalg.eigvalsh(lagged)[:, :, -1]
        ratios = largest[:, 0] / (largest[:, 1:].max(axis=1) + 1e-4 * largest.max() + 1e-30)
        if ratios.max() < _OVER_NULL:
            break
        direction = np.linalg.eigh(lagged[ratios.argmax(), 0])[1][:, -1]
        rest = np.eye(len(sizes), dtype=np.float32) - np.outer(direction, direction)
        lagged = rest @ lagged @ rest
        loading, error = direction @ directions, 1 / np.linalg.norm(scores @ direction)
        loadings.append(loading * np.maximum(1 - (2 * error / (np.abs(loading) + 1e-12)) ** 2, 0))
    return np.array([row for row in loadings if row.any()], np.float32).reshape(-1, weighted.shape[1])


class _Pairs:
    """Adjacent spots, and how much of each type both hold."""

    def __init__(self, sample: Mixtures) -> None:
        pairs = sparse.triu(sample.lattice.links, 1).tocoo()
        self.first, self.second = first, second = pairs.row, pairs.col
        self._offsets = (
            sample.lattice.positions[first] - sample.lattice.positions[second]
        ) / sample.lattice.spacing
        self._design = sample.shares[first] * sample.shares[second]
        self._weighted = (self._design * (sample.trust[first] * sample.trust[second])[:, None]).T
        self._squared = self._weighted**2

    def agreement(self, values: np.ndarray) -> np.ndarray:
        """For each type and column, the weighted sum of the pairs' products, and its standard error."""
        products = values[self.first] * values[self.second]
        return np.stack(
            [self._weighted @ products, np.sqrt(self._squared @ np.square(products, out=products))]
        )

    def attribute(self, patterns: np.ndarray, kernel: Kernel, start: np.ndarray) -> np.ndarray:
        """Each type's variance, by multiplicative steps from equal variation relative to its expression.

        Where the spots cannot tell two types apart, the steps leave their ratio as it started.
        """
        agreement, error = self.agreement(patterns)
        evidence = np.maximum(agreement - 0.5 * error, 0)
        gram = (self._weighted @ (self._design * kernel.correlation(self._offsets)[:, None])).astype(
            np.float64
        )
        variances = start.astype(np.float64) + 1e-4 * start.max(axis=0)
        for _ in range(50):
            variances *= evidence / np.maximum(gram @ variances, 1e-30)
        return variances
