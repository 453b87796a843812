"""Where one section's nuclei come from: a model run on its image, or an element of the user's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nucleospot._core.polygons import transformed
from nucleospot._core.segmentation import features
from nucleospot._errors import NucleospotError, listing, warn
from nucleospot._slide.sections import Section
from nucleospot._store.records import fingerprint
from nucleospot._tiling.nuclei import find_nuclei, measure_nuclei
from nucleospot._tiling.pyramid import Pyramid, digest
from nucleospot._tiling.survey import survey, thumbnail_level
from nucleospot.im import _own
from nucleospot.im._models import BUNDLED, HE_MODELS, Segmenter, channel_names, usual_channels

if TYPE_CHECKING:
    from spatialdata import SpatialData

COARSEST_MICRONS = 2.0
_DOUBTFUL_MICRONS = 1.1
_MOST_SQUARE_MILLIMETRES = 40_000  # a standard slide has 1,900


class ImageTooCoarseError(NucleospotError):
    """The image cannot show nuclei. The spots can still be deconvolved."""


class Nuclei(NamedTuple):
    polygons: np.ndarray
    stain: np.ndarray
    source_ids: np.ndarray | None = None


def _pixel_size(to_microns: np.ndarray) -> float:
    return float(np.linalg.norm(to_microns[:2, :2], axis=0).max())


def require_fine_image(sdata: "SpatialData", section: Section) -> None:
    if section.image_key is None:
        raise NucleospotError(
            f"No image lies under {section.name!r}. Add one, or name your own nuclei with nuclei_key "
            "(--nuclei-key)."
        )
    size = _pixel_size(section.to_microns(sdata[section.image_key]))
    if size > COARSEST_MICRONS:
        raise ImageTooCoarseError(
            f"The pixels of {section.image_key!r} are {size:.3g} µm wide, too coarse to show nuclei: they "
            f"need {COARSEST_MICRONS:g} µm at most, and are best found at 0.5 µm or less. Use the "
            "full-resolution scan in place of a preview, or name your own nuclei with nuclei_key "
            "(--nuclei-key)."
        )
    if size > _DOUBTFUL_MICRONS:
        warn(
            f"The pixels of {section.image_key!r} are {size:.3g} µm wide, so small and crowded nuclei "
            "will be missed."
        )


def _pyramid(image: Any, name: str, channels: list[int], to_microns: np.ndarray) -> Pyramid:
    pyramid = Pyramid.of(image, channels, to_microns)
    if pyramid.levels[0].ndim != 3:
        raise NucleospotError(
            f"{name!r} is a 3D image. Choose or project one plane, and add it as a 2D image."
        )
    area = np.prod(pyramid.microns) * np.prod(pyramid.shape, dtype=float) / 1e6
    if area > _MOST_SQUARE_MILLIMETRES:
        raise NucleospotError(
            f"{name!r} would cover {area:,.0f} mm². Check microns_per_pixel (--microns-per-pixel)."
        )
    return pyramid


def _image_fingerprint(pyramid: Pyramid) -> str:
    """Of the level that the tissue is found on, where any change that matters shows."""
    return fingerprint(pyramid.shape, digest(pyramid.levels[thumbnail_level(pyramid)]))


@dataclass(frozen=True)
class ModelSource:
    image_key: str
    pyramid: Pyramid
    segmenter: Segmenter
    parameters: dict[str, Any]
    inputs: dict[str, str]

    @classmethod
    def plan(
        cls, image: Any, section: Section, segmenter: Segmenter, channel: str | int | None
    ) -> "ModelSource":
        key = str(section.image_key)
        channels = segmenter.channels(image, key, channel)
        pyramid = _pyramid(image, key, channels, section.to_microns(image))
        microns = segmenter.microns_per_pixel or min(pyramid.microns)
        parameters = {**segmenter.as_parameters(), "model_microns_per_pixel": microns, "channels": channels}
        return cls(
            key,
            pyramid,
            segmenter,
            parameters,
            {"image": _image_fingerprint(pyramid), "model": segmenter.fingerprint},
        )

    @property
    def n_channels(self) -> int:
        """Of those in which stain is measured."""
        return self.pyramid.n_channels if self.pyramid.n_channels in (1, 3) else 0

    @property
    def feature_names(self) -> list[str]:
        return features.feature_names(self.n_channels)

    def nuclei(self, tile_size: int) -> Nuclei | None:
        surveyed, microns = survey(self.pyramid), self.parameters["model_microns_per_pixel"]
        if surveyed.staining.dark_field and self.n_channels == 3 and self.segmenter.name in HE_MODELS:
            raise NucleospotError(
                f"{self.image_key!r} is bright on a dark ground, like fluorescence, so it cannot be read as "
                "H&E. Name the nuclear stain with channel (--channel), and use the model "
                "'2D_versatile_fluo' or 'bundled' (--model)."
            )
        as_grey_stain = self.segmenter.name == BUNDLED and self.n_channels == 1
        detector = self.segmenter.detector(microns)
        found = find_nuclei(
            self.pyramid,
            surveyed,
            detector,
            microns=microns,
            tile_size=tile_size,
            as_grey_stain=as_grey_stain,
        )
        return Nuclei(*found) if found else None


@dataclass(frozen=True)
class OwnSource:
    nuclei_key: str
    element: Any
    to_image: np.ndarray | None
    pyramid: Pyramid | None  # if stain can be measured in it
    parameters: dict[str, Any]
    inputs: dict[str, str]

    @classmethod
    def plan(cls, sdata: "SpatialData", section: Section, channel: str | int | None) -> "OwnSource":
        key = str(section.nuclei_key)
        element = sdata[key]
        inputs = {"nuclei": fingerprint(_own.check_own(element, key), section.to_microns(element))}
        if section.image_key is None:
            return cls(key, element, None, None, {}, inputs)
        image = sdata[section.image_key]
        to_microns, channels = section.to_microns(image), usual_channels(image, section.image_key, channel)
        to_image = np.linalg.solve(to_microns, section.to_microns(element))
        pyramid = None
        if not channels:
            warn(
                f"No stain is measured, since any of {listing(channel_names(image))} could be the nuclear "
                "one. Name it with channel (--channel)."
            )
        elif _pixel_size(to_microns) <= COARSEST_MICRONS:
            pyramid = _pyramid(image, section.image_key, channels, to_microns)
            inputs["image"] = _image_fingerprint(pyramid)
        return cls(key, element, to_image, pyramid, {"channels": channels}, inputs)

    @property
    def n_channels(self) -> int:
        return self.pyramid.n_channels if self.pyramid else 0

    @property
    def feature_names(self) -> list[str]:
        return (
            []
            if _own.is_circles(self.element) and not self.pyramid
            else features.feature_names(self.n_channels)
        )

    def nuclei(self, tile_size: int) -> Nuclei | None:
        polygons, ids = _own.own_polygons(self.element, self.nuclei_key)
        if not len(polygons):
            return None
        if self.to_image is not None and not np.allclose(self.to_image, np.eye(3), rtol=0, atol=1e-12):
            polygons = transformed(polygons, self.to_image)
        if not self.pyramid:
            return Nuclei(polygons, np.empty((len(polygons), 0)), ids)
        return Nuclei(
            polygons, measure_nuclei(self.pyramid, survey(self.pyramid).staining, polygons, tile_size), ids
        )
