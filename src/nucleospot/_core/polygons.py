"""Arrays of Shapely shapes."""

from typing import Any

import numpy as np
import shapely

_BATCH = 20_000  # Shapely makes an object of each centre


def centroids(shapes: Any) -> np.ndarray:
    """The x, y of the centre of each shape, in an array or a GeoDataFrame; NaN for an empty one."""
    shapes = np.asarray(getattr(shapes, "geometry", shapes))
    centres = np.full((len(shapes), 2), np.nan)
    for start in range(0, len(shapes), _BATCH):
        batch = shapely.centroid(shapes[start : start + _BATCH])
        points, rows = shapely.get_coordinates(batch, return_index=True)
        centres[start + rows] = points
    return centres


def transformed(polygons: np.ndarray, affine: np.ndarray) -> np.ndarray:
    return shapely.transform(
        polygons, lambda xy: xy[:, :1] * affine[:2, 0] + xy[:, 1:] * affine[:2, 1] + affine[:2, 2]
    )


def repaired(polygons: np.ndarray) -> np.ndarray:
    """Valid polygons, changed only where they were not. One without area comes back empty."""
    broken, polygons = ~shapely.is_valid(polygons), polygons.copy()
    polygons[broken] = shapely.make_valid(polygons[broken], method="structure", keep_collapsed=False)
    return polygons
