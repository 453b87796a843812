"""The peers of everything.py, in an environment of their own. Each gets its input ready, in memory.

    pip install spatialdata spatialdata-io spatialdata-plot sopa flashdeconv stardist tensorflow tf-keras \
        opencv-python-headless seaborn pyro-ppl && pip install --no-deps spotiphy
"""

import io
import os
import tempfile
from functools import cached_property, partial
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import anndata
import cv2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy
import sopa
import spatialdata
import spatialdata_io
import spatialdata_plot  # noqa: F401
from csbdeep.utils import normalize
from deconvolution_peers import load_flashdeconv, load_spotiphy_package
from scipy.interpolate import RBFInterpolator
from skimage.segmentation import expand_labels
from sopa.aggregation.bins import aggregate_bins
from spatialdata.models import Image2DModel, ShapesModel, TableModel
from spotiphy import deconvolution, sc_reference
from spotiphy.segmentation import Segmentation
from stardist.models import StarDist2D

BUNDLED = Path(__file__).parents[1] / "src/nucleospot/_core/segmentation/bundled"
MICRONS_PER_PIXEL, MODEL_MICRONS, LABELS = 0.45, 0.4, "cell_type"
METRICS = {
    "jsd": "JSD",
    "absolute_error": "Absolute error",
    "square_error": "Square error",
    "cosine_similarity": "Cosine similarity",
    "pearson": "Correlation",
    "fraction_correct": "Fraction of cells correctly mapped",
}


class Peers:
    """`place` holds the inputs, and a store with nucleospot's results."""

    def __init__(self, place):
        self.place, self.sdata = Path(place), spatialdata.read_zarr(f"{place}/slide.zarr")
        self.reference = anndata.read_h5ad(f"{place}/reference.h5ad")
        self.spots, self.cells = self.sdata["table"], self.sdata["cell_table"]
        self.shares = self.sdata["spot_proportions"].to_df().astype(float)
        self.shares = self.shares.div(self.shares.sum(axis=1), axis=0)
        self.types, self.centres = list(self.shares.columns), self.spots.obsm["spatial"]
        self.nuclei = pd.DataFrame(self.cells.obsm["spatial"], columns=["x", "y"])
        self.scratch = tempfile.TemporaryDirectory()

    def cases(self):
        """Our case, the peer's name, and a function that readies the input and gives the call to time."""
        yield "pp.select_markers", "Spotiphy", lambda: self.markers
        yield "pp.signatures", "scanpy", lambda: self.signatures
        yield "im.segment_nuclei", "StarDist", self.stardist
        yield (
            "im.segment_nuclei, own labels",
            "spatialdata",
            lambda: partial(spatialdata.to_polygons, self.labels),
        )
        yield "im.expand_nuclei", "scikit-image", self.expand_labels
        nuclei = self.sdata["nucleus_boundaries"][["geometry"]]
        yield (
            "im.expand_nuclei",
            "Sopa",
            lambda: partial(sopa.shapes.expand_radius, nuclei, 1.3, no_overlap=True),
        )
        yield "tl.deconvolve", "FlashDeconv", lambda: partial(load_flashdeconv(), *self.floats())
        yield "tl.deconvolve, spotiphy", "Spotiphy", lambda: partial(self.spotiphy, load_spotiphy_package())
        yield "tl.count_cells", "Spotiphy", lambda: self.count
        yield "tl.assign_cell_types", "Spotiphy", self.assign
        yield "tl.decompose", "Spotiphy", lambda: self.decompose
        yield "tl.impute, types alone", "Spotiphy", self.impute
        yield "tl.interpolate", "SciPy", lambda: self.interpolate
        yield "tl.gather_bins", "Sopa and FlashDeconv", self.gather_bins
        yield "io.export, CSV", "pandas", self.csv
        yield "io.export, GeoJSON", "GeoPandas", self.geojson
        yield "io.from_arrays", "spatialdata", self.from_arrays
        yield "io.from_space_ranger", "spatialdata-io", lambda: self.visium
        yield "io.from_space_ranger, and writing", "spatialdata-io", lambda: self.import_visium
        yield "datasets.simulate_spots", "Spotiphy", lambda: self.simulate
        for ours, theirs in {
            **{key: [name] for key, name in METRICS.items()},
            "score": METRICS.values(),
        }.items():
            yield f"metrics.{ours}", "Spotiphy", lambda theirs=theirs: partial(self.score, theirs)
        yield from self.plots()

    def floats(self):
        spots = anndata.AnnData(self.spots.X.astype(np.float32), var=self.spots.var[[]])
        spots.obsm["spatial"], cells = self.centres, self.reference.copy()
        cells.X = cells.X.astype(np.float32)
        return spots, cells

    def markers(self):
        cells = sc_reference.initialization(self.reference.copy(), self.spots[:2].copy(), filtering=False)[0]
        sc_reference.marker_selection(cells, LABELS, q=0.15, n_select=50)

    def signatures(self):
        scanpy.get.aggregate(
            scanpy.pp.normalize_total(self.reference, target_sum=1, copy=True), LABELS, "mean"
        )

    def picture(self):
        return np.ascontiguousarray(np.asarray(self.sdata["image"]["scale0"]["image"]).transpose(1, 2, 0))

    def stardist(self):
        model, scale = StarDist2D(None, BUNDLED.name, str(BUNDLED.parent)), MICRONS_PER_PIXEL / MODEL_MICRONS
        image = cv2.resize(self.picture(), None, fx=scale, fy=scale, interpolation=cv2.INTER_CUBIC)
        n_tiles = (*(-(-side // 1_024) for side in image.shape[:2]), 1)
        return lambda: model.predict_instances(
            normalize(image, 1, 99.8, axis=(0, 1)),
            n_tiles=n_tiles,
            show_tile_progress=False,
            return_labels=False,
        )

    @cached_property
    def labels(self):
        return self.sdata["nucleus_labels"]["scale0"]["image"].persist()

    def expand_labels(self):
        return partial(expand_labels, np.asarray(self.labels), 5 / MICRONS_PER_PIXEL)

    def spotiphy(self, run):
        run(*self.floats())

    def count(self):
        radius = 27.5 / MICRONS_PER_PIXEL
        found = Segmentation.n_cell_in_spot(self.cells.obsm["spatial"], self.centres, radius, self.nuclei)
        return found, deconvolution.proportion_to_count(self.shares.to_numpy(), found["cell_count"], True)

    def assign(self):
        return partial(deconvolution.assign_type_spot, self.nuclei, *self.count(), self.types)

    def decompose(self):
        n_cells = self.sdata["spot_proportions"].obs["n_nuclei"].to_numpy()
        options = {"save": False, "n_cell": n_cells, "spot_location": self.centres}
        deconvolution.decomposition(*self.floats(), LABELS, self.shares.to_numpy(), **options)

    def impute(self):
        self.nuclei["in_spot"], pitch = (
            (self.cells.obs["origin"] == "measured").to_numpy(),
            100 / MICRONS_PER_PIXEL,
        )
        shares = self.shares.to_numpy()
        return partial(
            deconvolution.assign_type_out, self.nuclei, shares, self.centres, self.types, pitch, pitch
        )

    def interpolate(self):
        RBFInterpolator(self.centres, self.shares, neighbors=32)(self.cells.obsm["spatial"])

    def gather_bins(self):
        bins, (_, cells), deconvolve = (
            spatialdata.read_zarr(self.place / "bins.zarr"),
            self.floats(),
            load_flashdeconv(),
        )
        circles = bins["nuclei"]
        bins["cells"] = ShapesModel.parse(circles.buffer(circles["radius"] + 10).to_frame("geometry"))

        def gather():
            table = aggregate_bins(bins, "cells", "table")
            table.X, table.obsm["spatial"] = table.X.astype(np.float32), circles.get_coordinates().to_numpy()
            deconvolve(table, cells)

        return gather

    def csv(self):
        probabilities = pd.DataFrame(self.cells.obsm["type_probabilities"], self.cells.obs_names, self.types)
        return partial(self.cells.obs.join(probabilities).to_csv, f"{self.scratch.name}/cells.csv")

    def geojson(self):
        columns = self.cells.obs.set_index("cell_id")[["cell_type", "confidence", "origin"]]
        frames = [
            self.sdata[name][["geometry"]].join(columns) for name in ("nucleus_boundaries", "cell_boundaries")
        ]
        return partial(
            pd.concat(frames).to_file, f"{self.scratch.name}/cells.geojson", COORDINATE_PRECISION=2
        )

    def from_arrays(self):
        picture, n_levels = self.picture(), len(self.sdata["image"].children)

        def parse():
            image = Image2DModel.parse(picture, dims="yxc", chunks=1_024, scale_factors=[2] * (n_levels - 1))
            spots = ShapesModel.parse(self.centres, geometry=0, radius=61)
            elements = {"image": image, "spots": spots, "table": TableModel.parse(self.spots.copy())}
            spatialdata.SpatialData.init_from_elements(elements)

        return parse

    def visium(self):
        return spatialdata_io.visium(self.place / "outs", "slide", fullres_image_file=self.place / "scan.tif")

    def import_visium(self):
        with tempfile.TemporaryDirectory() as folder:
            self.visium().write(f"{folder}/slide.zarr")

    def simulate(self):
        spots, cells = self.floats()
        deconvolution.simulation(spots, cells, LABELS, self.shares.to_numpy(), 6, save=False)

    def score(self, metrics):
        shares = self.shares.to_numpy()
        scores = deconvolution.Evaluation(shares[::-1], [shares], ["method"], out_dir=self.scratch.name)
        for name in metrics:
            scores.evaluate_metric(name)

    def plots(self):
        def draw(element, **options):
            shown = self.sdata.pl.render_images("image").pl.render_shapes(element, **options)
            figure = shown.pl.show(dpi=100, figsize=(7, 5.6), return_ax=True, show=False).figure
            figure.savefig(io.BytesIO(), dpi=100)
            plt.close(figure)

        self.spots.obs["number"], self.spots.obs["label"] = self.shares.iloc[:, 0], self.shares.idxmax(axis=1)
        self.spots.obs["label"] = self.spots.obs["label"].astype("category")
        calls = {
            "cells": partial(draw, "cell_boundaries", color=LABELS, table_name="cell_table"),
            "outlines": partial(draw, "nucleus_boundaries", fill_alpha=0, outline_alpha=1),
            "dominant_type": partial(draw, "spots", color="label", table_name="table"),
        }
        for name in ("proportions", "fit_quality", "local_colocalization"):
            calls[name] = partial(draw, "spots", color="number", table_name="table")
        for name, call in calls.items():
            yield f"pl.{name}", "spatialdata-plot", lambda call=call: call
