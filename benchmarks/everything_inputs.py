"""The slides of everything.py. Their geometry, size, depth and seeds are in no other benchmark."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import anndata
import h5py
import imagecodecs
import numpy as np
import pandas as pd
import tifffile
from large_slides import TILE, painted_tile, spot_counts, write_slide
from PIL import Image
from scipy import sparse

import nucleospot as ns

N_TYPES, N_GENES, DEPTH = 16, 15_000, 6_000
MICRONS_PER_PIXEL = 0.45
CELLS_PER_SPOT, BINS_PER_SPOT, NUCLEI_PER_TILE = 4, 100, 300
_PREVIEW_PIXELS = 2_000


@dataclass(frozen=True)
class Inputs:
    """A Space Ranger folder with its scan, the store made from them, a store of bins, and a reference."""

    folder: Path
    n_spots: int

    def __truediv__(self, name):
        return self.folder / str(self.n_spots) / name

    def make(self):
        if (self / "reference.h5ad").exists():
            return self
        shutil.rmtree(self / "", ignore_errors=True)
        rng = np.random.default_rng(self.n_spots)
        cells = ns.datasets.reference(
            n_types=N_TYPES,
            n_genes=N_GENES,
            n_cells=CELLS_PER_SPOT * self.n_spots,
            library_size=3_000,
            rng=rng,
        )
        size = _write_spots(self / "outs", cells, self.n_spots, rng)
        _write_scan(self / "outs", self / "scan.tif", size, rng)
        ns.io.from_space_ranger(self / "outs", self / "scan.tif").write(self / "slide.zarr")
        shape = _grid(BINS_PER_SPOT * self.n_spots)
        write_slide(
            self / "bins.zarr", cells, shape=shape, depth=100, pitch=8, diameter=8, n_nuclei=10 * self.n_spots
        )
        with anndata.settings.override(allow_write_nullable_strings=True):
            cells.write_h5ad(self / "reference.h5ad")
        return self


def _grid(n):
    rows = max(each for each in range(1, int(n**0.5) + 1) if n % each == 0)
    return rows, n // rows


def _write_spots(outs, cells, n_spots, rng):
    """Gives the height and width of a scan that holds them."""
    shape = _grid(n_spots)
    rows, columns = np.indices(shape).reshape(2, -1)
    y, x = np.array([(rows + 1) * np.sqrt(3) / 2, columns + 1 + rows % 2 / 2]) * 100 / MICRONS_PER_PIXEL
    barcodes = ["".join(letters) + "-1" for letters in rng.choice(list("ACGT"), (n_spots, 16))]
    (outs / "spatial").mkdir(parents=True)
    positions = {"barcode": barcodes, "in_tissue": 1, "array_row": rows, "array_col": 2 * columns + rows % 2}
    positions |= {"pxl_row_in_fullres": y.round().astype(int), "pxl_col_in_fullres": x.round().astype(int)}
    pd.DataFrame(positions).to_csv(outs / "spatial/tissue_positions.csv", index=False)

    counts, genes = sparse.vstack(list(spot_counts(cells, shape, DEPTH, rng))), cells.var_names.to_numpy("S")
    parts = {
        **{name: getattr(counts, name) for name in ("data", "indices", "indptr")},
        "shape": counts.shape[::-1],
        "barcodes": np.array(barcodes, "S"),
        "features/id": genes,
        "features/name": genes,
        "features/genome": np.full(len(genes), b"simulated"),
        "features/feature_type": np.full(len(genes), b"Gene Expression"),
    }
    with h5py.File(outs / "filtered_feature_bc_matrix.h5", "w") as file:
        file.attrs["library_ids"] = np.array([b"slide"])
        for name, values in parts.items():
            file.create_dataset(f"matrix/{name}", data=values, compression="gzip", compression_opts=1)
    return int(y.max() + y.min()), int(x.max() + x.min())


def _write_scan(outs, scan, size, rng):
    tile = np.ascontiguousarray(painted_tile(NUCLEI_PER_TILE, rng, MICRONS_PER_PIXEL).transpose(1, 2, 0))
    down, across = (-(-side // TILE) for side in size)
    tiles = iter([imagecodecs.jpeg8_encode(tile, 90)] * (down * across))
    tifffile.imwrite(scan, tiles, shape=(*size, 3), dtype=np.uint8, tile=(TILE, TILE), compression="jpeg")

    scale = min(_PREVIEW_PIXELS / max(size), 1)
    factors = {"spot_diameter_fullres": 65 / MICRONS_PER_PIXEL}
    for name, factor in {"hires": scale, "lowres": 0.3 * scale}.items():
        preview = Image.fromarray(tile).resize([round(side * factor) for side in size[::-1]])
        preview.save(outs / f"spatial/tissue_{name}_image.png")
        factors[f"tissue_{name}_scalef"] = factor
    (outs / "spatial/scalefactors_json.json").write_text(json.dumps(factors))
