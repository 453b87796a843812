"""A whole synthetic slide: tissue, cells, their H&E image, and Visium's spots over them."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import ndimage, sparse
from scipy.spatial import KDTree

from nucleospot import _keys
from nucleospot._core.segmentation.synthetic import paint_slide
from nucleospot._errors import NucleospotError
from nucleospot.datasets._simulate_cells import reference

if TYPE_CHECKING:
    from spatialdata import SpatialData

TRUE_CELLS = "true_cells"
REFERENCE = "reference"
REGIONAL_TYPE = "Fibroblast"

_MICRONS_PER_PIXEL = 0.5
_MAP_MICRONS = 10.0
_SIZES = (400, 4_000)
# Half-length and half-width in micrometres, and darkness.
_NUCLEI = pd.DataFrame(
    [(4.4, 3.5, 0.55), (6.0, 2.0, 0.6), (2.8, 2.6, 0.95), (4.0, 3.0, 0.3), (6.0, 4.6, 0.3), (4.6, 2.0, 0.85)],
    index=["Epithelial", "Fibroblast", "T cell", "Macrophage", "Tumour", "Endothelial"],
    columns=["length", "width", "darkness"],
)
# The mixture of those types in stroma, tumour, glands and follicles; and how full each is.

_MIXTURES = np.array(
    [
        (0.01, 0.60, 0.14, 0.15, 0.00, 0.10),
        (0.00, 0.05, 0.05, 0.08, 0.80, 0.02),
        (0.85, 0.07, 0.03, 0.02, 0.00, 0.03),
        (0.00, 0.06, 0.80, 0.10, 0.00, 0.04),
    ]
)
_OCCUPANCY = np.array([0.45, 0.9, 0.9, 1.0])
_CELL_PITCH = 15.0
_PROGRAMME_GENES, _PROGRAMME_FOLD = 25, 5.0


def slide(*, size: float = 1_500, rng: int | np.random.Generator = 0) -> "SpatialData":
    """An H&E-like slide under Visium's spots, with its truth and a reference.

    Fibroblasts in the upper half express a programme of genes, marked in the table's ``var["regional"]``.

    Parameters
    ----------
    size
        The side of the image in micrometres, from 400 to 4,000.
    rng
        The seed.

    Returns
    -------
    The elements ``"image"``, ``"spots"`` and ``"table"``; the table ``"reference"``, of other cells, with
    ``obs["cell_type"]``; and the shapes ``"true_cells"``, with each cell's ``cell_type``. Spatial queries in
    spatialdata 0.7 fail beside the reference: take it out first, with ``sdata.tables.pop("reference")``.
    """
    from spatialdata.models import ShapesModel

    from nucleospot.io import from_arrays

    rng = np.random.default_rng(rng)
    cells, single_cells = tissue(size=size, rng=rng)
    spots = lay_spots(cells)
    spots.obsm[_keys.SPATIAL] = spots.obsm[_keys.SPATIAL] / _MICRONS_PER_PIXEL
    sdata = from_arrays(
        spots, _paint(cells, size, rng), spot_diameter=55, microns_per_pixel=_MICRONS_PER_PIXEL
    )
    truth = ShapesModel.parse(
        cells.obsm[_keys.SPATIAL] / _MICRONS_PER_PIXEL, geometry=0, radius=3 / _MICRONS_PER_PIXEL
    )
    truth[_keys.CELL_TYPE] = cells.obs[_keys.CELL_TYPE].array
    sdata[TRUE_CELLS], sdata[REFERENCE] = truth, single_cells
    return sdata


def tissue(*, size: float = 1_500, rng: int | np.random.Generator = 0) -> tuple[AnnData, AnnData]:
    """The cells of :func:`slide`, with types, counts and positions in micrometres; and a reference."""
    if not _SIZES[0] <= size <= _SIZES[1]:
        raise NucleospotError(f"size must be {_SIZES[0]} to {_SIZES[1]:,} µm, not {size}.")
    rng = np.random.default_rng(rng)
    depth, regions = _anatomy(size, rng)
    centres, types = _place_cells(depth, regions, size, rng)
    single_cells = reference(n_types=len(_NUCLEI), n_genes=600, n_cells=4_000, library_size=500, rng=rng)
    counts, regional = _cell_counts(single_cells[1::2], types, centres[:, 1] < size / 2, rng)
    obs = pd.DataFrame(
        {_keys.CELL_TYPE: pd.Categorical(_NUCLEI.index[types])}, np.arange(len(types)).astype(str)
    )
    var = pd.DataFrame({"regional": regional}, single_cells.var_names)
    return AnnData(counts, obs, var, obsm={_keys.SPATIAL: centres}, uns={"depth_map": depth}), single_cells[
        ::2
    ].copy()


def lay_spots(
    cells: AnnData, *, diameter: float = 55.0, pitch: float = 100.0, offset: tuple[float, float] = (0, 0)
) -> AnnData:
    """Measure cells of known position with a hexagonal array of spots, by default Visium's.

    Parameters
    ----------
    cells
        Counts, with x and y in micrometres in ``obsm["spatial"]``.
    diameter, pitch
        The width of a spot and the distance between neighbours, in micrometres.
    offset
        How far the first spot lies before the cells' least x and y.

    Returns
    -------
    The spots that hold a cell's centre, each with the summed counts of those cells.

    Examples
    --------
    >>> cells = AnnData(np.ones((3, 1)), obsm={"spatial": np.array([[0, 0], [10, 0], [50, 0.0]])})
    >>> lay_spots(cells).X.toarray().tolist()
    [[2.0]]
    """
    centres = np.asarray(cells.obsm[_keys.SPATIAL], float)[:, :2]
    low = centres.min(axis=0) - offset
    width, height = centres.max(axis=0) - low
    row_pitch = pitch * np.sqrt(3) / 2
    rows, columns = np.mgrid[: int(height / row_pitch) + 1, : int(width / pitch) + 1].reshape(2, -1)
    grid = low + np.column_stack([(columns + rows % 2 / 2) * pitch, rows * row_pitch])
    distances, nearest = KDTree(grid).query(centres)
    inside = np.flatnonzero(distances <= diameter / 2)
    used, spots = np.unique(nearest[inside], return_inverse=True)
    members = sparse.csr_matrix(
        (np.ones(len(inside), cells.X.dtype), (spots, inside)), (len(used), cells.n_obs)
    )
    obs = pd.DataFrame(index=[f"spot_{rows[spot]}_{columns[spot]}" for spot in used])
    counts = sparse.csr_matrix(members @ cells.X).sorted_indices()
    return AnnData(counts, obs, cells.var.copy(), obsm={_keys.SPATIAL: grid[used]})


def _anatomy(size: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """On a coarse map: how deep each place lies in the tissue (below 0 is glass), and what kind it is."""
    side = int(size / _MAP_MICRONS)

    def hills(width: float) -> np.ndarray:
        field = ndimage.gaussian_filter(rng.normal(size=(side, side)), width / _MAP_MICRONS, mode="wrap")
        return (field - field.mean()) / field.std()

    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    depth = 0.9 - (np.abs(x) ** 3 + np.abs(y) ** 3) ** (1 / 3) + 0.025 * hills(120)
    scores = [np.full(x.shape, 0.7), hills(110) + 0.9 * x, hills(80) - 0.9 * x - 0.3, hills(70) - 0.6]
    return depth, np.argmax(scores, axis=0)


def _place_cells(
    depth: np.ndarray, regions: np.ndarray, size: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    side = int(size / _CELL_PITCH)
    centres = (
        np.mgrid[:side, :side].reshape(2, -1).T + 0.5 + rng.uniform(-0.3, 0.3, (side**2, 2))
    ) * _CELL_PITCH
    x, y = np.minimum(centres / _MAP_MICRONS, len(depth) - 1).astype(int).T
    kept = (depth[y, x] > 0.02) & (rng.random(len(centres)) < _OCCUPANCY[regions[y, x]])
    cumulative = _MIXTURES.cumsum(axis=1)[regions[y, x][kept], :-1]
    return centres[kept], (cumulative < rng.random((len(cumulative), 1))).sum(axis=1)


def _cell_counts(
    pool: AnnData, types: np.ndarray, in_region: np.ndarray, rng: np.random.Generator
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Counts of cells drawn from the pool, seen through another platform; and the programme's genes."""
    drawn = np.empty(len(types), int)
    for code, name in enumerate(_NUCLEI.index):
        drawn[types == code] = rng.choice(
            np.flatnonzero(pool.obs[_keys.CELL_TYPE] == name), (types == code).sum()
        )
    rates = pool.X[drawn].toarray() * rng.lognormal(0, 0.4, pool.n_vars)
    of_type = _NUCLEI.index[types] == REGIONAL_TYPE
    means = np.where(pool.var["marker_of"].isna(), rates[of_type].mean(axis=0), 0)
    regional = np.isin(np.arange(pool.n_vars), np.argsort(-means)[20 : 20 + _PROGRAMME_GENES])
    rates[np.ix_(of_type & in_region, regional)] *= _PROGRAMME_FOLD
    return sparse.csr_matrix(rng.poisson(rates).astype(np.int32)), regional


def _paint(cells: AnnData, size: float, rng: np.random.Generator) -> np.ndarray:
    centres, depth = cells.obsm[_keys.SPATIAL], cells.uns["depth_map"].astype(np.float32)
    looks = _NUCLEI.loc[cells.obs[_keys.CELL_TYPE]].to_numpy()
    axes = looks[:, :2] * rng.lognormal(0, 0.1, (len(looks), 2))
    darkness = np.clip(looks[:, 2] + rng.normal(0, 0.12, len(looks)), 0, 1)
    side = int(size / _MICRONS_PER_PIXEL)
    stretch = ndimage.zoom(
        np.eye(len(depth)), (side / len(depth), 1), order=1, grid_mode=True, mode="nearest"
    )
    mask = stretch @ depth @ stretch.T > 0  # one axis at a time
    angles = rng.uniform(0, np.pi, len(looks))
    return paint_slide(
        centres, axes, angles, darkness, microns_per_pixel=_MICRONS_PER_PIXEL, tissue=mask, rng=rng
    )
