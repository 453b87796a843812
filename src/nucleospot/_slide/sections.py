"""Pair each section's spots with its image and nuclei, and find its micrometres."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nucleospot import _keys
from nucleospot._errors import NucleospotError, listing, with_flag
from nucleospot._slide import measures
from nucleospot._slide.spots import Spots, find_spots, require_spatialdata, users_tables
from nucleospot._slide.transforms import apply, coordinate_systems, raster_size, scale_of

if TYPE_CHECKING:
    from spatialdata import SpatialData

Keys = str | Sequence[str] | None

_PREVIEW_MICRONS = 1.5  # coarser images lose to any finer one
_MIN_SHARE_ON_IMAGE = 0.5


@dataclass(frozen=True)
class Section:
    """One piece of tissue. Its micrometre frame is its anchor's own coordinates, scaled.

    The anchor is the element of spots or, in a store without spots, the image or the nuclei.
    """

    name: str
    suffix: str | None
    table_key: str | None
    image_key: str | None
    nuclei_key: str | None
    microns_per_unit: float
    placement: "_Placement" = field(repr=False, compare=False)

    def to_microns(self, element: Any) -> np.ndarray:
        """The affine map from an element's own (x, y) to micrometres."""
        return np.diag([self.microns_per_unit, self.microns_per_unit, 1]) @ self.placement.require(element)

    def as_parameters(self) -> dict[str, Any]:
        return {
            "section": self.name,
            "suffix": self.suffix,
            "table_key": self.table_key,
            "image_key": self.image_key,
            "nuclei_key": self.nuclei_key,
            "microns_per_unit": self.microns_per_unit,
        }


@dataclass(frozen=True)
class _Placement:
    """How other elements lie relative to an anchor."""

    anchor: str
    from_system: dict[str, np.ndarray]
    positions: np.ndarray  # of the spots, in the anchor's units

    def shares_system(self, element: Any) -> bool:
        return bool(self.from_system.keys() & coordinate_systems(element).keys())

    def maps(self, element: Any) -> dict[str, np.ndarray]:
        """The maps to the anchor's units, by coordinate system, that put a raster under the spots."""
        maps = {
            system: self.from_system[system] @ affine
            for system, affine in coordinate_systems(element).items()
            if system in self.from_system
        }
        if not hasattr(element, "sizes") or not len(self.positions):
            return maps
        return {system: affine for system, affine in maps.items() if self._covers(element, affine)}

    def _covers(self, raster: Any, affine: np.ndarray) -> bool:
        pixels = apply(np.linalg.inv(affine), self.positions)
        return ((pixels >= 0) & (pixels <= raster_size(raster))).all(axis=1).mean() >= _MIN_SHARE_ON_IMAGE

    def require(self, element: Any, name: str = "the element") -> np.ndarray:
        if not self.shares_system(element):
            raise NucleospotError(
                f"{name} is in the coordinate systems {listing(coordinate_systems(element))}, and "
                f"{self.anchor!r} in {listing(self.from_system)}. Put them in a common one with "
                "spatialdata.transformations.set_transformation()."
            )
        maps = self.maps(element)
        if not maps:
            width, height = raster_size(element)
            low, high = self.positions.min(axis=0), self.positions.max(axis=0)
            raise NucleospotError(
                f"Most spots of {self.anchor!r} do not lie on {name}. It is {width:,} x {height:,} px, and "
                f"the spots span x {low[0]:,.0f} to {high[0]:,.0f} and y {low[1]:,.0f} to {high[1]:,.0f}. "
                "Use the image that the positions refer to, or set the transformation between the two."
            )
        first, *others = maps.values()
        probes = apply(np.linalg.inv(first), self.positions) if len(self.positions) else 1e3 * np.eye(2)
        tolerance = 2 * max(scale_of(first), 1e-3 * np.ptp(apply(first, probes), axis=0).max())
        if any(np.abs(apply(other - first, probes)).max() > tolerance for other in others):
            raise NucleospotError(
                f"The coordinate systems {listing(maps)} place {name} differently against {self.anchor!r}. "
                "Keep the right one with spatialdata.transformations.remove_transformation()."
            )
        return first


def find_sections(
    sdata: "SpatialData",
    *,
    table_key: str | None = None,
    image_key: Keys = None,
    nuclei_key: Keys = None,
    microns_per_pixel: float | None = None,
) -> list[Section]:
    """Every section of the store. ``microns_per_pixel`` is the image's or, without one, the spots'."""
    require_spatialdata(sdata)
    microns_per_pixel = measures.positive(microns_per_pixel, "microns_per_pixel")
    images = existing_keys(image_key, list(sdata.images), "image_key")
    nuclei = existing_keys(nuclei_key, [*sdata.labels, *sdata.shapes], "nuclei_key")
    spots = find_spots(sdata, table_key) if table_key or users_tables(sdata) else None
    anchors = _spot_anchors(sdata, spots) if spots else [_lone_anchor(sdata, images, nuclei)]
    sections = []
    for anchor in anchors:
        placement = _place(sdata, anchor, anchors, spots)
        several = len(anchors) > 1
        pictures = _fitting(sdata, images or list(sdata.images), placement, several)
        finest = min((scale_of(affine) for affine in pictures.values()), default=1.0)
        scale = microns_per_pixel / finest if microns_per_pixel else _known_scale(sdata, anchor, spots)
        own_nuclei = list(_fitting(sdata, nuclei, placement, several))
        for name in own_nuclei:
            _require_nuclei_near(sdata, name, placement)
        sections.append(
            Section(
                name=anchor,
                suffix=anchor if several else None,
                table_key=spots.table_key if spots else None,
                image_key=_choose_image(pictures, scale),
                nuclei_key=_only(own_nuclei, "nuclei_key") if own_nuclei else None,
                microns_per_unit=float(scale),
                placement=placement,
            )
        )
    _require_one_each(sections, images + nuclei)
    return sections


def existing_keys(keys: Keys, present: list[str], option: str) -> list[str]:
    names = [keys] if isinstance(keys, str) else list(keys or [])
    for name in names:
        if name not in present:
            raise NucleospotError(
                f"The store has no element {name!r}. Set {with_flag(option)} to one of: {listing(present)}."
            )
    return names


def _spot_anchors(sdata: "SpatialData", spots: Spots) -> list[str]:
    if not spots.regions or any(region not in sdata for region in spots.regions):
        raise NucleospotError(
            f"The table {spots.table_key!r} annotates no element of the store, so its spots cannot be "
            "placed. Link it to the spots' shapes with SpatialData.set_table_annotates_spatialelement(), or "
            "make the store with ns.io.from_arrays()."
        )
    if list(spots.sections.categories) != spots.regions:
        raise NucleospotError(
            f"The sections {listing(spots.sections.categories)} lie on top of one another in "
            f"{listing(spots.regions)}, so one image cannot show them. Give ns.io.from_arrays() a dict with "
            "each section's image, or none."
        )
    return spots.regions


def _lone_anchor(sdata: "SpatialData", images: list[str], nuclei: list[str]) -> str:
    names = images or list(sdata.images)
    if not names and not nuclei:
        raise NucleospotError("The store has no image. Add one, or name your own nuclei with nuclei_key.")
    return _only(names, "image_key") if names else _only(nuclei, "nuclei_key")


def _place(sdata: "SpatialData", anchor: str, anchors: list[str], spots: Spots | None) -> _Placement:
    systems = coordinate_systems(sdata[anchor])
    # Concatenated stores pile all their sections into one system, and keep them apart in others.
    piled = {system for other in anchors if other != anchor for system in coordinate_systems(sdata[other])}
    own = {system: affine for system, affine in systems.items() if system not in piled} or systems
    positions = spots.positions[spots.sections == anchor] if spots else np.empty((0, 2))
    return _Placement(
        anchor,
        {system: np.linalg.inv(affine) for system, affine in own.items()},
        positions[np.isfinite(positions).all(axis=1)],
    )


def _fitting(
    sdata: "SpatialData", names: list[str], placement: _Placement, several: bool
) -> dict[str, np.ndarray]:
    """The elements that lie on this section. If none does, the nearest miss explains why."""
    related = [name for name in names if placement.shares_system(sdata[name])]
    fitting = [name for name in related if placement.maps(sdata[name])]
    checked = fitting or related[:1] or ([] if several else names[:1])
    return {name: placement.require(sdata[name], repr(name)) for name in checked}


def _require_nuclei_near(sdata: "SpatialData", name: str, placement: _Placement) -> None:
    spots = placement.positions
    if name not in sdata.shapes or len(spots) < 2:  # labels have been held against the spots already
        return
    if name == placement.anchor:
        raise NucleospotError(f"{name!r} holds the spots. Set nuclei_key (--nuclei-key) to your nuclei.")
    left, top, right, bottom = sdata[name].total_bounds
    box = np.array([[left, top], [left, bottom], [right, top], [right, bottom]])
    corners, margin = apply(placement.require(sdata[name]), box), measures.neighbour_distances(spots)[0]
    low, high = corners.min(axis=0) - margin, corners.max(axis=0) + margin
    if np.isfinite(corners).all() and not ((spots >= low) & (spots <= high)).all(axis=1).any():
        raise NucleospotError(
            f"No spot of {placement.anchor!r} lies among the nuclei {name!r}. Use the nuclei of this "
            "section, in the same pixels, or set the transformation between the two."
        )


def _known_scale(sdata: "SpatialData", anchor: str, spots: Spots | None) -> float:
    if saved := measures.saved(sdata, _keys.MICRONS_PER_PIXEL, anchor):
        return saved
    if spots:
        rows = spots.sections == anchor
        if visium := measures.visium_geometry(spots.table.obs[rows], spots.positions[rows]):
            return visium[0]
    raise NucleospotError(
        "The pixel size is unknown: the store does not hold it, and the spots are not a Visium array. Give "
        "the width of one full-resolution pixel in micrometres with microns_per_pixel (--microns-per-pixel)."
    )


def _choose_image(pictures: dict[str, np.ndarray], microns_per_unit: float) -> str | None:
    pixel_sizes = {name: scale_of(affine) * microns_per_unit for name, affine in pictures.items()}
    fine = [name for name, size in pixel_sizes.items() if size <= _PREVIEW_MICRONS]
    return _only(fine, "image_key") if fine else min(pixel_sizes, key=pixel_sizes.__getitem__, default=None)


def _only(names: list[str], option: str) -> str:
    if len(names) > 1:
        raise NucleospotError(
            f"Several elements fit: {listing(names)}. Choose one for each section with {with_flag(option)}."
        )
    return names[0]


def _require_one_each(sections: list[Section], requested: list[str]) -> None:
    used = [key for section in sections for key in (section.image_key, section.nuclei_key) if key]
    if shared := sorted({key for key in used if used.count(key) > 1}):
        raise NucleospotError(
            f"Several elements of spots lie on {listing(shared)}, so its nuclei would be counted twice. "
            "Merge those spots into one element, or give each section a coordinate system of its own."
        )
    if unused := [key for key in requested if key not in used]:
        raise NucleospotError(
            f"{listing(unused)} lies on none of the sections {listing(s.name for s in sections)}. Put it in "
            "its section's coordinate system with spatialdata.transformations.set_transformation()."
        )
