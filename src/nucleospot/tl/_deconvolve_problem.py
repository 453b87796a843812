"""Give a deconvolution method its view of the slide, reading counts one block at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np
from scipy import sparse

from nucleospot._core.csr import row_range
from nucleospot._core.deconvolution.columns import columns_of, gene_salts, project, survey
from nucleospot._core.deconvolution.problem import Batch, Result
from nucleospot._slide.counts import Counts
from nucleospot._slide.genes import GeneMatch
from nucleospot._slide.reference import Reference
from nucleospot._slide.spots import Spots
from nucleospot._tiling.execute import active_client, as_task, compute_tasks

_BLOCKS_BETWEEN_CHOICES = 16
_delayed = partial(dask.delayed, pure=False, traverse=False)


@dataclass(frozen=True)
class _Reader:
    """Counts on a chosen list of genes."""

    counts: Counts
    columns: np.ndarray
    n_genes: int

    def only(self, genes: np.ndarray | None) -> "_Reader":
        if genes is None:
            return self
        return _Reader(self.counts, columns_of(genes, self.n_genes)[self.columns], len(genes))

    def block(self, start: int, stop: int) -> sparse.csr_array:
        return project(self.counts.rows(start, stop), self.columns, self.n_genes)

    def rows(self, rows: np.ndarray) -> sparse.csr_array:
        return project(self.counts.take(rows), self.columns, self.n_genes)

    def survey(self, start: int, stop: int, salts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return survey(self.counts.rows(start, stop), self.columns, salts)


class SlideProblem:
    """A `Problem` on the user's spots and reference."""

    def __init__(
        self, spots: Spots, counts: Counts, genes: GeneMatch, reference: Reference, seed: int, device: str
    ) -> None:
        self.reference = reference.summarise(genes)
        self.types = [str(label) for label in reference.types]
        self.positions = spots.positions
        self.sections = np.asarray(spots.sections.codes)
        self.seed, self.device = seed, device
        counts = counts if active_client() else counts.held()  # workers read for themselves
        self._spots = _Reader(counts, genes.spot_columns, len(genes.names))
        self._cells = _Reader(reference.counts, genes.reference_columns, len(genes.names))
        self._cell_codes = reference.codes
        self._salts = gene_salts(self.reference.mean.mean(axis=0), seed)
        reader = _delayed(self._spots)
        tasks = [_delayed(_Reader.survey)(reader, *block, self._salts) for block in counts.blocks()]
        totals, keys, gene_totals = zip(*compute_tasks(tasks, "Reading the spots"), strict=True)
        self.totals, self._keys = np.concatenate(totals), np.concatenate(keys)
        self.gene_totals = np.sum(gene_totals, axis=0)

    def sample(self, size: int) -> np.ndarray:
        rows = np.flatnonzero(self.totals > 0)
        if len(rows) > size:
            rows = rows[self._keys[rows] <= np.partition(self._keys[rows], size)[size]]
        return rows[np.lexsort((*self.positions[rows].T, self.sections[rows], self._keys[rows]))[:size]]

    def read(self, rows: np.ndarray, genes: np.ndarray | None = None) -> sparse.csr_array:
        return self._spots.only(genes).rows(rows)

    def reference_cells(self, per_type: int, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cells, codes, kept = self._cells, self._cell_codes, []
        columns = cells.only(genes).columns
        # Not as tasks: a reference in an open HDF5 file cannot travel to a cluster.
        for start, stop in cells.counts.blocks():
            block = cells.counts.rows(start, stop)
            totals, keys, _ = survey(block, cells.columns, self._salts)
            rows = _lowest_keys(keys, np.where(totals > 0, codes[start:stop], -1), per_type)
            kept.append(
                (project(block[rows], columns, len(genes)), totals[rows], keys[rows], codes[start + rows])
            )
            if len(kept) == _BLOCKS_BETWEEN_CHOICES:
                kept = [_chosen(kept, per_type)]
        counts, totals, _, codes = _chosen(kept, per_type)
        return counts.toarray(), totals, codes

    def map(
        self,
        solve: Callable[[Batch], Result],
        genes: np.ndarray | None,
        *,
        batch_size: int,
        neighbours: np.ndarray | None = None,
    ) -> list[Result]:
        # Each becomes one key of the graph, so a cluster receives it once.
        reader, solver = _delayed(self._spots.only(genes)), _delayed(as_task(solve))
        tasks = []
        for start, stop in self._spots.counts.blocks():
            block = _delayed(_Reader.block)(reader, start, stop)
            for first in range(start, stop, batch_size):
                rows = slice(first, min(first + batch_size, stop))
                nearby = None if neighbours is None else (reader, neighbours[rows])
                tasks.append(_delayed(_solve_batch)(solver, block, start, rows, nearby))
        return compute_tasks(tasks, "Deconvolving")


def _lowest_keys(keys: np.ndarray, codes: np.ndarray, per_type: int) -> np.ndarray:
    """Each type's rows with the lowest keys, by type and then by key. A code of -1 is left out."""
    rows = np.flatnonzero(codes >= 0)
    rows = rows[np.lexsort((keys[rows], codes[rows]))]
    return rows[np.arange(len(rows)) - np.searchsorted(codes[rows], codes[rows]) < per_type]


def _chosen(candidates: list[tuple[Any, ...]], per_type: int) -> tuple[Any, ...]:
    """One sample from several, each of counts, totals, keys and codes."""
    counts, *columns = zip(*candidates, strict=True)
    totals, keys, codes = map(np.concatenate, columns)
    rows = _lowest_keys(keys, codes, per_type)
    return sparse.vstack(counts, format="csr")[rows], totals[rows], keys[rows], codes[rows]


def _solve_batch(
    solve: Callable[[Batch], Any],
    block: sparse.csr_array,
    block_start: int,
    rows: slice,
    nearby: tuple[_Reader, np.ndarray] | None,
) -> Any:
    counts = row_range(block, rows.start - block_start, rows.stop - block_start)
    batch = Batch(rows, counts)
    if nearby is not None:
        reader, neighbours = nearby
        needed = np.unique(neighbours[neighbours >= 0])
        places = np.where(neighbours >= 0, np.searchsorted(needed, neighbours), -1)
        batch = Batch(rows, counts, places, reader.rows(needed))
    return solve(batch)
