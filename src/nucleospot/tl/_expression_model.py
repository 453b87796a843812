"""The fitted expression of each type in each place, as the cell table stores it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

from nucleospot._core.cells import regional
from nucleospot._core.cells.lattice import Lattice
from nucleospot._core.cells.mixtures import Mixtures
from nucleospot._core.cells.molecules import Profiles
from nucleospot._core.cells.regional import RegionalProcess
from nucleospot._core.cells.signatures import fit_signatures
from nucleospot._core.cells.variation import Variation, find_variation
from nucleospot._slide.counts import Counts
from nucleospot._tiling.execute import map_tasks, on_threads
from nucleospot._tiling.threads import map_threads, single_threaded

_SAMPLE_SPOTS = 5_000
_SAMPLE_COUNTS = 50_000_000
_SAMPLE_RUNS = 8


@dataclass(frozen=True)
class SpotCounts:
    """The counts of the lattice's spots."""

    counts: Counts
    rows: np.ndarray  # each of the lattice's spots in the table

    def take(self, spots: np.ndarray) -> sparse.csr_matrix:
        return self.counts.take(self.rows[spots])

    def depths(self) -> np.ndarray:
        return self._by_block(lambda block: np.asarray(block.sum(axis=1, dtype=np.float64)).ravel())

    def columns(self, genes: np.ndarray) -> np.ndarray:
        return self._by_block(lambda block: block[:, genes].toarray())

    def _by_block(self, reduce: Callable[[sparse.csr_matrix], np.ndarray]) -> np.ndarray:
        def part(block: tuple[int, int]) -> np.ndarray:
            return reduce(self.counts.rows(*block)).astype(np.float32)

        return np.concatenate(list(map_threads(part, self.counts.blocks())))[self.rows]


def gene_ranks(var: pd.DataFrame) -> np.ndarray:
    """Each gene's place by name, which does not change with the order of the columns."""
    return np.argsort(np.argsort(var.index.to_numpy(str), kind="stable"))


@dataclass(frozen=True)
class ExpressionModel:
    spots: Mixtures
    signatures: np.ndarray  # (types, genes), for imputed cells
    split_signatures: np.ndarray  # for splitting spots
    variation: Variation
    solved: np.ndarray  # (spots, patterns) weights of the processes; or (spots, genes) ratios to smooth
    smoothed: bool = False

    @classmethod
    def fixed(cls, spots: Mixtures, signatures: np.ndarray, for_split: np.ndarray) -> "ExpressionModel":
        """Each type is the same everywhere."""
        return cls(
            spots,
            signatures,
            for_split,
            Variation.none(len(signatures)),
            np.empty((len(spots.depths), 0), np.float32),
        )

    @classmethod
    def fit(cls, spots: Mixtures, counts: SpotCounts, reference: np.ndarray) -> "ExpressionModel":
        chosen = _sample(spots.depths)
        sample, by_gene = spots.subset(chosen), counts.take(chosen).T.tocsr()
        with single_threaded():
            fitted, for_split, signatures = fit_signatures(by_gene, sample, reference, map_threads)
            variation, projection = find_variation(
                by_gene, sample, fitted, gene_ranks(counts.counts.var), len(spots.depths), map_threads
            )
            del by_gene
            if not len(variation.genes):
                return cls.fixed(spots, signatures, for_split)
            fitted = fitted[:, variation.genes]
            values = variation.to_patterns(
                spots.residuals(counts.columns(variation.genes), fitted), projection
            )
            parts = (
                values,
                variation.variances,
                *(variation.pooled(fitted**power, projection) for power in (1, 2)),
            )
            process, step = RegionalProcess(spots, variation), regional.PATTERNS_PER_TASK
            process.system  # noqa: B018  built once, before the threads share it
        with on_threads():  # sending the covariances to a cluster would take longer than solving them
            solved = map_tasks(
                lambda start: process.solve(*(part[:, start : start + step] for part in parts)),
                range(0, values.shape[1], step),
                "Fitting regional expression",
            )
        return cls(spots, signatures, for_split, variation, np.hstack(solved))

    def by_smoothing(self, counts: SpotCounts) -> "ExpressionModel":
        """The same genes, from a kernel smoother in place of the processes."""
        genes, spots = self.variation.genes, self.spots
        expected = spots.depths[:, None] * (spots.shares @ self.signatures[:, genes])
        return replace(self, solved=counts.columns(genes) / expected, smoothed=True)

    def with_one_cell_per_type(self) -> "ExpressionModel":
        return replace(self, spots=replace(self.spots, cell_counts=self.spots.cell_counts > 0))

    def only(self, genes: np.ndarray) -> "ExpressionModel":
        """A quicker model that is right for these genes."""
        variation, patterns = self.variation.only(genes)
        return replace(self, variation=variation, solved=self.solved[:, patterns])

    @cached_property
    def process(self) -> RegionalProcess:
        return RegionalProcess(self.spots, self.variation)

    def profiles(
        self, points: np.ndarray, anchors: np.ndarray, types: np.ndarray, *, split: bool = False
    ) -> Profiles:
        signatures = self.split_signatures if split else self.signatures
        genes = self.variation.genes
        slots = np.full(self.signatures.shape[1], -1)
        slots[genes] = np.arange(len(genes))
        shares = np.empty((len(types), 0), np.float32)
        if len(genes):
            weights = self.process.weights(points, anchors, types, self.spots.shares)
            estimate = regional.smoothed_shares if self.smoothed else regional.posterior_shares
            shares = estimate(weights, types, signatures, self.variation, self.solved)
        return Profiles(signatures, types.astype(np.int64), slots, np.ascontiguousarray(shares, np.float32))

    def spot_profiles(self, spots: np.ndarray, types: np.ndarray) -> Profiles:
        return self.profiles(self.spots.lattice.positions[spots], spots, types, split=True)

    def uncertainty(self, points: np.ndarray, anchors: np.ndarray, types: np.ndarray) -> np.ndarray:
        """One over one plus the measured cells of the type nearby, each weighed by its closeness."""
        near = self.process.weights(points, anchors, types, self.spots.cell_counts)
        return 1 / (1 + np.asarray(near.sum(axis=1)).ravel())

    def measured_depths(self, spots: np.ndarray, types: np.ndarray) -> np.ndarray:
        mixtures = self.spots
        depths = mixtures.depths[spots] * mixtures.shares[spots, types] / mixtures.cell_counts[spots, types]
        return depths.astype(np.float64)

    def imputed_depths(self, points: np.ndarray, types: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's depth if it lay in the nearest spot with cells, and that spot's number of cells."""
        held = np.flatnonzero(self.spots.cell_counts.any(axis=1))
        shares, cell_counts = self.spots.shares[held], self.spots.cell_counts[held]
        sizes = (cell_counts.sum(axis=1) @ shares + 1) / (cell_counts.sum(axis=0) + 1)
        nearest = KDTree(self.spots.lattice.positions[held]).query(points)[1]
        return (self.spots.depths[held] / (cell_counts @ sizes))[nearest] * sizes[types], cell_counts.sum(
            axis=1
        )[nearest]

    def to_uns(self, rows: np.ndarray) -> dict[str, Any]:
        return {
            "spot_rows": rows,
            "spot_depths": self.spots.depths,
            "rna_shares": self.spots.shares,
            "signatures": self.signatures,
            "split_signatures": self.split_signatures,
            "variation": asdict(self.variation),
            "weights": self.solved,
        }

    @classmethod
    def from_uns(
        cls, stored: dict[str, Any], lattice: Lattice, rows: np.ndarray, cell_counts: np.ndarray
    ) -> "ExpressionModel":
        by_row = np.argsort(stored["spot_rows"])
        order = by_row[np.searchsorted(stored["spot_rows"], rows, sorter=by_row)]
        spots = Mixtures(lattice, stored["rna_shares"][order], cell_counts, stored["spot_depths"][order])
        return cls(
            spots,
            stored["signatures"],
            stored["split_signatures"],
            Variation(**stored["variation"]),
            stored["weights"][order],
        )


def _sample(depths: np.ndarray) -> np.ndarray:
    """A bounded sample of spots, in runs along their curve so that they keep their neighbours."""
    size = min(_SAMPLE_SPOTS, int(_SAMPLE_COUNTS / depths.mean()) + 1)
    period = -(-len(depths) // _SAMPLE_RUNS)
    return np.flatnonzero(np.arange(len(depths)) % period < period * size / len(depths))
