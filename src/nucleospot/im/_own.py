"""The user's own nuclei, as labels, polygons or circles."""

from typing import Any

import numpy as np
import shapely

from nucleospot._core.polygons import repaired
from nucleospot._core.segmentation.outlines import Outlines
from nucleospot._errors import NucleospotError, listing, warn
from nucleospot._store.records import fingerprint
from nucleospot._tiling.labels import trace_labels
from nucleospot._tiling.multiscale import levels_of
from nucleospot._tiling.pyramid import digest

_OUTLINE_TYPES = (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON)


def _is_shapes(element: Any) -> bool:
    return hasattr(element, "geom_type")


def is_circles(element: Any) -> bool:
    return _is_shapes(element) and bool((element.geom_type == "Point").all())


def check_own(element: Any, name: str) -> str:
    """Refuse what cannot be nuclei, and return a fingerprint of the rest."""
    if not _is_shapes(element):
        labels = levels_of(element)[0]
        if labels.dims != ("y", "x") or labels.dtype.kind not in "iu":
            raise NucleospotError(
                f"{name!r} holds {labels.dtype} values on the axes {listing(labels.dims)}. nuclei_key "
                "(--nuclei-key) needs 2D labels, with one integer for each nucleus."
            )
        return fingerprint(labels.shape, digest(labels.data))
    shapes = np.asarray(element.geometry)
    radii = element["radius"].to_numpy(float) if is_circles(element) else np.empty(0)
    usable = radii > 0 if len(radii) else np.isin(shapely.get_type_id(shapes), _OUTLINE_TYPES)
    usable &= np.isfinite(shapely.bounds(shapes)).all(axis=1) & (np.isfinite(radii) if len(radii) else True)
    if not usable.all():
        raise NucleospotError(
            f"Some shapes of {name!r} are empty, or are not polygons or circles with a radius: "
            f"{listing(element.index[~usable])}. Remove them, or choose another nuclei_key (--nuclei-key)."
        )
    return fingerprint(*Outlines.of(shapes), radii, element.index.astype(str).tolist())


def own_polygons(element: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Valid polygons in the element's own coordinates, and the user's id of each, as text."""
    if not _is_shapes(element):
        polygons, values = trace_labels(levels_of(element)[0].data)
        return shapely.orient_polygons(polygons), values.astype(str)
    polygons, ids = shapely.force_2d(np.asarray(element.geometry)), np.asarray(element.index.astype(str))
    if is_circles(element):
        polygons = shapely.buffer(polygons, element["radius"].to_numpy(float))
    polygons = repaired(polygons)
    flat = shapely.area(polygons) == 0
    if flat.any():
        warn(f"{flat.sum():,} shapes of {name!r} have no area, and were left out: {listing(ids[flat])}.")
    return shapely.orient_polygons(shapely.remove_repeated_points(polygons[~flat])), ids[~flat]
