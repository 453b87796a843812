"""A part of the tissue image, read from the coarsest level of its pyramid that is fine enough."""

from typing import Any, NamedTuple

import numpy as np

from nucleospot._slide.transforms import apply, raster_size
from nucleospot._tiling.execute import on_threads
from nucleospot._tiling.multiscale import levels_of
from nucleospot.pl._scene import Scene

Box = tuple[float, float, float, float]  # the least x and y, then the greatest


class Picture(NamedTuple):
    rgb: np.ndarray  # (y, x, 3) uint8
    to_units: np.ndarray


def box_around(points: np.ndarray, margin: float = 0) -> Box:
    (left, top), (right, bottom) = points.min(axis=0) - margin, points.max(axis=0) + margin
    return left, top, right, bottom


def corners(box: Box) -> np.ndarray:
    return np.array([(x, y) for x in box[::2] for y in box[1::2]], float)


def read_picture(scene: Scene, box: Box, pixels: int) -> Picture | None:
    """The image under the box, with between `pixels` and twice that along its longer side, if it has them."""
    if scene.image_key is None:
        return None
    image = scene.data[scene.image_key]
    to_units, size = scene.to_units(image), raster_size(image)
    wanted = np.reshape(box_around(apply(np.linalg.inv(to_units), corners(box))), (2, 2))
    shrinkage = max(np.ptp(wanted, axis=0).max() / pixels, 1)
    level = [level for level in levels_of(image) if size[0] / level.sizes["x"] <= shrinkage * 1.01][-1]
    scale = size / raster_size(level)
    low, high = np.clip([np.floor(wanted[0] / scale), np.ceil(wanted[1] / scale)], 0, raster_size(level))
    (left, top), (right, bottom) = low.astype(int), high.astype(int)
    step = max(int(shrinkage / scale.max()), 1)
    first = (step - 1) // 2
    window = level.data[_channels(scene, level), top + first : bottom : step, left + first : right : step]
    if not window.size:
        return None
    with on_threads():
        values = np.asarray(window)
    origin = (low + first + 0.5 - step / 2) * scale
    placement = np.array([[scale[0] * step, 0, origin[0]], [0, scale[1] * step, origin[1]], [0, 0, 1]])
    return Picture(_as_rgb(values), to_units @ placement)


def _channels(scene: Scene, level: Any) -> list[int]:
    """Those that were segmented, or else the colours, or else the first."""
    used = scene.nuclei.parameters if scene.nuclei else {}
    if used.get("image_key") == scene.image_key and len(used.get("channels") or ()) in (1, 3):
        return used["channels"]
    return [0, 1, 2] if level.sizes["c"] in (3, 4) else [0]


def _as_rgb(values: np.ndarray) -> np.ndarray:
    if values.dtype != np.uint8 or len(values) == 1:
        values = np.nan_to_num(values.astype(np.float32))
        low, high = np.percentile(values[:, ::2, ::2], [0.1, 99.9])
        values = (np.clip((values - low) / (high - low or 1), 0, 1) * 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(values, (3, *values.shape[1:])).transpose(1, 2, 0))
