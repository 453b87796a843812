"""Passes over a block of counts that do not depend on the order of its columns.

`columns` gives each column's gene, or -1 for a column to leave out. Several columns may share a gene.
"""

import numpy as np
from scipy import sparse

from nucleospot._core.kernels import kernel


@kernel
def _project(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    kept_values = np.empty(len(values) + 1, np.float32)
    genes = np.empty(len(values) + 1, np.int32)
    starts = np.zeros(len(indptr), np.int32)
    kept = np.uint64(0)  # unsigned indices spare the test for negative ones
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            gene = columns[np.uint64(indices[entry])]
            # Always written and sometimes overwritten, because a branch here cannot be predicted.
            genes[kept], kept_values[kept] = gene, values[entry]
            kept += np.uint64(gene >= 0)
        starts[row + 1] = kept
    return kept_values[:kept], genes[:kept], starts


def project(block: sparse.csr_array, columns: np.ndarray, n_genes: int) -> sparse.csr_array:
    """The block as float32 rows x genes, with repeated genes summed. Its indices may be unsorted."""
    arrays = _project(block.indptr, block.indices, block.data, columns)
    projected = sparse.csr_array(arrays, shape=(block.shape[0], n_genes))
    if np.count_nonzero(columns >= 0) > n_genes:
        projected.sum_duplicates()
    return projected


def columns_of(genes: np.ndarray, n_genes: int) -> np.ndarray:
    """For each of `n_genes` genes its place in `genes`, or -1. One more entry, the last, maps -1 to -1."""
    places = np.full(n_genes + 1, -1, np.int32)
    places[genes] = np.arange(len(genes))
    return places


@kernel
def _survey(
    indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, salts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    totals = np.zeros(len(indptr) - 1)
    keys = np.zeros(len(indptr) - 1, np.uint64)
    column_totals = np.zeros(len(salts))
    for row in range(len(totals)):
        total, key = 0.0, np.uint64(0)
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column, value = np.uint64(indices[entry]), values[entry]
            column_totals[column] += value
            total += value if salts[column] else 0
            key += salts[column] * np.uint64(np.int64(value * 64))
        totals[row], keys[row] = total, key
    return totals, keys, column_totals


def gene_salts(abundances: np.ndarray, seed: int) -> np.ndarray:
    """A random number for each gene, drawn by its rough abundance so that its name does not matter."""
    classes = np.round(-16 * np.log2(np.clip(abundances, 2.0**-40, 1))).astype(np.intp)
    return np.random.default_rng(seed).integers(1, 2**64, 16 * 40 + 1, np.uint64)[classes]


def survey(
    block: sparse.csr_array, columns: np.ndarray, salts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's total, each row's key, and each gene's total.

    A key is a random number that depends only on the row's counts, so the rows with the lowest keys are a
    sample that does not depend on the order of the rows.
    """
    by_column = np.append(salts, np.uint64(0))[columns]
    totals, keys, column_totals = _survey(block.indptr, block.indices, block.data, by_column)
    keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)  # no longer linear in the counts
    return totals, keys, np.bincount(columns + 1, column_totals, len(salts) + 1)[1:]
