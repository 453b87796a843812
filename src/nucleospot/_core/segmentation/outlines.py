"""From polygons to pixels and back. Pixel i spans [i, i + 1], and belongs to what covers its centre."""

from typing import Any, NamedTuple

import numpy as np
import shapely

from nucleospot._core.kernels import kernel
from nucleospot._core.polygons import repaired
from nucleospot._core.segmentation.window import Window

_BATCH = 20_000  # polygons whose vertices are held at once
_NO_MARGIN: Any = np.int64(0)  # a literal would make Numba compile `fill` a second time


class Outlines(NamedTuple):
    """The closed rings of many polygons, end to end. Polygon i has xy[starts[i] : starts[i + 1]]."""

    xy: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, polygons: np.ndarray) -> "Outlines":
        starts = np.concatenate([[0], np.cumsum(shapely.get_num_coordinates(polygons))])
        return cls(shapely.get_coordinates(polygons), starts.astype(np.int64))


@kernel
def closes_ring(xy: np.ndarray, ring_start: int, vertex: int) -> bool:
    return (
        vertex > ring_start + 2 and xy[vertex, 0] == xy[ring_start, 0] and xy[vertex, 1] == xy[ring_start, 1]
    )


@kernel
def fill(xy: np.ndarray, margin: int, limits: tuple[int, ...]) -> tuple[np.ndarray, int, int]:
    """One polygon's mask, with a margin but within a window's limits; and the mask's top and left."""
    x0 = y0 = np.inf
    x1 = y1 = -np.inf
    for v in range(len(xy)):
        x0, y0, x1, y1 = min(x0, xy[v, 0]), min(y0, xy[v, 1]), max(x1, xy[v, 0]), max(y1, xy[v, 1])
    top, left = max(limits[0], int(np.floor(y0)) - margin), max(limits[1], int(np.floor(x0)) - margin)
    height = max(0, min(limits[2], int(np.ceil(y1)) + margin) - top)
    width = max(0, min(limits[3], int(np.ceil(x1)) + margin) - left)
    mask, ring_start = np.zeros((height, width), np.bool_), 0
    for v in range(len(xy) - 1):
        if closes_ring(xy, ring_start, v):
            ring_start = v + 1
            continue
        a, b = (v, v + 1) if xy[v, 1] < xy[v + 1, 1] else (v + 1, v)
        for i in range(
            max(top, int(np.ceil(xy[a, 1] - 0.5))), min(top + height, int(np.ceil(xy[b, 1] - 0.5)))
        ):
            x = xy[a, 0] + (i + 0.5 - xy[a, 1]) * (xy[b, 0] - xy[a, 0]) / (xy[b, 1] - xy[a, 1])
            j = max(0, int(np.ceil(x - 0.5)) - left)
            if j < width:
                mask[i - top, j] = not mask[i - top, j]
    for i in range(height):
        for j in range(1, width):
            mask[i, j] = mask[i, j] != mask[i, j - 1]
    return mask, top, left


def draw(polygons: np.ndarray, ids: np.ndarray, window: Window, scale: tuple[float, float]) -> np.ndarray:
    """The labels in a window of a grid with `scale` (x, y) pixels per unit of the polygons.

    Where polygons overlap, a pixel goes to the one whose middle is nearest. At a scale of 1, a polygon
    that covers no pixel's centre still gets the pixel that it lies in.
    """
    labels, nearest = np.zeros(window.shape, np.uint32), np.empty(window.shape, np.float32)
    for start in range(0, len(polygons), _BATCH):
        xy, starts = Outlines.of(polygons[start : start + _BATCH])
        _draw(
            xy * scale, starts, ids[start : start + _BATCH], tuple(window), scale == (1, 1), labels, nearest
        )
    return labels


@kernel
def _draw(
    xy: np.ndarray,
    starts: np.ndarray,
    ids: np.ndarray,
    window: tuple[int, ...],
    keep_specks: bool,
    labels: np.ndarray,
    nearest: np.ndarray,
) -> None:
    for n in range(len(ids)):
        ring = xy[starts[n] : starts[n + 1]]
        x = y = 0.0
        for v in range(1, len(ring)):
            x, y = x + ring[v, 0] / (len(ring) - 1), y + ring[v, 1] / (len(ring) - 1)
        # A little beyond the window, so that only a true speck comes out empty.
        mask, top, left = fill(ring, _NO_MARGIN, (window[0] - 8, window[1] - 8, window[2] + 8, window[3] + 8))
        speck = keep_specks and max(mask.shape) < 8 and not mask.any()
        for i in range(max(top, window[0]), min(top + mask.shape[0], window[2])):
            for j in range(max(left, window[1]), min(left + mask.shape[1], window[3])):
                if mask[i - top, j - left] or (speck and i == int(y) and j == int(x)):
                    distance = np.float32((j + 0.5 - x) ** 2 + (i + 0.5 - y) ** 2)
                    u, v = i - window[0], j - window[1]
                    if labels[u, v] == 0 or distance < nearest[u, v]:
                        labels[u, v], nearest[u, v] = ids[n], distance


def trace(labels: np.ndarray, window: Window) -> tuple[np.ndarray, np.ndarray]:
    """A polygon along the pixel edges of each piece of a label, without its holes; and its label."""
    padded = np.pad(labels.astype(np.int64), 1)
    n_edges = 2 * (
        np.count_nonzero(padded[1:] != padded[:-1]) + np.count_nonzero(padded[:, 1:] != padded[:, :-1])
    )
    corners, values = np.empty((n_edges, 3), np.int64), np.empty(n_edges // 4, np.int64)
    n_corners, n_rings = _trace(padded, np.zeros(padded.shape, bool), corners, values)
    if not n_rings:
        return np.empty(0, object), values[:0]
    xy = corners[:n_corners, :2] + (window.left - 1, window.top - 1)
    return repaired(shapely.polygons(shapely.linearrings(xy, indices=corners[:n_corners, 2]))), values[
        :n_rings
    ]


@kernel
def _trace(labels: np.ndarray, seen: np.ndarray, corners: np.ndarray, values: np.ndarray) -> tuple[int, int]:
    n_corners = n_rings = 0
    for top in range(1, labels.shape[0] - 1):
        for left in range(1, labels.shape[1] - 1):
            value = labels[top, left]
            if value == 0 or labels[top - 1, left] == value or seen[top, left]:
                continue
            # Walk from corner to corner with the label on the right hand.
            x, y, dx, dy, area, n = left, top, 1, 0, 0, n_corners
            while True:
                if dx == 1:
                    seen[y, x] = True
                x, y, area = x + dx, y + dy, area + x * dy
                on_right = labels[y + (dy + dx - 1) // 2, x + (dx - dy - 1) // 2] == value
                on_left = labels[y + (dy - dx - 1) // 2, x + (dx + dy - 1) // 2] == value
                if on_left or not on_right:
                    corners[n, 0], corners[n, 1], corners[n, 2] = x, y, n_rings
                    n += 1
                    dx, dy = (dy, -dx) if on_right else (-dy, dx)
                if x == left and y == top and dx == 1:
                    break
            if area > 0:  # holes run the other way round
                values[n_rings], n_corners, n_rings = value, n, n_rings + 1
    return n_corners, n_rings


def join(pieces: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One shape for each distinct value, in the order of the values."""
    order = np.argsort(values, kind="stable")
    distinct, starts, sizes = np.unique(values[order], return_index=True, return_counts=True)
    shapes = pieces[order[starts]]
    for i in np.flatnonzero(sizes > 1):
        shapes[i] = shapely.union_all(pieces[order[starts[i] : starts[i] + sizes[i]]])
    return shapes, distinct
