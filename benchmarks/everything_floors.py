"""What no implementation could do without: reading the input, writing the output, and the arithmetic.

Reads and writes are timed with the plain library call, through the same interface. Arithmetic is counted,
and priced at the rate that one core of this machine shows for that kind of work, times the cores.
"""

import io
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property

import anndata
import dask
import fsspec
import h5py
import matplotlib.pyplot as plt
import measuring
import numpy as np
import shapely
import zarr
from scipy import sparse
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

import nucleospot as ns

N_CORES = len(os.sched_getaffinity(0))


def seconds(function):
    return measuring.call(function, repeat_within=0.2).seconds


def rates():
    """Seconds for one unit of each kind of work, on all cores."""
    rng = np.random.default_rng(0)
    square, values, points = np.ones((1_500, 1_500), np.float32), rng.random(2**23), rng.random((2**17, 2))
    matrix = sparse.random(4_000, 4_000, 0.1, "csr", np.float32, rng)
    tree, rings = KDTree(points), rng.random((20_000, 32, 2))
    work = {
        "dense": (lambda: square @ square, 2 * 1_500**3),  # operations in a matrix product
        "sparse": (lambda: matrix @ np.ones((4_000, 16), np.float32), 2 * 16 * matrix.nnz),
        "bytes": (values.copy, values.nbytes),  # copied into new memory
        "logs": (lambda: np.log(values), len(values)),
        "draws": (lambda: rng.random(len(values), np.float32), len(values)),
        "counts": (lambda: rng.poisson(values[: 2**21]), 2**21),  # drawn from a distribution
        "sorted": (lambda: np.argsort(values[: 2**20].reshape(-1, 1_024)), 2**20),
        "neighbours": (lambda: tree.query(points, 4), 4 * len(points)),
        "vertices": (lambda: shapely.polygons(rings), rings.size / 2),  # made into polygons
    }
    with threadpool_limits(1):
        return {name: seconds(function) / units / N_CORES for name, (function, units) in work.items()}


@cache
def start(*libraries):
    """Starting Python and importing the libraries that define a command's input and its model."""
    code = "; ".join(["pass", *(f"import {name}" for name in libraries)])
    return seconds(lambda: subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True))


class Floors:
    """The parts of the floors of one slide through one interface, each in seconds."""

    def __init__(self, bench, prices):
        self._bench, self._prices = bench, prices

    def work(self, **units):
        return sum(self._prices[kind] * number for kind, number in units.items())

    def _read(self, path):
        group = zarr.open_group(self._bench.store, mode="r", use_consolidated=False)
        return seconds(lambda: anndata.io.read_elem(group[path]))

    def _matrix(self, table):
        if self._bench.in_memory:
            return self.work(bytes=8 * self._bench.sdata[table].X.nnz)
        return self._read(f"tables/{table}/X")

    @cached_property
    def counts(self):
        return self._matrix("table")

    @cached_property
    def cell_counts(self):
        return self._matrix("cell_table")

    @cached_property
    def reference(self):
        if self._bench.in_memory:
            return self.work(bytes=8 * self._bench.reference.X.nnz)

        def read():
            with fsspec.open(self._bench.reference) as file, h5py.File(io.BytesIO(file.read())) as root:
                anndata.io.read_elem(root)

        return seconds(
            read if self._bench.interface == "s3" else lambda: anndata.read_h5ad(self._bench.reference)
        )

    def raster(self, array):
        with ThreadPoolExecutor(N_CORES) as pool:
            blocks = array.to_delayed().ravel()
            return seconds(lambda: list(pool.map(lambda block: block.compute(scheduler="sync").size, blocks)))

    @cached_property
    def image(self):
        return self.raster(self._bench.sdata["image"]["scale0"]["image"].data)

    @cached_property
    def outlines(self):
        return seconds(
            lambda: shapely.get_coordinates(self._bench.sdata["nucleus_boundaries"].geometry.array)
        )

    @cached_property
    def small_results(self):
        """Reading all that the store holds but its rasters and its matrices of counts."""
        import geopandas

        def read():
            root = zarr.open_group(self._bench.store, mode="r")
            for _, table in root["tables"].groups():
                for slot in ("obs", "var", "obsm", "uns"):
                    anndata.io.read_elem(table[slot])
            for name in root["shapes"].group_keys():
                with fsspec.open(f"{self._bench.store}/shapes/{name}/shapes.parquet") as file:
                    geopandas.read_parquet(file)

        return 0.0 if self._bench.in_memory else seconds(read)

    def write(self, sdata):
        """spatialdata's own writing of elements that are already in memory, and sending the files."""

        def write():
            with tempfile.TemporaryDirectory() as folder, dask.config.set(scheduler="threads"):
                sdata.write(f"{folder}/floor.zarr", update_sdata_path=False)
                if self._bench.interface == "s3":
                    fsspec.filesystem("s3").put(
                        f"{folder}/floor.zarr", self._bench.new_path(), recursive=True
                    )

        return seconds(write)

    def write_file(self, write):
        def whole():
            with fsspec.open(self._bench.new_path(), "wb") as file:
                write(file)

        return seconds(whole)

    @cached_property
    def report(self):
        """Its five maps and two charts, and reading the outlines."""
        sdata = self._bench.sdata
        charts = drawing(ns.pl.signatures(sdata)) + drawing(ns.pl.colocalization(sdata))
        return 5 * drawing(ns.pl.dominant_type(sdata)) + charts + self.outlines


def save(axes):
    """Matplotlib draws nothing until the figure is shown."""
    figure = np.ravel(axes)[0].figure
    figure.savefig(io.BytesIO(), dpi=100)
    plt.close(figure)
    return figure


def drawing(axes):
    """Writing a plot's output once: Matplotlib's drawing of the finished figure, with its layout settled."""
    save(axes).set_layout_engine(None)
    return seconds(lambda: save(axes))
