"""Turn the `model` option into something that finds nuclei, and pick the channels that it needs."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from nucleospot._core.device import resolve_device
from nucleospot._core.segmentation.detectors import Detector, FunctionDetector, StarDetector
from nucleospot._core.segmentation.download import SHA256, published_model
from nucleospot._core.segmentation.models import BUNDLED_FOLDER, Model, read_model
from nucleospot._errors import NucleospotError, listing, with_flag
from nucleospot._store.records import fingerprint
from nucleospot._tiling.multiscale import levels_of

ModelLike = str | PathLike[str] | Callable[[np.ndarray], np.ndarray]

BUNDLED = "bundled"
HE_MODELS = ("2D_versatile_he", BUNDLED)
MICRONS_PER_PIXEL = {"2D_versatile_he": 0.25, "2D_versatile_fluo": 0.5, BUNDLED: 0.4}
_BUNDLED_LEAST_SQUARE_MICRONS = 6.0  # what it finds below that is ink and dirt
_FUNCTION_HALO_MICRONS = 32
_NUCLEAR_DYES = ("dapi", "hoechst")
_RGB = (["r", "g", "b"], ["red", "green", "blue"])


@dataclass(frozen=True)
class Segmenter:
    """A model with its options."""

    name: str
    model: Model | Callable[[np.ndarray], np.ndarray]
    microns_per_pixel: float | None  # None for the image's own
    device: str
    fingerprint: str

    def detector(self, microns_per_pixel: float) -> Detector:
        if isinstance(self.model, Model):
            least = _BUNDLED_LEAST_SQUARE_MICRONS if self.name == BUNDLED else 0
            return StarDetector(self.model, self.device, least / microns_per_pixel**2)
        return FunctionDetector(self.model, int(np.ceil(_FUNCTION_HALO_MICRONS / microns_per_pixel)))

    def as_parameters(self) -> dict[str, Any]:
        if not isinstance(self.model, Model):
            return {"model": self.name}
        thresholds = {"prob_thresh": self.model.prob_thresh, "nms_thresh": self.model.nms_thresh}
        return {"model": self.name, **thresholds, "precision": "float32"}

    def channels(self, image: Any, image_key: str, channel: str | int | None) -> list[int]:
        """The channels to show the model."""
        chosen, names = usual_channels(image, image_key, channel), channel_names(image)
        if not isinstance(self.model, Model):
            return chosen or list(range(len(names)))
        needed = self.model.architecture.n_channels
        if len(chosen) == needed or (len(chosen) == 1 and self.name == BUNDLED):
            return chosen
        if channel is None and len(names) == needed and self.name not in HE_MODELS:
            return list(range(needed))
        takes = "red, green and blue" if self.name in HE_MODELS else f"{needed} channel{'s' * (needed > 1)}"
        given = "one was chosen of" if channel is not None else f"{image_key!r} has {len(names)}:"
        raise NucleospotError(
            f"The model {self.name!r} takes {takes}, and {given} {listing(names)}. For H&E, use the model "
            "'2D_versatile_he' (--model) and choose no channel. For fluorescence, use '2D_versatile_fluo' "
            "and name the nuclear stain with channel (--channel). 'bundled' does either."
        )


def load_segmenter(
    model: ModelLike,
    *,
    prob_thresh: float | None,
    nms_thresh: float | None,
    microns: float | None,
    device: str,
) -> Segmenter:
    thresholds = {"prob_thresh": prob_thresh, "nms_thresh": nms_thresh}
    given = {option: value for option, value in thresholds.items() if value is not None}
    for option, value in given.items():
        if not 0 < value < 1:
            raise NucleospotError(f"{with_flag(option)} must lie between 0 and 1, not {value}.")
    device = "cpu" if device in ("cpu", None) else str(resolve_device(device))
    if callable(model):
        if given:
            raise NucleospotError(
                f"{listing(given)} apply to StarDist models. Leave them out with a function."
            )
        # Nothing tells whether a function has changed, so its results are never taken for current.
        return Segmenter(
            getattr(model, "__name__", type(model).__name__), model, microns, device, uuid.uuid4().hex
        )
    name = model if isinstance(model, str) and model in MICRONS_PER_PIXEL else None
    network = (
        published_model(name) if name in SHA256 else read_model(BUNDLED_FOLDER if name else _folder(model))
    )
    network = replace(
        network, prob_thresh=prob_thresh or network.prob_thresh, nms_thresh=nms_thresh or network.nms_thresh
    )
    weights = fingerprint(*(array for pair in network.filters for array in pair))
    if name:
        return Segmenter(name, network, microns or MICRONS_PER_PIXEL[name], device, weights)
    return Segmenter(f"{_folder(model).resolve().name}/", network, microns, device, weights)


def _folder(model: Any) -> Path:
    if not isinstance(model, str | PathLike) or not Path(model).expanduser().is_dir():
        raise NucleospotError(
            f"There is no model {str(model)!r}. Set model (--model) to one of {listing(MICRONS_PER_PIXEL)}, "
            "to a StarDist model folder, or to a function from a tile to its labels."
        )
    return Path(model).expanduser()


def channel_names(image: Any) -> list[str]:
    return [str(name) for name in levels_of(image)[0].coords["c"].values]


def usual_channels(image: Any, image_key: str, channel: str | int | None) -> list[int]:
    """The chosen channel; else red, green and blue, or the only one; else none."""
    names = channel_names(image)
    if channel is not None:
        positions = [str(i) for i in range(len(names))]
        for known in (names, positions) if isinstance(channel, str) else (positions,):
            if str(channel) in known:
                return [known.index(str(channel))]
        raise NucleospotError(
            f"{image_key!r} has no channel {channel!r}. Set channel (--channel) to one of {listing(names)}, "
            f"or to a position from 0 to {len(names) - 1}."
        )
    lower = [name.lower() for name in names]
    for colours in _RGB:
        if set(colours) <= set(lower) and len(names) <= 4:
            return [lower.index(colour) for colour in colours]
    fluorescent = any(dye in name for name in lower for dye in _NUCLEAR_DYES)
    return list(range(len(names))) if len(names) == 1 or (len(names) == 3 and not fluorescent) else []
