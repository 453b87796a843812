"""Spatial elements of a store behind a URL, which spatialdata cannot read itself."""

import tempfile
from pathlib import Path
from typing import Any

import dask.array as da
import spatialdata
import zarr
from spatialdata import SpatialData
from spatialdata._io._utils import _get_transformations_from_ngff_dict
from spatialdata.models import PointsModel
from spatialdata.transformations._utils import _set_transformations
from upath import UPath
from xarray import DataArray, DataTree

from nucleospot._tiling.multiscale import from_levels


def read_spatial_elements(store: UPath, root: zarr.Group) -> SpatialData:
    elements = {
        name: read_raster(group) for kind in ("images", "labels") for name, group in groups(root, kind)
    }
    elements |= {name: _points(store / "points" / name, group) for name, group in groups(root, "points")}
    elements |= _shapes(store, root)
    attrs = {key: value for key, value in root.attrs.asdict().items() if key != "spatialdata_attrs"}
    return SpatialData.init_from_elements(elements, attrs=attrs)


def groups(root: zarr.Group, kind: str) -> list[tuple[str, zarr.Group]]:
    parent = root.get(kind)
    found = parent.groups() if isinstance(parent, zarr.Group) else []
    return sorted((pair for pair in found if not pair[0].startswith(".")), key=lambda pair: pair[0])


def read_raster(group: Any) -> DataArray | DataTree:
    attributes: Any = group.attrs.asdict()
    attributes = attributes | attributes.get("ome", {})
    (multiscale,) = attributes["multiscales"]
    axes = [axis["name"] for axis in multiscale["axes"]]
    channels = (attributes.get("omero") or attributes.get("channels_metadata") or {}).get("channels")
    coords = {"c": [channel["label"] for channel in channels]} if channels and "c" in axes else {}
    levels = [
        DataArray(da.from_zarr(group[level["path"]]), name="image", dims=axes, coords=coords)
        for level in multiscale["datasets"]
    ]
    return from_levels(levels, _get_transformations_from_ngff_dict(multiscale["coordinateTransformations"]))


def _points(folder: UPath, group: zarr.Group) -> Any:
    import dask.dataframe as dd

    attributes: Any = group.attrs.asdict()
    points = dd.read_parquet(str(folder / "points.parquet"), storage_options=dict(folder.storage_options))
    _set_transformations(points, _get_transformations_from_ngff_dict(attributes["coordinateTransformations"]))
    keys = {
        key: value for key, value in attributes.get(PointsModel.ATTRS_KEY, {}).items() if key != "version"
    }
    if keys:
        points.attrs[PointsModel.ATTRS_KEY] = keys
    return points


def _shapes(store: UPath, root: zarr.Group) -> dict[str, Any]:
    """Shapes are held in memory anyway, so they are fetched and handed to spatialdata's own reader."""
    names = [name for name, _ in groups(root, "shapes")]
    if not names:
        return {}
    files = store.fs.find(f"{store.path}/shapes/")
    with tempfile.TemporaryDirectory() as mirror:
        zarr.create_group(mirror, zarr_format=root.metadata.zarr_format, attributes=root.attrs.asdict())
        store.fs.get(files, [str(Path(mirror, file.removeprefix(f"{store.path}/"))) for file in files])
        return dict(spatialdata.read_zarr(mirror, selection=("shapes",)).shapes)
