"""What a nucleus looks like: its shape, its stain, the ring of cytoplasm round it, and its neighbours."""

import numpy as np
from scipy.spatial import KDTree

from nucleospot import _keys
from nucleospot._core.kernels import kernel, uncounted_inlined
from nucleospot._core.segmentation.outlines import Outlines, closes_ring, fill
from nucleospot._core.segmentation.window import Window

MICRONS_PER_PIXEL = 0.5  # stain is measured on this grid, whatever the scan's
REACH = 64  # pixels from a nucleus's centre beyond which nothing is measured
HAEMATOXYLIN = np.array([0.62, 0.72, 0.31], np.float32)  # optical density in red, green and blue
EOSIN = np.array([0.14, 0.95, 0.27], np.float32)
_UNMIX = np.linalg.pinv(np.array([HAEMATOXYLIN, EOSIN]))
_RING = (1.0, 7.0)  # pixels from the nucleus
_RIM = 2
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


def measure_stain(
    outlines: Outlines, centres: np.ndarray, light: np.ndarray, dark_field: bool, window: Window
) -> np.ndarray:
    """Stain and eosin features, for outlines and whole (row, column) centres on the grid of `light`.

    That holds (y, x, channel) intensities whose white is 1, and is overwritten.
    """
    unmix = _UNMIX if light.shape[2] == 3 else np.tile(np.array([1, 0], np.float32), (light.shape[2], 1))
    if not dark_field:
        light, unmix = np.log(np.maximum(light, 0.02, out=light), out=light), -unmix
    out = np.empty((len(centres), len(_keys.STAIN_FEATURES) + len(_keys.EOSIN_FEATURES)), np.float32)
    stains = light, np.ascontiguousarray(unmix)
    _measure_stain(*outlines, np.ascontiguousarray(centres, np.int64), *stains, tuple(window), out)
    return out


@uncounted_inlined
def _amount(values: np.ndarray, unmix: np.ndarray, stain: int, row: int, column: int) -> np.float32:
    """Of the nuclear stain, 0, or of eosin, 1."""
    amount = np.float32(0)
    for channel in range(len(unmix)):
        amount += unmix[channel, stain] * values[row, column, channel]
    return amount


@kernel
def _distances(mask: np.ndarray) -> np.ndarray:
    """Chamfer distance to the mask, with a border of one pixel."""
    height, width = mask.shape
    d = np.empty((height + 2, width + 2))
    d[:] = 1e3
    for step in (1, -1):
        for row in range(height):
            for column in range(width):
                i, j = (row + 1, column + 1) if step == 1 else (height - row, width - column)
                straight, diagonal = (
                    min(d[i - step, j], d[i, j - step]),
                    min(d[i - step, j - 1], d[i - step, j + 1]),
                )
                d[i, j] = 0.0 if mask[i - 1, j - 1] else min(d[i, j], straight + 1, diagonal + 1.4)
    return d


@kernel
def _measure_stain(
    xy: np.ndarray,
    starts: np.ndarray,
    centres: np.ndarray,
    values: np.ndarray,
    unmix: np.ndarray,
    window: tuple[int, ...],
    out: np.ndarray,
) -> None:
    for n in range(len(centres)):
        y, x = centres[n, 0], centres[n, 1]
        top, left = max(window[0], y - REACH), max(window[1], x - REACH)
        limits = (top, left, min(window[2], y + REACH), min(window[3], x + REACH))
        mask, top, left = fill(xy[starts[n] : starts[n + 1]], int(_RING[1]), limits)
        height, width = mask.shape
        if not mask.any() and 0 <= y - top < height and 0 <= x - left < width:
            mask[y - top, x - left] = True
        distances = _distances(mask)
        # For the nucleus, its core and its ring: pixels, stain, stain squared, eosin.
        sums, steps = np.zeros((3, 4)), 0.0
        for i in range(height):
            for j in range(width):
                if distances[i + 1, j + 1] > _RING[1]:
                    continue
                u, v = top + i - window[0], left + j - window[1]
                stain, eosin = _amount(values, unmix, 0, u, v), _amount(values, unmix, 1, u, v)
                first, last = 2, 2 if distances[i + 1, j + 1] > _RING[0] else 1
                if mask[i, j]:
                    core = _RIM <= i < height - _RIM and _RIM <= j < width - _RIM
                    core = (
                        core and mask[i - _RIM, j] & mask[i + _RIM, j] & mask[i, j - _RIM] & mask[i, j + _RIM]
                    )
                    first, last = 0, int(core)
                    if core:
                        below, beside = (
                            _amount(values, unmix, 0, u + 1, v),
                            _amount(values, unmix, 0, u, v + 1),
                        )
                        steps += abs(below - stain) + abs(beside - stain)
                for part in range(first, last + 1):
                    sums[part, 0] += 1
                    sums[part, 1] += stain
                    sums[part, 2] += stain * stain
                    sums[part, 3] += eosin
        n_core = sums[1, 0]
        for part in range(3):
            for column in range(1, 4):
                sums[part, column] /= max(1.0, sums[part, 0])
        out[n, 0], out[n, 1] = sums[0, 1], np.sqrt(max(0.0, sums[0, 2] - sums[0, 1] ** 2))
        out[n, 2] = steps / max(1.0, 2 * n_core)
        out[n, 3] = (sums[0, 1] - sums[1, 1]) * sums[0, 0] / max(1.0, sums[0, 0] - n_core) if n_core else 0.0
        out[n, 4], out[n, 5] = sums[2, 1], np.sqrt(max(0.0, sums[2, 2] - sums[2, 1] ** 2))
        out[n, 6], out[n, 7] = sums[0, 3], sums[2, 3]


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
