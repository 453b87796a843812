"""Every public function, in the order of a run, with its floor if it has no peer."""

import tempfile
import uuid
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import anndata
import dask.array as da
import measuring
import numpy as np
import pandas as pd
from everything_floors import drawing, save, seconds, start
from everything_inputs import MICRONS_PER_PIXEL, N_GENES, N_TYPES
from spatialdata import SpatialData

import nucleospot as ns

TYPES = {"cell_type_key": "cell_type"}
N_ASKED_GENES = 20
RESULTS = ("spot_proportions", "nucleus_boundaries", "nucleus_labels", "cell_boundaries", "cell_labels")
# Later cases build on these.
NEEDED = (
    *("im.segment_nuclei", "im.expand_nuclei", "tl.deconvolve", "tl.count_cells", "tl.assign_cell_types"),
    *("tl.decompose", "tl.impute", "io.write"),
)


class Case(NamedTuple):
    name: str
    call: Callable[[], object]
    floor: Callable[[], float] | None = None  # None where a peer does the same work
    repeatable: bool = True


class Bench:
    """One slide through one interface. `place` is a folder or a bucket's prefix that holds a fresh copy."""

    def __init__(self, interface, place, n_spots):
        self.interface, self.place, self.n_spots = interface, place, n_spots
        self.in_memory, self.store = interface == "memory", f"{place}/slide.zarr"
        self.reference = f"{place}/reference.h5ad"
        if self.in_memory:
            self.reference = anndata.read_h5ad(self.reference)
        self.sdata = self.open("slide.zarr")

    def open(self, name):
        sdata = ns.io.read(f"{self.place}/{name}")
        return loaded(sdata, [name for _, name, _ in sdata.gen_elements()]) if self.in_memory else sdata

    def new_path(self, suffix=""):
        return f"{self.place}/out/{uuid.uuid4().hex}{suffix}"

    @property
    def n_cells(self):
        return len(self.sdata["nucleus_boundaries"])

    @cached_property
    def shares(self):
        return ns.get.proportions(self.sdata)


def loaded(sdata, names):
    """These elements in an object without a store, with nothing left to read or compute."""

    def load(element):
        if isinstance(element, anndata.AnnData):
            return element.to_memory()
        if not hasattr(element, "children"):
            return element
        tree = element.copy()
        for level in tree.children.values():
            level["image"].data = da.from_array(
                level["image"].data.compute(), level["image"].chunks, name=False
            )
        return tree

    return SpatialData.init_from_elements({name: load(sdata[name]) for name in names}, attrs=sdata.attrs)


def cases(bench, floors):
    """Later cases use what earlier ones made, so each must be called before the next is taken."""
    yield from _reference(bench)
    yield from _steps(bench, floors)
    if not bench.in_memory:
        yield from _store(bench, floors)
    yield from _results(bench, floors)
    if bench.interface != "cluster":  # these never use the workers
        yield from _files(bench, floors)
        yield from _plots(bench, floors)
    if bench.in_memory:
        yield from _arrays(bench, floors)
        yield from _simulations(bench, floors)
    yield from _other_input(bench, floors)


def _reference(bench):
    yield Case("pp.select_markers", partial(ns.pp.select_markers, bench.reference, **TYPES))
    yield Case("pp.signatures", partial(ns.pp.signatures, bench.reference, **TYPES))


def _steps(bench, floors):
    sdata, deconvolve = bench.sdata, partial(ns.tl.deconvolve, bench.sdata, bench.reference, **TYPES)
    yield Case("im.segment_nuclei", partial(ns.im.segment_nuclei, sdata, model="bundled"))
    yield Case("im.expand_nuclei", partial(ns.im.expand_nuclei, sdata))
    yield Case("tl.deconvolve, spotiphy", partial(deconvolve, method="spotiphy"))

    def sonar_floor():
        # Two starts of ten Newton steps, each with three logarithms and a Hessian's share for every gene.
        terms = 20 * bench.n_spots * len(sdata["spot_proportions"].uns["signature_genes"])
        return floors.counts + floors.reference + floors.work(logs=3 * terms, dense=terms * N_TYPES**2)

    yield Case("tl.deconvolve, sonar", partial(deconvolve, method="sonar"), sonar_floor)
    yield Case("tl.deconvolve", deconvolve)
    yield Case("tl.count_cells", partial(ns.tl.count_cells, sdata))
    yield Case("tl.assign_cell_types", partial(ns.tl.assign_cell_types, sdata))
    yield Case("tl.decompose", partial(ns.tl.decompose, sdata, bench.reference, **TYPES))
    yield Case("tl.impute, types alone", partial(ns.tl.impute, sdata, lazy=True, inplace=False))

    def impute_floor():
        n_imputed = (sdata["cell_table"].obs["origin"] == "imputed").sum()
        return floors.counts + floors.work(draws=n_imputed * N_GENES, bytes=8 * sdata["cell_table"].X.nnz)

    yield Case("tl.impute", partial(ns.tl.impute, sdata), impute_floor)


def _store(bench, floors):
    def floor():
        return floors.write(loaded(bench.sdata, [*RESULTS, "cell_table"]))

    yield Case("io.write", partial(ns.io.write, bench.sdata), floor, repeatable=False)
    yield Case("io.read", partial(ns.io.read, bench.store), lambda: floors.small_results)
    bench.sdata = ns.io.read(bench.store)


def _results(bench, floors):
    sdata, n_values = bench.sdata, bench.n_spots * N_TYPES
    genes = sdata["table"].var_names[:N_ASKED_GENES]
    yield Case(
        "get.proportions",
        partial(ns.get.proportions, sdata),
        lambda: floors.work(bytes=4 * n_values) + _frame(bench.shares),
    )
    yield Case(
        "get.expression",
        partial(ns.get.expression, sdata, genes),
        lambda: floors.counts + floors.outlines + floors.work(neighbours=19 * bench.n_cells),
    )
    n_scores = bench.n_spots * N_TYPES * (N_TYPES - 1) // 2
    yield Case(
        "tl.colocalize",
        partial(ns.tl.colocalize, sdata),
        lambda: floors.work(neighbours=7 * bench.n_spots, sorted=8 * n_values, sparse=14 * n_scores),
    )


def _frame(frame):
    return seconds(lambda: pd.DataFrame(frame.to_numpy(), frame.index, list(frame.columns)))


def _files(bench, floors):
    sdata, cells = bench.sdata, bench.sdata["cell_table"]

    def export(suffix):
        ns.io.export(sdata, bench.new_path(suffix))

    def h5ad_floor():
        with tempfile.NamedTemporaryFile() as plain:
            cells.to_memory().write_h5ad(plain.name)
            content = plain.read()
        return floors.cell_counts * (not bench.in_memory) + floors.write_file(
            lambda file: file.write(content)
        )

    def parquet_floor():
        frame = cells.obs.join(
            pd.DataFrame(cells.obsm["type_probabilities"], cells.obs_names).rename(columns=str)
        )
        return floors.write_file(frame.to_parquet)

    yield Case("io.export, CSV", partial(export, ".csv"))
    yield Case("io.export, GeoJSON", partial(export, ".geojson"))
    yield Case("io.export, Parquet", partial(export, ".parquet"), parquet_floor)
    yield Case("io.export, h5ad", partial(export, ".h5ad"), h5ad_floor)


def _plots(bench, floors):
    sdata, (first, second) = bench.sdata, bench.shares.columns[:2]
    with_peers = ("cells", "outlines", "dominant_type", "proportions", "fit_quality", "local_colocalization")
    arguments = {
        "proportions": [first],
        "local_colocalization": [first, second],
        "against_truth": [bench.shares],
    }
    for name in (*with_peers, "pies", "composition", "signatures", "colocalization", "against_truth"):
        plot = partial(getattr(ns.pl, name), sdata, *arguments.get(name, ()))
        floor = None if name in with_peers else lambda plot=plot: drawing(plot())
        yield Case(f"pl.{name}", lambda plot=plot: save(plot()), floor)
    yield Case("pl.report", lambda: ns.pl.report(sdata, bench.new_path(".html")), lambda: floors.report)


def _arrays(bench, floors):
    sdata, truth = bench.sdata, bench.shares.sample(frac=1, random_state=0).set_axis(bench.shares.index)
    spots, image = sdata["table"], np.asarray(sdata["image"]["scale0"]["image"]).transpose(1, 2, 0).copy()
    yield Case(
        "io.from_arrays",
        partial(ns.io.from_arrays, spots, image, spot_diameter=55, microns_per_pixel=MICRONS_PER_PIXEL),
    )
    del image
    points = sdata["cell_table"].obsm["spatial"]
    yield Case("tl.interpolate", partial(ns.tl.interpolate, sdata["spot_proportions"], points))
    per_spot = ("jsd", "absolute_error", "square_error", "cosine_similarity", "pearson", "fraction_correct")
    for name in (*per_spot, "score"):
        yield Case(f"metrics.{name}", partial(getattr(ns.metrics, name), bench.shares, truth))

    def read_both():
        return 2 * (floors.work(bytes=8 * truth.size) + _frame(truth))

    yield Case("metrics.rmse", partial(ns.metrics.rmse, bench.shares, truth), read_both)
    yield Case(
        "metrics.mean_rank",
        partial(ns.metrics.mean_rank, {"one": bench.shares, "other": truth}, truth),
        lambda: 2 * (read_both() + floors.work(logs=2 * truth.size)) + floors.work(sorted=2 * len(truth)),
    )


def _simulations(bench, floors):
    n, size = bench.n_spots, min(56 * bench.n_spots**0.5 + 5, 4_000)
    yield Case(
        "datasets.reference",
        partial(ns.datasets.reference, n_types=N_TYPES, n_genes=N_GENES, n_cells=n),
        lambda: floors.work(counts=2 * n * N_GENES, logs=n * N_GENES),
    )
    pattern = partial(ns.datasets.pattern, bench.shares.columns, shape=(5, n // 5))
    yield Case("datasets.pattern", pattern, lambda: _table(pattern()))
    yield Case("datasets.simulate_spots", partial(ns.datasets.simulate_spots, bench.reference, pattern()))
    cells, reference = ns.datasets.tissue(size=size)

    def tissue_floor():
        return floors.work(counts=cells.n_vars * (2 * cells.n_obs + 4 * reference.n_obs))

    yield Case("datasets.tissue", partial(ns.datasets.tissue, size=size), tissue_floor)
    yield Case(
        "datasets.lay_spots",
        partial(ns.datasets.lay_spots, cells),
        lambda: (
            floors.work(neighbours=cells.n_obs, bytes=8 * cells.X.nnz) + _table(ns.datasets.lay_spots(cells))
        ),
    )
    n_values = 3 * (2 * size) ** 2
    yield Case(
        "datasets.slide",
        partial(ns.datasets.slide, size=size),
        lambda: tissue_floor() + floors.work(logs=n_values, bytes=4 * n_values),
    )


def _table(made):
    return seconds(made.copy)


def _other_input(bench, floors):
    own = SpatialData(labels={"own": bench.sdata["nucleus_labels"]})
    segment = partial(ns.im.segment_nuclei, own, nuclei_key="own", microns_per_pixel=MICRONS_PER_PIXEL)
    yield Case("im.segment_nuclei, own labels", segment)
    bench.sdata = bins = bench.open("bins.zarr")
    ns.im.segment_nuclei(bins, nuclei_key="nuclei")
    ns.im.expand_nuclei(bins)
    yield Case("tl.gather_bins", partial(ns.tl.gather_bins, bins, bench.reference, **TYPES))
    if bench.interface in ("disk", "s3"):
        read = partial(ns.io.from_space_ranger, f"{bench.place}/outs", f"{bench.place}/scan.tif")
        yield Case("io.from_space_ranger", read)
    if bench.interface == "disk":
        yield Case("io.from_space_ranger, and writing", lambda: read().write(bench.new_path(".zarr")))
    if bench.in_memory:  # the command covers the other interfaces
        fresh = bench.open("slide.zarr")
        run = partial(ns.run, fresh, bench.reference, **TYPES, model="bundled", verbose=False)
        yield Case("run", run, repeatable=False)


def commands(bench, floors, scheduler, sizeless):
    """A name, the arguments and the floor of each command. `sizeless` adds those that take no slide."""

    def opening():
        return start("spatialdata._io") + floors.small_results

    def checking():
        return start("spatialdata._io") + floors.counts + floors.reference

    def importing():
        slide = loaded(bench.sdata, ["image", "spots", "table"])
        return start("spatialdata._io") + floors.image + floors.counts + floors.write(slide)

    run = measuring.run(bench.store, bench.reference, *(("--scheduler", scheduler) if scheduler else ()))
    yield "run --dry-run", (*run, "--dry-run"), checking
    yield "run", run, None
    yield "run, repeated", run, lambda: checking() + floors.small_results
    if scheduler:
        return
    bench.sdata, scan = bench.open("slide.zarr"), ("--image", f"{bench.place}/scan.tif")
    yield "import", ("import", f"{bench.place}/outs", bench.new_path(".zarr"), *scan), importing
    yield "export", ("export", bench.store, bench.new_path(".csv")), opening
    yield "report", ("report", bench.store, bench.new_path(".html")), lambda: opening() + floors.report
    if sizeless:
        yield "demo", ("demo", bench.new_path(".zarr")), partial(start, "spatialdata._io", "gpytorch")
        yield "--help", ("--help",), partial(start, "click")
