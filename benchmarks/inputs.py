"""Time and memory of large and excessive inputs, through the command line.

    python benchmarks/inputs.py [reference] [limits] [scans] [bins] [growth] [--scale 0.1]

Each command runs in a process of its own, at a usual size and at ten times that. Inputs are made in a
temporary folder, which needs 6 GB. Linux only.
"""

import argparse
import json
import re
import resource
import struct
import tempfile
import zlib
from pathlib import Path

import anndata
import h5py
import imagecodecs
import numpy as np
import pandas as pd
import tifffile
from measuring import run, show_command
from PIL import Image
from scipy import sparse
from spatialdata.models import ShapesModel

import nucleospot as ns

CAP_BYTES = 2 * 10**9
TILE = 512
REFUSED = {"refused": True, "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES,) * 2)}
NUCLEI_PER_SPOT = 25


def make_slide(cells, n_spots, store, nuclei=False):
    side, rng = round(n_spots**0.5), np.random.default_rng(0)
    layout = ns.datasets.pattern(cells.obs["cell_type"].unique(), "homogeneous", shape=(side, side))
    spots = ns.datasets.simulate_spots(cells, layout)
    spots.obsm["spatial"] = 100.0 * np.mgrid[:side, :side].reshape(2, -1).T
    sdata = ns.io.from_arrays(spots, spot_diameter=55, microns_per_pixel=1)
    if nuclei:
        grid = np.mgrid[: 5 * side, : 5 * side].reshape(2, -1).T
        centres = 20.0 * grid - 40 + rng.uniform(-6, 6, grid.shape)
        sdata["nuclei"] = ShapesModel.parse(centres, geometry=0, radius=3)
    sdata.write(store)
    return store


def write_repeated(cells, times, path):
    labels = pd.Categorical(np.tile(cells.obs["cell_type"].to_numpy(object), times))
    obs = pd.DataFrame({"cell_type": labels}, np.arange(len(labels)).astype(str))
    anndata.AnnData(obs=obs, var=cells.var[[]]).write_h5ad(path)
    counts = sparse.csr_matrix(cells.X, dtype=np.float32)
    with h5py.File(path, "r+") as file:
        group = file.create_group("X")
        shape = (len(labels), cells.n_vars)
        group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
        group["indptr"] = np.append(0, np.cumsum(np.tile(np.diff(counts.indptr), times), dtype=np.int64))
        for name in ("data", "indices"):
            part = getattr(counts, name)
            stored = group.create_dataset(name, (times * len(part),), part.dtype)
            for start in range(0, len(stored), len(part)):
                stored[start : start + len(part)] = part
    return times * counts.nnz


def reference(folder, scale):
    cells = ns.datasets.reference(n_types=25, n_genes=20_000, n_cells=2_000, library_size=650)
    store = make_slide(cells, 400, folder / "slide.zarr")
    for times in (round(50 * scale), round(500 * scale)):
        n_values = write_repeated(cells, times, folder / "cells.h5ad")
        label = f"run, {times * cells.n_obs:,} reference cells ({n_values / 1e6:,.0f} M values)"
        show_command(label, *run(store, folder / "cells.h5ad", "--overwrite"))


def limits(folder, _):
    store = make_slide(ns.datasets.reference(), 16, folder / "slide.zarr")
    for what, (n_types, n_genes) in {
        "1,000,000 types": (10**6, 100),
        "2,000,000 genes": (5, 2 * 10**6),
    }.items():
        obs = pd.DataFrame({"cell_type": np.arange(10**6) % n_types}, np.arange(10**6).astype(str))
        anndata.AnnData(sparse.eye(10**6, n_genes, format="csr"), obs).write_h5ad(folder / "cells.h5ad")
        show_command(f"refuse {what}", *run(store, folder / "cells.h5ad"), **REFUSED)

    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0), b"IDAT"]
    packed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    (folder / "scan.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))
    tifffile.imwrite(
        folder / "scan.tif", np.zeros((TILE, TILE, 3), np.uint8), tile=(TILE, TILE), metadata=None
    )
    with tifffile.TiffFile(folder / "scan.tif", mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(10**6, dtype=4)
    outs = hd_folder(folder / "outs", 100)
    for what, scan in {
        "a PNG of 10 gigapixels": "scan.png",
        "a TIFF of 1,000 gigapixels": "scan.tif",
    }.items():
        show_command(
            f"refuse {what}", "import", outs, folder / "out.zarr", "--image", folder / scan, **REFUSED
        )


def hd_folder(folder, n_bins, values_per_bin=100, n_genes=18_000):
    side, rng = round(n_bins**0.5), np.random.default_rng(0)
    rows, columns = np.mgrid[:side, :side].reshape(2, -1)
    names = [f"s_008um_{row:05}_{column:05}-1" for row, column in zip(rows, columns, strict=True)]
    (folder / "spatial").mkdir(parents=True)
    positions = {"barcode": names, "in_tissue": 1, "array_row": rows, "array_col": columns}
    positions |= {"pxl_row_in_fullres": 16.0 * rows, "pxl_col_in_fullres": 16.0 * columns}
    pd.DataFrame(positions).to_parquet(folder / "spatial/tissue_positions.parquet")
    (folder / "spatial/scalefactors_json.json").write_text(
        json.dumps({"bin_size_um": 8, "microns_per_pixel": 0.5})
    )
    step, genes = n_genes // values_per_bin, np.arange(n_genes).astype("S")
    indices = rng.integers(step, size=(len(names), values_per_bin)) + step * np.arange(values_per_bin)
    parts = {
        "data": np.ones(indices.size, np.int32),
        "indices": indices.ravel(),
        "indptr": values_per_bin * np.arange(len(names) + 1),
        "shape": (n_genes, len(names)),
        "barcodes": np.array(names, "S"),
        "features/id": genes,
        "features/name": genes,
        "features/feature_type": np.full(n_genes, b"Gene Expression"),
    }
    with h5py.File(folder / "filtered_feature_bc_matrix.h5", "w") as file:
        for name, values in parts.items():
            file[f"matrix/{name}"] = values
    return folder


def scans(folder, scale):
    outs, image = hd_folder(folder / "outs", 100), ns.datasets.slide(size=500)["image"]
    tile = np.ascontiguousarray(image.to_numpy()[:, 250 : 250 + TILE, 250 : 250 + TILE].transpose(1, 2, 0))
    for kind, megapixels in (("JPEG", 100), ("plain TIFF", 100), ("tiled TIFF", 100), ("tiled TIFF", 1000)):
        n = round((megapixels * scale * 1e6) ** 0.5 / TILE)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            scan = Path(scratch, "scan.jpg" if kind == "JPEG" else "scan.tif")
            if kind == "JPEG":
                Image.fromarray(np.tile(tile, (n, n, 1))).save(scan, quality=90)
            elif kind == "plain TIFF":
                tifffile.imwrite(scan, np.tile(tile, (n, n, 1)))
            else:
                tiles, shape = iter([imagecodecs.jpeg8_encode(tile, 90)] * n**2), (n * TILE, n * TILE, 3)
                tifffile.imwrite(
                    scan, tiles, shape=shape, dtype=np.uint8, tile=(TILE, TILE), compression="jpeg"
                )
            label = f"import a {kind} of {(n * TILE) ** 2 / 1e6:,.0f} megapixels"
            show_command(label, "import", outs, Path(scratch, "out.zarr"), "--image", scan)


def bins(folder, scale):
    for n_bins in (round(70_000 * scale), round(700_000 * scale)):
        outs = hd_folder(folder / str(n_bins), n_bins)
        show_command(f"import {n_bins:,} HD bins of 100 genes each", "import", outs, outs / "out.zarr")


def growth(folder, scale):
    cells = ns.datasets.reference(n_types=10, n_genes=2_000, library_size=500)
    cells.write_h5ad(folder / "cells.h5ad")
    for n_spots in (round(1_000 * scale), round(10_000 * scale)):
        store, size = (
            make_slide(cells, n_spots, folder / f"{n_spots}.zarr", nuclei=True),
            NUCLEI_PER_SPOT * n_spots,
        )
        arguments = run(store, folder / "cells.h5ad", "--nuclei-key", "nuclei")
        said = show_command(f"dry run, {n_spots:,} spots and {size:,} nuclei", *arguments, "--dry-run")
        show_command(f"run, estimated at {' and '.join(re.findall(r'roughly (.*)', said))}", *arguments)


def main():
    parts = {part.__name__: part for part in (reference, limits, scans, bins, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    arguments = parser.parse_args()
    anndata.settings.allow_write_nullable_strings = True
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments.scale)


if __name__ == "__main__":
    main()
