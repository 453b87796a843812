"""Write a matrix of counts a block at a time."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import zarr
from scipy import sparse
from zarr.codecs import BloscCodec

_VALUES_PER_CHUNK, _HDF5_CHUNK = 2**20, 2**16


def write_counts(table: Any, blocks: Iterable[Any], shape: tuple[int, int], dtype: Any) -> None:
    """Write X into a zarr or HDF5 group, in AnnData's CSR encoding, holding one block of rows at a time."""
    if "X" in table:
        del table["X"]
    group = table.create_group("X")
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": list(shape)})
    data, indices = _GrowingArray(group, "data", dtype), _GrowingArray(group, "indices", np.int32)
    lengths = [np.zeros(1, np.int64)]
    for block in blocks:
        block = block if sparse.issparse(block) and block.format == "csr" else sparse.csr_matrix(block)
        data.append(block.data)
        indices.append(block.indices)
        lengths.append(np.diff(block.indptr))
    pointers = np.cumsum(np.concatenate(lengths))
    # With wider pointers, SciPy would widen the indices too as it loads them.
    indptr = _GrowingArray(group, "indptr", np.int32 if pointers[-1] < 2**31 else np.int64)
    indptr.append(pointers)
    for array in (data, indices, indptr):
        array.flush()


class _GrowingArray:
    """Writes whole chunks, since adding to a part of one means reading and compressing it again."""

    def __init__(self, group: Any, name: str, dtype: Any) -> None:
        if isinstance(group, zarr.Group):
            options: dict[str, Any] = {"chunks": (_VALUES_PER_CHUNK,), "compressors": _compressor(group)}
            self._stored: Any = group.create_array(name, shape=(0,), dtype=dtype, **options)
        else:
            self._stored = group.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(_HDF5_CHUNK,))
        self._waiting = np.empty(0, dtype)

    def append(self, values: np.ndarray) -> None:
        (chunk,) = self._stored.chunks
        head, rest = np.split(values, [-len(self._waiting) % chunk])
        self._waiting = np.concatenate([self._waiting, head], dtype=self._waiting.dtype, casting="same_kind")
        if len(rest):
            self.flush()
            whole, waiting = np.split(rest, [len(rest) // chunk * chunk])
            self._write(whole)
            self._waiting = waiting.astype(self._waiting.dtype)

    def flush(self) -> None:
        self._write(self._waiting)
        self._waiting = self._waiting[:0]

    def _write(self, values: np.ndarray) -> None:
        if len(values):
            start = self._stored.shape[0]
            self._stored.resize((start + len(values),))
            self._stored[start:] = values


def _compressor(group: zarr.Group) -> Any:
    if group.metadata.zarr_format == 2:
        from numcodecs import Blosc

        return Blosc("zstd", 1, Blosc.SHUFFLE)
    return BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
