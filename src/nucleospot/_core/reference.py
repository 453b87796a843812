"""What the methods need to know of a single-cell reference, gathered in one pass over its cells."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nucleospot._core.deconvolution.columns import project
from nucleospot._core.kernels import Map, kernel

# Two halves of one type lie at about 1, in units of their own sampling error.
_LEAST_SEPARATION = 1.25
_SAME_PROFILE = 1e-4


@dataclass(frozen=True)
class ReferenceSummary:
    """Each type's expression over the shared genes. A cell is first divided by its total over them."""

    n_cells: np.ndarray  # (types,) cells with any counts; a large number for a signature table
    mean: np.ndarray  # (types, genes), each row sums to 1
    variance: np.ndarray  # (types, genes) between cells; 0 for a signature table
    coverage: np.ndarray  # (types, genes) the share of cells in which the gene was seen
    library_size: np.ndarray  # (types,) a cell's mean total over the shared genes
    library_variance: np.ndarray  # (types,) its variance between cells
    has_cells: bool = True  # False for a signature table


@kernel
def _add_cells(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
    cells: np.ndarray,
    by_gene: np.ndarray,
    of_type: np.ndarray,
) -> None:
    """Add cells of one type. Unsigned indices spare the test for negative ones."""
    for cell in cells:
        entries = range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1]))
        total = 0.0
        for entry in entries:
            total += values[entry] * (columns[np.uint32(indices[entry])] >= 0)
        if total == 0:
            continue
        of_type[0] += 1
        of_type[1] += total
        of_type[2] += total * total
        scale = 1 / total
        for entry in entries:
            gene, share = columns[np.uint32(indices[entry])], values[entry] * scale
            if gene >= 0 and share > 0:
                by_gene[np.uint32(gene), 0] += share
                by_gene[np.uint32(gene), 1] += share * share
                by_gene[np.uint32(gene), 2] += 1


class TypeMoments:
    """Running sums over blocks of cells. `columns` gives each column's gene, or -1."""

    def __init__(self, n_types: int, columns: np.ndarray, n_genes: int) -> None:
        self._columns = columns
        self._by_gene = np.zeros((n_types, n_genes, 3))
        self._by_type = np.zeros((n_types, 3))

    def add(self, cells: sparse.csr_matrix, codes: np.ndarray, map_types: Map = map) -> None:
        """Add cells, given each one's type. A code of -1 leaves a cell out."""
        columns, n_genes = self._columns, self._by_gene.shape[1]
        if np.count_nonzero(columns >= 0) > n_genes:  # repeated genes are summed before they are squared
            cells, columns = project(cells, columns, n_genes), np.arange(n_genes, dtype=np.int32)

        def add_type(code: int) -> None:  # one type's sums stay in the cache, and are no other thread's
            chosen, sums = np.flatnonzero(codes == code), (self._by_gene[code], self._by_type[code])
            _add_cells(cells.indptr, cells.indices, cells.data, columns, chosen, *sums)

        deque(map_types(add_type, np.unique(codes[codes >= 0])), maxlen=0)

    def summary(self) -> ReferenceSummary:
        n_cells = self._by_type[:, 0]
        n = np.maximum(n_cells, 1)[:, None]
        mean, square, coverage = (self._by_gene[..., moment] / n for moment in range(3))
        size, size_square = (self._by_type[:, 1:] / n).T
        unbiased = n / np.maximum(n - 1, 1) * (n > 1)
        variance = np.maximum(square - mean**2, 0) * unbiased
        size_variance = np.maximum(size_square - size**2, 0) * unbiased[:, 0]
        return ReferenceSummary(n_cells.astype(np.int64), mean, variance, coverage, size, size_variance)


def indistinguishable_pairs(summary: ReferenceSummary) -> np.ndarray:
    """Pairs of types whose chi-square distance is no more than sampling their cells would give."""
    weight = 1 / np.maximum(summary.mean.mean(axis=0), 1e-12)
    products = (summary.mean * weight) @ summary.mean.T
    distance = products.diagonal()[:, None] + products.diagonal() - 2 * products
    noise = summary.variance @ weight / summary.n_cells
    alike = distance < _LEAST_SEPARATION * (noise[:, None] + noise) + _SAME_PROFILE
    return np.argwhere(np.triu(alike, 1))
