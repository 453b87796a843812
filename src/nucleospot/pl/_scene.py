"""What there is to draw of each section, in the units of its spots' own positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from nucleospot import _keys
from nucleospot._core.polygons import centroids
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide import measures
from nucleospot._slide.cells import nucleus_records
from nucleospot._slide.sections import Section, find_sections
from nucleospot._slide.spots import find_spots, require_spatialdata
from nucleospot._slide.transforms import apply
from nucleospot._store.records import Record, record_of

if TYPE_CHECKING:
    from spatialdata import SpatialData

Data: TypeAlias = "AnnData | SpatialData"

_UNKNOWN_WIDTH = 0.85  # of the distance between spots


@dataclass(frozen=True)
class Scene:
    """One section. Spots that are in no store have neither a placement nor an image."""

    data: Any
    key_added: str | None
    name: str
    microns_per_unit: float | None = None
    section: Section | None = None
    nuclei: Record | None = None
    image_key: str | None = None

    def to_units(self, element: Any) -> np.ndarray:
        assert self.section is not None
        return self.section.placement.require(element)

    def shapes(self, base: str) -> Any:
        """The outlines of the nuclei or of the cells, or None."""
        if self.nuclei is None:
            return None
        name = _keys.element_name(base, self.key_added, self.nuclei.parameters["suffix"])
        return self.data[name] if record_of(self.data, name) else None

    @cached_property
    def centres(self) -> pd.DataFrame:
        """The x and y of each nucleus, by its id."""
        nuclei = self.shapes(_keys.NUCLEUS_BOUNDARIES)
        if nuclei is None:
            return pd.DataFrame(np.empty((0, 2)))
        return pd.DataFrame(apply(self.to_units(nuclei), centroids(nuclei)), nuclei.index)

    @cached_property
    def spots(self) -> tuple[np.ndarray, np.ndarray]:
        """This section's rows in the proportions, and their positions. Spots without one are left out."""
        table = spot_table(self.data, self.key_added)
        spots = find_spots(table)
        rows = np.flatnonzero(spot_sections(table) == self.name)
        positions = spots.positions[rows]
        # The stored positions would be wrong for a slide that has been transformed since.
        if self.section and self.name in self.data.shapes:
            shapes = self.data[self.name]
            centres = pd.DataFrame(centroids(shapes), shapes.index)
            positions = centres.reindex(table.obs[_keys.SPOT_ID].iloc[rows]).to_numpy()
        placed = np.isfinite(positions).all(axis=1)
        return rows[placed], positions[placed]

    @cached_property
    def spot_width(self) -> float:
        if self.section and self.name in self.data.shapes:
            return measures.drawn_diameter(self.data[self.name])
        pitch = measures.neighbour_distances(self.spots[1])[0]
        return _UNKNOWN_WIDTH * pitch if 0 < pitch < np.inf else 1.0

    def cells(self) -> tuple[np.ndarray, np.ndarray]:
        """This section's rows in the cell table, and the centres of their nuclei."""
        obs = cell_table(self.data, self.key_added).obs
        rows = np.flatnonzero(obs[_keys.SECTION] == self.name)
        positions = self.centres.reindex(obs[_keys.CELL_ID].iloc[rows]).to_numpy()
        placed = np.isfinite(positions).all(axis=1)
        return rows[placed], positions[placed]


def spot_table(data: Data, key_added: str | None) -> AnnData:
    """The table that has a row for each row of the proportions."""
    if isinstance(data, AnnData):
        return data
    return data.tables[_keys.element_name(_keys.SPOT_PROPORTIONS, key_added)]


def spot_sections(table: AnnData) -> pd.Categorical:
    is_result = _keys.SIGNATURES in table.varm and _keys.SECTION in table.obs
    return pd.Categorical(table.obs[_keys.SECTION]) if is_result else find_spots(table).sections


def cell_table(sdata: Data, key_added: str | None) -> AnnData:
    require_spatialdata(sdata)
    name = _keys.element_name(_keys.CELL_TABLE, key_added)
    if record_of(sdata, name) is None:
        raise NucleospotError(
            f"There is no table {name!r} made by nucleospot; there is {listing(sdata.tables)}. Run "
            "ns.run(), or the steps up to ns.tl.assign_cell_types(), and pass the same key_added here."
        )
    return sdata.tables[name]


def find_scenes(
    data: Data, key_added: str | None, section: str | None = None, image: bool | str | Sequence[str] = True
) -> list[Scene]:
    """The sections that have proportions or nuclei."""
    scenes = _loose_scenes(data, key_added) if _is_loose(data, key_added) else _placed(data, key_added, image)
    if section is not None and section not in (names := [scene.name for scene in scenes]):
        raise NucleospotError(f"There is no section {section!r}. Set section to one of {listing(names)}.")
    return [scene for scene in scenes if section in (None, scene.name)]


def _is_loose(data: Data, key_added: str | None) -> bool:
    if isinstance(data, AnnData):
        return True
    if nucleus_records(data, key_added):
        return False
    regions = spot_table(data, key_added).obs.get(_keys.REGION)
    return regions is None or not all(region in data for region in regions.unique())


def _loose_scenes(data: Data, key_added: str | None) -> list[Scene]:
    sections = spot_sections(spot_table(data, key_added)).remove_unused_categories()
    return [Scene(data, key_added, name) for name in sections.categories]


def _placed(sdata: "SpatialData", key_added: str | None, image: bool | str | Sequence[str]) -> list[Scene]:
    from spatialdata import SpatialData

    nuclei = {record.parameters["section"]: record for record in nucleus_records(sdata, key_added).values()}
    proportions = record_of(sdata, _keys.element_name(_keys.SPOT_PROPORTIONS, key_added))
    records = [record for record in (proportions, *nuclei.values()) if record]
    table_key = next((record.parameters["table_key"] for record in records), None)
    segmented = [key for record in nuclei.values() if (key := record.parameters["image_key"]) in sdata.images]
    options: dict[str, Any] = {
        "table_key": table_key,
        "image_key": segmented or None if isinstance(image, bool) else image,
    }
    visible = sdata
    if image is False and not segmented:  # so that images which do not fit are no obstacle
        elements = {name: element for kind, name, element in sdata.gen_elements() if kind != "images"}
        visible = SpatialData.init_from_elements(elements, attrs=sdata.attrs)
    try:
        sections, measured = find_sections(visible, **options), True
    except NucleospotError:
        # A map needs no micrometres. Any other fault is raised again.
        sections, measured = find_sections(visible, microns_per_pixel=1.0, **options), False
    scenes = []
    for section in sections:
        record = nuclei.get(section.name)
        scale = section.microns_per_unit if measured else None
        scale = record.parameters["microns_per_unit"] if record else scale
        image_key = section.image_key if image else None
        scenes.append(Scene(sdata, key_added, section.name, scale, section, record, image_key))
    return scenes
