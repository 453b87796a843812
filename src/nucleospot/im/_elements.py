"""Make the shapes and labels of one set of outlines, and hand them over."""

import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nucleospot._store.records import Record, add_element, record_of, stamp
from nucleospot._tiling.labels import lazy_labels, level_shapes
from nucleospot._tiling.multiscale import from_levels, levels_of

if TYPE_CHECKING:
    from spatialdata import SpatialData


def _transformations(element: Any) -> dict[str, Any]:
    from spatialdata.transformations import get_transformation

    return copy.deepcopy(get_transformation(element, get_all=True))


def boundaries_element(polygons: np.ndarray, columns: pd.DataFrame, *, like: Any) -> Any:
    """Polygons in the coordinates of the element `like`, with the index and columns given."""
    from geopandas import GeoDataFrame
    from spatialdata.models import ShapesModel

    return ShapesModel.parse(GeoDataFrame(columns, geometry=polygons), transformations=_transformations(like))


def labels_element(polygons: np.ndarray, ids: np.ndarray, image: Any) -> Any:
    """Lazy multiscale labels on the image's own grid."""
    from spatialdata.models import Labels2DModel

    levels = lazy_labels(polygons, ids, level_shapes([level.shape[-2:] for level in levels_of(image)]))
    return from_levels(
        [Labels2DModel.parse(level, dims=("y", "x")) for level in levels], _transformations(image)
    )


def deliver(
    sdata: "SpatialData", elements: dict[str, Any], records: dict[str, Record], *, inplace: bool
) -> "SpatialData | None":
    """Add the elements to the object, or return them in a new one."""
    from spatialdata import SpatialData

    if not inplace:
        for name, element in elements.items():
            stamp(element, name, records[name])
        return SpatialData.init_from_elements(elements)
    for name, record in records.items():
        if name in elements:
            add_element(sdata, name, elements[name], record)
        elif record_of(sdata, name):  # an earlier result of this step must not pass for the new one
            del sdata[name]
    return None
