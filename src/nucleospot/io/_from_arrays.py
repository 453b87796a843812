import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from spatialdata import SpatialData
from spatialdata.models import ShapesModel, TableModel
from spatialdata.transformations import Identity, set_transformation

from nucleospot import _keys
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide import measures
from nucleospot._slide.sections import find_sections
from nucleospot._slide.spots import ANNOTATION, Spots, find_spots
from nucleospot.io._images import parse_image
from nucleospot.io._tables import mend_keys, plain_text, unused

SPOTS, IMAGE, TABLE = "spots", "image", "table"


def from_arrays(
    spots: AnnData,
    image: str | os.PathLike[str] | Any | None = None,
    *,
    spot_diameter: float,
    microns_per_pixel: float,
    storage_options: Mapping[str, Any] | None = None,
) -> SpatialData:
    """Make a SpatialData from spots and an image. Save it with ``.write(path)``.

    Parameters
    ----------
    spots
        Counts, with each spot's x and y in ``obsm["spatial"]``, in pixels of the image. It is copied.
        A column of ``obs`` such as ``library_id``, ``section`` or ``sample`` tells sections apart.
    image
        The path or URL of a TIFF, OME-TIFF, SVS, JPEG or PNG file, or a (y, x, c) or (y, x) array. For
        several sections, a dict with one for each.
    spot_diameter
        In micrometres: 55 for Visium.
    microns_per_pixel
        The width of a pixel. Both measures are saved with the store.
    storage_options
        For the file system of the image's URL.

    Returns
    -------
    The elements ``"table"``, ``"spots"`` and ``"image"``, in pixels of the system ``"global"``. Several
    sections, unless they share one image, each get spots, an image and a system under their own name.

    Examples
    --------
    >>> spots = AnnData(np.ones((2, 3)), obsm={"spatial": np.array([[100, 100], [300, 100]])})
    >>> sdata = from_arrays(spots, spot_diameter=55, microns_per_pixel=0.5)
    >>> sdata["spots"].radius.tolist()
    [55.0, 55.0]
    """
    given = {_keys.SPOT_DIAMETER: spot_diameter, _keys.MICRONS_PER_PIXEL: microns_per_pixel}
    saved = {name: measures.positive(0 if value is None else value, name) for name, value in given.items()}
    found = _placed_spots(spots)
    for section in found.sections.categories:
        measures.require_apart(spot_diameter, found.positions[found.sections == section] * microns_per_pixel)
    regions, pictures = _regions_and_images(found.sections, image)
    elements: dict[str, Any] = {}
    for region, picture in zip(regions.categories, pictures, strict=True):
        rows = np.flatnonzero((regions == region) & np.isfinite(found.positions[:, 0]))
        if not len(rows):
            raise NucleospotError(
                f"No spot of {region!r} has a position. Add them, or leave the section out."
            )
        radius = spot_diameter / microns_per_pixel / 2
        parts = {region: ShapesModel.parse(found.positions[rows], geometry=0, radius=radius, index=rows)}
        if picture is not None:
            parts[IMAGE if len(pictures) == 1 else f"{IMAGE}_{region}"] = parse_image(
                picture, storage_options
            )
        for part in parts.values() if len(pictures) > 1 else ():
            set_transformation(part, {region: Identity()}, set_all=True)
        elements |= parts
    return assemble(spots.to_memory(copy=True) if spots.isbacked else spots.copy(), regions, elements, saved)


def assemble(
    table: AnnData, regions: pd.Categorical, elements: dict[str, Any], saved: Mapping[str, float | None]
) -> SpatialData:
    """Link a table of ours to its spots, whose index is their row, and save the measures."""
    for region in regions.categories:
        for name, value in saved.items():
            elements[region][name] = value
    elements = {**elements, TABLE: _annotated(table, regions)}
    sdata = SpatialData.init_from_elements(elements, attrs={_keys.RECORD: dict(saved)})
    find_sections(sdata)  # refuses an image that the spots do not lie on
    return sdata


def one_region(n_spots: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(n_spots, np.int8), [SPOTS])


def _placed_spots(spots: AnnData) -> Spots:
    if not isinstance(spots, AnnData):
        raise NucleospotError(
            f"spots must be an AnnData, not {type(spots).__name__}. Try anndata.read_h5ad()."
        )
    found = find_spots(spots)
    if np.isnan(found.positions).all():
        raise NucleospotError(
            "The spots have no positions. Put their x and y, in pixels, in obsm['spatial']. Without "
            "positions, pass the AnnData itself to ns.run() or ns.tl.deconvolve()."
        )
    return found


def _regions_and_images(sections: pd.Categorical, image: Any) -> tuple[pd.Categorical, list[Any]]:
    names = list(sections.categories)
    if isinstance(image, Mapping):
        by_name = {str(name): picture for name, picture in image.items()}
        if len(by_name) != len(names) or (len(names) > 1 and by_name.keys() != set(names)):
            raise NucleospotError(
                f"There are images for {listing(by_name)}, and the sections are {listing(names)}. Name each "
                "spot's section in obs['library_id'], and give one image for each."
            )
        pictures = [by_name[name] for name in names] if len(names) > 1 else list(by_name.values())
    else:
        pictures = [None] * len(names) if image is None else [image]
    if len(pictures) == 1:
        return one_region(len(sections)), pictures
    return sections.rename_categories(_element_names(names)), pictures


def _element_names(sections: list[str]) -> list[str]:
    """The sections' own names, as far as a store allows them."""
    names: list[str] = []
    for section in sections:
        name = re.sub(r"[^\w.-]+", "_", section).lstrip("._") or SPOTS
        names.append(unused(f"{SPOTS}_{name}" if name.lower().startswith(IMAGE) else name, [TABLE, *names]))
    return names


def _annotated(table: AnnData, regions: pd.Categorical) -> AnnData:
    table.uns.pop(ANNOTATION, None)
    mend_keys(table)
    table.obs, table.var = plain_text(table.obs), plain_text(table.var)
    region_key, instance_key = (unused(name, table.obs) for name in (_keys.REGION, _keys.SPOT_ID))
    table.obs[region_key] = regions.rename_categories(regions.categories.astype(object))
    table.obs[instance_key] = np.arange(table.n_obs)
    names = list(regions.categories)
    return TableModel.parse(
        table, region=names if names[1:] else names[0], region_key=region_key, instance_key=instance_key
    )
