"""A sparse matrix of whole counts that is made a block of rows at a time."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import dask.array as da
import numpy as np
from scipy import sparse

from nucleospot._tiling.threads import stream_blocks

_COUNTS_PER_BLOCK = 3_000_000
_ROWS_PER_BLOCK = (256, 32_768)


def block_edges(n_rows: int, counts_per_row: float) -> list[int]:
    step = int(np.clip(_COUNTS_PER_BLOCK / max(counts_per_row, 1), *_ROWS_PER_BLOCK))
    return [*range(0, n_rows, step), n_rows]


def lazy_rows(
    fill: Callable[[int, int], sparse.csr_matrix], edges: Sequence[int], n_columns: int
) -> da.Array:
    """`fill(start, stop)` gives the int32 rows between two edges."""
    name = f"cell-counts-{uuid.uuid4().hex}"
    graph = {(name, number, 0): (partial(fill, *rows),) for number, rows in enumerate(pairwise(edges))}
    chunks = (tuple(np.diff(edges).tolist()), (n_columns,))
    return da.Array(graph, name, chunks, meta=sparse.csr_matrix((0, 0), dtype=np.int32))


def load_rows(matrix: Any, description: str) -> sparse.csr_matrix:
    """Compute a lazy matrix, in little more memory than the result takes."""
    arrays, lengths, n = [np.empty(0, matrix.dtype), np.empty(0, np.int32)], [np.zeros(1, np.int64)], 0
    for block in stream_blocks(matrix, description):
        if n == 0:  # fresh memory fills several times faster than enlarged memory, and is free until then
            expected = int(1.25 * block.nnz * matrix.shape[0] / max(block.shape[0], 1))
            arrays = [np.empty(expected, array.dtype) for array in arrays]
        for array, part in zip(arrays, (block.data, block.indices), strict=True):
            array.resize(max(len(array), n + block.nnz), refcheck=False)  # in place, without a second copy
            array[n : n + block.nnz] = part
        lengths.append(np.diff(block.indptr))
        n += block.nnz
    for array in arrays:
        array.resize(n, refcheck=False)
    return sparse.csr_matrix((*arrays, np.cumsum(np.concatenate(lengths))), matrix.shape)
