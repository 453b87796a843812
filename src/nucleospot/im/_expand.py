"""Grow nuclei into cell outlines."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import shapely

from nucleospot import _keys
from nucleospot._core.segmentation.expand import Expansion
from nucleospot._errors import NucleospotError
from nucleospot._slide.cells import link_cell_table, nucleus_records
from nucleospot._slide.spots import require_spatialdata
from nucleospot._slide.transforms import raster_size
from nucleospot._store.records import Record, require_free
from nucleospot._tiling.progress import progress
from nucleospot.im._elements import boundaries_element, deliver, labels_element

if TYPE_CHECKING:
    from spatialdata import SpatialData

DISTANCE = 5.0
_MOST_DISTANCE = 100.0


def expand_nuclei(
    sdata: "SpatialData", *, distance: float = DISTANCE, key_added: str | None = None, inplace: bool = True
) -> "SpatialData | None":
    """Grow each nucleus until it has gone `distance`, or meets a neighbour half-way.

    Adds the shapes ``cell_boundaries`` and, where there is an image, the lazy labels ``cell_labels``, with
    the ids of the nuclei. Cells never overlap, and each holds its nucleus, except for a part that it shares
    with another nucleus. The outlines are a geometric guess, not a membrane.

    Parameters
    ----------
    sdata
        A slide that :func:`segment_nuclei` has run on.
    distance
        In micrometres, at most 100.
    key_added
        The prefix that :func:`segment_nuclei` was given.
    inplace
        If False, return the new elements in a SpatialData of their own.

    Examples
    --------
    >>> import numpy as np
    >>> import nucleospot as ns
    >>> from spatialdata import SpatialData
    >>> from spatialdata.models import ShapesModel
    >>> circles = ShapesModel.parse(np.array([[10.0, 10], [20, 10]]), geometry=0, radius=3)
    >>> sdata = SpatialData(shapes={"mine": circles})
    >>> ns.im.segment_nuclei(sdata, nuclei_key="mine", microns_per_pixel=1)
    >>> ns.im.expand_nuclei(sdata, distance=5)
    >>> sdata["cell_boundaries"].bounds.round(1)
       minx  miny  maxx  maxy
    1   2.0   2.0  15.0  18.0
    2  15.0   2.0  28.0  18.0
    """
    require_spatialdata(sdata)
    check_distance(distance)
    nuclei = nucleus_records(sdata, key_added)
    if not nuclei:
        name = _keys.element_name(_keys.NUCLEUS_BOUNDARIES, key_added)
        raise NucleospotError(
            f"There is no {name!r} to grow. Run ns.im.segment_nuclei() first, with the same key_added."
        )
    plans = {name: expansion_records(record, distance, key_added) for name, record in nuclei.items()}
    records = {name: record for plan in plans.values() for name, record in plan.items()}
    if inplace:
        require_free(sdata, records)
    elements: dict[str, Any] = {}
    for name, plan in plans.items():
        elements.update(zip(plan, _grow(sdata, name, nuclei[name], distance, key_added), strict=True))
    result = deliver(sdata, elements, records, inplace=inplace)
    if inplace:
        link_cell_table(sdata, key_added)
    return result


def check_distance(distance: float) -> None:
    if not 0 <= distance <= _MOST_DISTANCE:
        raise NucleospotError(
            f"The distance to grow nuclei by must be 0 to {_MOST_DISTANCE:g} µm, not {distance}."
        )


def expansion_records(nuclei: Record, distance: float, key_added: str | None) -> dict[str, Record]:
    """The names and record of the cells that will grow from one section's nuclei: shapes, then any labels."""
    inherited = {key: nuclei.parameters[key] for key in ("section", "suffix", "image_key", _keys.TO_MICRONS)}
    record = Record("expand_nuclei", {**inherited, "distance": float(distance)}, {}, [nuclei.fingerprint])
    bases = [_keys.CELL_BOUNDARIES, *([_keys.CELL_LABELS] if inherited["image_key"] else [])]
    return {_keys.element_name(base, key_added, inherited["suffix"]): record for base in bases}


def _grow(
    sdata: "SpatialData", name: str, record: Record, distance: float, key_added: str | None
) -> list[Any]:
    nuclei, image = sdata[name], _grid_of(sdata, record, key_added)
    polygons = np.asarray(nuclei.geometry)
    expansion = Expansion(polygons, np.array(record.parameters[_keys.TO_MICRONS]), distance)
    cells = np.concatenate(
        [expansion.grow(rows) for rows in progress("Growing cells", iterable=expansion.batches())]
    )
    if image is not None:
        _keep_on_image(cells, polygons, raster_size(image))
    boundaries = boundaries_element(cells, pd.DataFrame(index=nuclei.index.copy()), like=nuclei)
    return (
        [boundaries] if image is None else [boundaries, labels_element(cells, nuclei.index.to_numpy(), image)]
    )


def _grid_of(sdata: "SpatialData", record: Record, key_added: str | None) -> Any:
    """A raster on the image's grid, if there was an image."""
    image_key = record.parameters["image_key"]
    labels_key = _keys.element_name(_keys.NUCLEUS_LABELS, key_added, record.parameters["suffix"])
    present = [key for key in (image_key, labels_key) if image_key and key in sdata]
    if image_key and not present:
        raise NucleospotError(
            f"The image {image_key!r} is gone. Put it back, or run ns.im.segment_nuclei() again."
        )
    return sdata[present[0]] if present else None


def _keep_on_image(cells: np.ndarray, nuclei: np.ndarray, size: np.ndarray) -> None:
    """Cut cells at the image's edge, unless their nucleus crosses it too."""

    def crossing(polygons: np.ndarray) -> np.ndarray:
        bounds = shapely.bounds(polygons)
        return ((bounds[:, :2] < 0) | (bounds[:, 2:] > size)).any(axis=1)

    rows = np.flatnonzero(crossing(cells))
    rows = rows[~crossing(nuclei[rows])]
    cells[rows] = shapely.intersection(cells[rows], shapely.box(0, 0, *size))
