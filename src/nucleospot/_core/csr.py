"""What SciPy's CSR matrices lack: parts and rearrangements that copy no values."""

from typing import Any

import numpy as np
from scipy import sparse


def csr_view(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, n_columns: int, kind: type = sparse.csr_matrix
) -> sparse.csr_matrix:
    """A CSR matrix on these very arrays. SciPy's constructor would copy slices of larger ones."""
    index_type = np.int32 if len(data) < 2**31 else np.int64
    matrix = kind((len(indptr) - 1, n_columns), dtype=data.dtype)
    matrix.data = data
    matrix.indices = indices.astype(index_type, copy=False)
    matrix.indptr = indptr.astype(index_type, copy=False)
    return matrix


def row_range(matrix: Any, start: int, stop: int) -> Any:
    """`matrix[start:stop]`, without SciPy's test of every entry's column."""
    starts = matrix.indptr[start : stop + 1]
    entries = slice(starts[0], starts[-1])
    arrays = matrix.data[entries], matrix.indices[entries], starts - starts[0]
    return csr_view(*arrays, matrix.shape[1], type(matrix))


def place_rows(matrix: sparse.csr_matrix, rows: np.ndarray, n_rows: int) -> sparse.csr_matrix:
    """A taller matrix with these as its ascending `rows`. The others are empty."""
    lengths = np.zeros(n_rows + 1, np.int64)
    lengths[rows + 1] = np.diff(matrix.indptr)
    return csr_view(matrix.data, matrix.indices, np.cumsum(lengths), matrix.shape[1])


def entry_rows(matrix: sparse.csr_matrix) -> np.ndarray:
    """The row of each stored value."""
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))
