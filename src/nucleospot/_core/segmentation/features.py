"""The table of what nuclei look like: their shapes, their stain and their neighbours."""

import numpy as np
from scipy.spatial import KDTree

from nucleospot import _keys
from nucleospot._core.kernels import kernel
from nucleospot._core.segmentation.outlines import Outlines, closes_ring

_N_NEIGHBOURS = 8
_FAR_MICRONS = 200.0
_BATCH = 50_000


def feature_names(n_channels: int) -> list[str]:
    """The columns that `feature_table` gives, for an image of three channels, of one, or of none."""
    own = _own_names(n_channels)
    means = [_keys.NEIGHBOUR_PREFIX + name for name in _keys.NEIGHBOUR_MEAN_FEATURES if name in own]
    return [*own, *_keys.NEIGHBOURHOOD_FEATURES, *means]


def _own_names(n_channels: int) -> list[str]:
    stain = _keys.STAIN_FEATURES if n_channels else ()
    return [*_keys.SHAPE_FEATURES, *stain, *(_keys.EOSIN_FEATURES if n_channels == 3 else ())]


@kernel
def _hull_area(xy: np.ndarray) -> float:
    """By gift wrapping, which is quick for a few dozen vertices."""
    start = 0
    for v in range(len(xy)):
        if xy[v, 0] < xy[start, 0] or (xy[v, 0] == xy[start, 0] and xy[v, 1] < xy[start, 1]):
            start = v
    x0, y0, x, y, area = xy[start, 0], xy[start, 1], 0.0, 0.0, 0.0
    for _ in range(len(xy)):
        u, w = x, y
        for v in range(len(xy)):
            p, q = xy[v, 0] - x0, xy[v, 1] - y0
            turn = (u - x) * (q - y) - (w - y) * (p - x)
            if turn < -1e-7 or (turn < 1e-7 and (p - x) ** 2 + (q - y) ** 2 > (u - x) ** 2 + (w - y) ** 2):
                u, w = p, q
        x, y, area = u, w, area + x * w - y * u
        if x == 0 and y == 0:
            break
    return area / 2


@kernel
def _measure_shapes(xy: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    for n in range(len(out)):
        ring, ring_start = xy[starts[n] : starts[n + 1]], 0
        area = x = y = xx = yy = mixed = 0.0
        for v in range(len(ring) - 1):
            if closes_ring(ring, ring_start, v):
                ring_start = v + 1
                continue
            a, b = ring[v, 0] - ring[0, 0], ring[v, 1] - ring[0, 1]
            c, d = ring[v + 1, 0] - ring[0, 0], ring[v + 1, 1] - ring[0, 1]
            w = (a * d - b * c) / 2
            area, x, y = area + w, x + w * (a + c) / 3, y + w * (b + d) / 3
            xx, yy = xx + w * (a * a + a * c + c * c) / 6, yy + w * (b * b + b * d + d * d) / 6
            mixed += w * (2 * a * b + a * d + c * b + 2 * c * d) / 12
        x, y = x / area, y / area
        xx, yy, mixed = xx / area - x * x, yy / area - y * y, mixed / area - x * y
        spread = np.sqrt((xx - yy) ** 2 + 4 * mixed**2)
        out[n, 0], out[n, 1] = abs(area), 1 - np.sqrt(max(0.0, xx + yy - spread) / (xx + yy + spread))
        out[n, 2] = abs(area) / max(abs(area), _hull_area(ring))
        out[n, 3], out[n, 4] = ring[0, 0] + x, ring[0, 1] + y
        out[n, 5], out[n, 6] = (xx - yy) / (xx + yy), 2 * mixed / (xx + yy)


def measure_shapes(polygons: np.ndarray, to_microns: np.ndarray) -> np.ndarray:
    """The shape features, the centre in micrometres, and a vector at twice the long axis's angle."""
    out = np.empty((len(polygons), 7))
    for start in range(0, len(polygons), _BATCH):
        xy, starts = Outlines.of(polygons[start : start + _BATCH])
        _measure_shapes(xy @ to_microns[:2, :2].T, starts, out[start : start + _BATCH])
    return out


def feature_table(shapes: np.ndarray, stain: np.ndarray, n_channels: int) -> np.ndarray:
    """The columns of `feature_names`, from `measure_shapes` and `measure_stain` for a whole section."""
    names, n = _own_names(n_channels), len(shapes)
    table = np.zeros((n, len(feature_names(n_channels))), np.float32)
    table[:, :3], table[:, 3 : len(names)] = shapes[:, :3], stain[:, : len(names) - 3]
    averaged = table[:, [names.index(name) for name in _keys.NEIGHBOUR_MEAN_FEATURES if name in names]]
    tree, ranks = KDTree(shapes[:, 3:5]), list(range(2, max(2, min(_N_NEIGHBOURS + 1, n)) + 1))
    for start in range(0, n, _BATCH):
        rows = slice(start, start + _BATCH)
        distances, neighbours = tree.query(shapes[rows, 3:5], ranks)
        distances, neighbours = distances.clip(1, _FAR_MICRONS), neighbours.clip(max=n - 1)
        crowding = np.log10(1e6 * len(ranks) / (np.pi * distances[:, -1] ** 2))
        alignment = np.linalg.norm(shapes[neighbours, 5:].mean(axis=1), axis=1)
        means = averaged[neighbours].mean(axis=1)
        table[rows, len(names) :] = np.column_stack([distances[:, 0], crowding, alignment, means])
    return table
