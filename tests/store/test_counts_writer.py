import h5py
import numpy as np
import pytest
import zarr
from anndata.io import read_elem
from scipy import sparse

from nucleospot._store import counts


@pytest.mark.parametrize("kind", ["zarr 2", "zarr 3", "hdf5"])
@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_anndata_reads_what_is_written_in_blocks_of_any_size(tmp_path, monkeypatch, kind, density):
    monkeypatch.setattr(counts, "_VALUES_PER_CHUNK", 16)
    monkeypatch.setattr(counts, "_HDF5_CHUNK", 16)
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 9, (40, 8), np.int32) * (rng.random((40, 8)) < density)
    if kind == "hdf5":
        table = h5py.File(tmp_path / "table", "w")
    else:
        table = zarr.create_group(tmp_path / "table", zarr_format=int(kind[-1]))
    first, *others = np.split(dense, [1, 2, 2, 4, 5, 17, 18, 24])
    counts.write_counts(table, [first, *map(sparse.csr_matrix, others)], dense.shape, np.int32)
    written = read_elem(table["X"])
    assert written.dtype == written.indices.dtype == np.int32
    np.testing.assert_array_equal(written.toarray(), dense)
