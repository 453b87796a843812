"""The levels of an image or of labels, and the element that holds them."""

from typing import Any


def levels_of(raster: Any) -> list[Any]:
    """The DataArrays of an image or labels element, finest first."""
    if not hasattr(raster, "children"):
        return [raster]
    return [next(iter(level.data_vars.values())) for level in raster.children.values()]


def from_levels(levels: list[Any], transformations: dict[str, Any]) -> Any:
    """An element from its DataArrays. spatialdata's own parser would make the coarser ones itself."""
    from spatialdata.transformations._utils import _set_transformations, compute_coordinates
    from xarray import Dataset, DataTree

    scales = {f"scale{number}": Dataset({"image": level}) for number, level in enumerate(levels)}
    raster = DataTree.from_dict(scales) if len(levels) > 1 else levels[0]
    _set_transformations(raster, transformations)
    return compute_coordinates(raster)
