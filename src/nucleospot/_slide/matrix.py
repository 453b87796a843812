"""Rows of any kind of matrix that an AnnData can hold, as CSR, without reading the rest."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from nucleospot._core.csr import csr_view
from nucleospot._errors import NucleospotError
from nucleospot._store.tables import stored_matrix

BLOCK_VALUES = 2**22
_BLOCK_ROWS = 2**16
# A file stored by columns is scanned once for each block of rows, so its blocks are as large as is safe.
_SCANNED_BLOCK_VALUES = 3 * 2**23


def _as_csr(block: Any) -> sparse.csr_matrix:
    if sparse.issparse(block):
        block = block.tocsr()
        return csr_view(block.data, block.indices, block.indptr, block.shape[1])
    block = np.asarray(block)
    n_rows, n_columns = block.shape
    places = np.flatnonzero(block != 0)
    indptr = np.searchsorted(places, np.arange(n_rows + 1) * n_columns)
    columns = places - np.repeat(np.arange(n_rows) * n_columns, np.diff(indptr))
    return csr_view(_widened(block.ravel()[places]), columns, indptr, n_columns)


def _widened(values: np.ndarray) -> np.ndarray:
    """Values in a number type that SciPy takes, and in which sums do not wrap."""
    if values.dtype.itemsize >= 4:
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int32)


def _cut(offsets: np.ndarray, most_values: int, most_rows: int) -> list[tuple[int, int]]:
    """Ranges of bounded size, given the number of values before each row."""
    edges, n_rows = [0], len(offsets) - 1
    while (start := edges[-1]) < n_rows:
        stop = int(np.searchsorted(offsets, int(offsets[start]) + most_values, side="right")) - 1
        edges.append(min(max(stop, start + 1), start + most_rows))
    return list(pairwise(edges))


class Rows:
    """A matrix that can be sliced by rows: NumPy, HDF5, zarr or Dask."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix
        self.shape: tuple[int, int] = matrix.shape
        self.dtype: np.dtype = matrix.dtype
        self.in_memory = isinstance(matrix, np.ndarray)

    def offsets(self) -> np.ndarray:
        """The number of stored values before each row, and after the last."""
        return np.arange(self.shape[0] + 1) * self.shape[1]

    def blocks(self) -> list[tuple[int, int]]:
        if sparse.issparse(getattr(self._matrix, "_meta", None)):  # Dask computes whole chunks in any case
            edges = np.cumsum([0, *self._matrix.chunks[0]])
            return list(pairwise(np.union1d(edges, np.arange(0, self.shape[0], _BLOCK_ROWS)).tolist()))
        return _cut(self.offsets(), 4 * BLOCK_VALUES, _BLOCK_ROWS)

    def read(self, start: int, stop: int) -> sparse.csr_matrix:
        block = self._matrix[start:stop]
        # Often called inside a task, where a second scheduler would compete with the first.
        return _as_csr(block.compute(scheduler="synchronous") if hasattr(block, "dask") else block)

    def take(self, rows: np.ndarray) -> sparse.csr_matrix:
        if (np.diff(rows) < 0).any():
            ascending, places = np.unique(rows, return_inverse=True)
            return self.take(ascending)[places]
        groups = np.split(rows, np.searchsorted(rows, [stop for _, stop in self.blocks()]))
        parts = [self.read(group[0], group[-1] + 1)[group - group[0]] for group in groups if len(group)]
        return sparse.vstack(parts, format="csr") if parts else sparse.csr_matrix((0, self.shape[1]))


class _CompressedRows(Rows):
    """The three arrays of a CSR matrix, in memory or in a file."""

    def __init__(self, data: Any, indices: Any, indptr: Any, n_columns: int) -> None:
        self._data, self._indices, self._indptr = data, indices, np.asarray(indptr[:], np.int64)
        self.shape = (len(self._indptr) - 1, n_columns)
        self.dtype = data.dtype
        self.in_memory = isinstance(data, np.ndarray)

    def offsets(self) -> np.ndarray:
        return self._indptr

    def blocks(self) -> list[tuple[int, int]]:
        return _cut(self._indptr, BLOCK_VALUES, _BLOCK_ROWS)

    def read(self, start: int, stop: int) -> sparse.csr_matrix:
        indptr = self._indptr[start : stop + 1]
        stored = slice(int(indptr[0]), int(indptr[-1]))
        data = _widened(self._data[stored])
        indices = self._indices[stored]
        # Compiled code would follow a damaged index out of its arrays.
        if not self.in_memory and len(indices) and not 0 <= indices.min() <= indices.max() < self.shape[1]:
            raise NucleospotError(
                "A file's sparse matrix points outside its own shape. Write the file again."
            )
        return csr_view(data, indices, indptr - indptr[0], self.shape[1])

    def take(self, rows: np.ndarray) -> sparse.csr_matrix:
        if self.in_memory and self.dtype.itemsize >= 4:
            return self.read(0, self.shape[0])[rows]
        return super().take(rows)


class _CompressedColumns(Rows):
    """A CSC matrix in a file."""

    def __init__(self, transposed: _CompressedRows) -> None:
        self._transposed = transposed
        self.shape = (transposed.shape[1], transposed.shape[0])
        self.dtype = transposed.dtype
        self.in_memory = False

    def blocks(self) -> list[tuple[int, int]]:
        if self._transposed.offsets()[-1] <= _SCANNED_BLOCK_VALUES:
            return [(0, self.shape[0])]
        return _cut(self._true_offsets, _SCANNED_BLOCK_VALUES, self.shape[0])

    @cached_property
    def _true_offsets(self) -> np.ndarray:
        """They take a scan to find, but an atlas of several protocols has rows of very different sizes."""
        sizes = sum(np.bincount(columns.indices, minlength=self.shape[0]) for columns in self._columns())
        return np.append(0, np.cumsum(sizes))

    def _columns(self) -> Iterator[sparse.csr_matrix]:
        return (self._transposed.read(*block) for block in self._transposed.blocks())

    def _select(self, rows: slice | np.ndarray) -> sparse.csr_matrix:
        return _as_csr(sparse.vstack([columns[:, rows] for columns in self._columns()], format="csr").T)

    def read(self, start: int, stop: int) -> sparse.csr_matrix:
        return self._select(slice(start, stop))

    def take(self, rows: np.ndarray) -> sparse.csr_matrix:
        return self._select(rows)


def open_rows(matrix: Any) -> Rows:
    """Wrap a dense, sparse, file-backed or Dask matrix. Nothing in a file is read but its row pointers."""
    matrix = stored_matrix(matrix)
    if sparse.issparse(matrix):
        matrix = matrix.tocsr()
        return _CompressedRows(matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])
    if hasattr(matrix, "to_memory"):  # anndata's sparse_dataset
        arrays = (matrix.group["data"], matrix.group["indices"], matrix.group["indptr"])
        if matrix.format == "csr":
            return _CompressedRows(*arrays, matrix.shape[1])
        return _CompressedColumns(_CompressedRows(*arrays, matrix.shape[0]))
    return Rows(matrix)
