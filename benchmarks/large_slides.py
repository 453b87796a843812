"""Stores of realistic size, made quickly by repeating a small piece of tissue."""

import os
from pathlib import Path

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import zarr
from scipy import ndimage, sparse, special
from spatialdata.models import ShapesModel

import nucleospot as ns
from nucleospot._core.segmentation.synthetic import paint_slide
from nucleospot._store.counts import write_counts

TILE, MICRONS_PER_PIXEL = 1024, 0.5
_DISTINCT_COUNTS = 50_000_000
_PROGRAMMES = 6


def reference(n_types, n_genes):
    return ns.datasets.reference(n_types=n_types, n_genes=n_genes, n_cells=60 * n_types, library_size=2_000)


def spot_counts(cells, shape, depth, rng):
    """Blocks of counts for a grid of spots, with regions of types and of programmes. Long grids repeat."""
    means = cells.to_df().groupby(cells.obs["cell_type"], observed=True).mean().to_numpy() + 1e-3
    means *= rng.lognormal(0, 0.4, cells.n_vars)
    extra = means[:_PROGRAMMES] * (rng.random((_PROGRAMMES, cells.n_vars)) < 0.02) * 3
    n_rows = min(shape[0], max(_DISTINCT_COUNTS // (depth * shape[1]), 1))
    fields = ndimage.gaussian_filter(rng.normal(size=(n_rows, shape[1], len(means) + _PROGRAMMES)), (3, 3, 0))
    fields = fields.reshape(-1, fields.shape[-1]) / fields.std()
    shares = special.softmax(2 * fields[:, : len(means)], axis=1)
    profiles = np.vstack([means, extra])
    weights = np.hstack([shares, shares[:, :_PROGRAMMES] * special.expit(3 * fields[:, len(means) :])])
    weights *= profiles.sum(axis=1)
    molecules = rng.poisson(depth * weights / weights.sum(axis=1, keepdims=True))
    distinct = sparse.csr_matrix((len(weights), cells.n_vars), dtype=np.int32)
    for profile, numbers in zip(profiles, molecules.T, strict=True):
        pool = rng.choice(cells.n_vars, 2**20, p=profile / profile.sum()).astype(np.int32)
        genes = pool[rng.integers(len(pool), size=numbers.sum())]
        part = sparse.csr_matrix(
            (np.ones(len(genes), np.int32), genes, np.append(0, numbers.cumsum())), distinct.shape
        )
        part.sum_duplicates()
        distinct += part
    for start in range(0, shape[0] * shape[1], len(weights)):
        yield distinct[: shape[0] * shape[1] - start]


def write_slide(store, cells, *, shape, depth, pitch=100, diameter=55, side=0, n_nuclei=0, hexagonal=False):
    """A grid of spots. With `side`, an H&E image of that many pixels; else any nuclei are circles."""
    rng, n = np.random.default_rng(0), shape[0] * shape[1]
    positions = (np.mgrid[: shape[0], : shape[1]].reshape(2, -1).T[:, ::-1] + 0.5) * pitch / MICRONS_PER_PIXEL
    if hexagonal:
        positions[:, 0] += np.arange(n) // shape[1] % 2 * pitch / 2 / MICRONS_PER_PIXEL
        positions[:, 1] *= np.sqrt(3) / 2
    obs = pd.DataFrame(index=np.arange(n).astype(str))
    spots = ad.AnnData(
        sparse.csr_matrix((n, cells.n_vars), dtype=np.int32), obs, cells.var[[]], obsm={"spatial": positions}
    )
    blank = da.zeros((side, side, 3), dtype=np.uint8, chunks=(TILE, TILE, 3)) if side else None
    sdata = ns.io.from_arrays(spots, blank, spot_diameter=diameter, microns_per_pixel=MICRONS_PER_PIXEL)
    if n_nuclei and not side:
        sdata["nuclei"] = ShapesModel.parse(
            rng.uniform(0, positions.max(axis=0), (n_nuclei, 2)), geometry=0, radius=6
        )
    sdata.write(store, consolidate_metadata=False)
    write_counts(
        zarr.open_group(Path(store, "tables", "table")),
        spot_counts(cells, shape, depth, rng),
        spots.shape,
        np.int32,
    )
    if side:
        _fill_image(Path(store, "images", "image"), painted_tile(round(n_nuclei * (TILE / side) ** 2), rng))
    sdata.write_consolidated_metadata()
    return store


def painted_tile(n_nuclei, rng, microns_per_pixel=MICRONS_PER_PIXEL):
    per_side = int(np.ceil(np.sqrt(1.3 * n_nuclei)))
    places = rng.permutation(np.mgrid[:per_side, :per_side].reshape(2, -1).T)[:n_nuclei]
    centres = (places + rng.uniform(0.3, 0.7, places.shape)) * TILE * microns_per_pixel / per_side
    looks = (
        rng.uniform([3, 2.2], [6, 3.5], (n_nuclei, 2)),
        rng.uniform(0, np.pi, n_nuclei),
        rng.uniform(0.3, 1, n_nuclei),
    )
    image = paint_slide(
        centres, *looks, microns_per_pixel=microns_per_pixel, tissue=np.ones((TILE, TILE), bool), rng=rng
    )
    return image.transpose(2, 0, 1)


def _fill_image(folder, tile):
    """Every chunk of a level is a link to one file."""
    for name, level in sorted(zarr.open_group(folder).arrays(), key=lambda pair: -pair[1].shape[1]):
        height, width = level.chunks[1:]
        level[:, :height, :width] = np.tile(
            tile, (1, *(-(-size // tile.shape[1]) for size in (height, width)))
        )[:, :height, :width]
        chunks = folder / name / "c" / "0"
        for row, column in list(np.ndindex(level.cdata_shape[1:]))[1:]:
            (chunks / str(row)).mkdir(exist_ok=True)
            os.link(chunks / "0" / "0", chunks / str(row) / str(column))
        tile = tile.reshape(3, -1, 2, tile.shape[2] // 2, 2).mean(axis=(2, 4)).astype(np.uint8)
