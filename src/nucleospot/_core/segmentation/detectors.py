"""Find the nuclei that one tile owns, with a StarDist model or with the user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import shapely
from scipy import special

from nucleospot._core.polygons import centroids
from nucleospot._core.segmentation.cpu import CpuNetwork, Map, dependencies
from nucleospot._core.segmentation.models import Model
from nucleospot._core.segmentation.outlines import Outlines, join, trace
from nucleospot._core.segmentation.resample import Shape
from nucleospot._core.segmentation.suppress import ray_directions, suppress
from nucleospot._core.segmentation.window import Window
from nucleospot._errors import NucleospotError

_RIVALS = 48  # pixels beyond a tile from which candidates compete with its own
_BORDER = 2  # output pixels at the image's edge where StarDist accepts no centre
_SHORTEST_RAY = 0.25

# Says which (rows, columns) lie on tissue.
OnTissue = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Found:
    """Nuclei on the model's grid, each with the (row, column) of the pixel that decides its tile.

    `shapes` holds polygons or, in a fraction of their memory, ray lengths.
    """

    points: np.ndarray
    shapes: np.ndarray

    def polygons(self, scale: tuple[float, float]) -> np.ndarray:
        """On a grid with `scale` (x, y) pixels for each of the model's."""
        if self.shapes.dtype == object:
            return shapely.transform(self.shapes, lambda xy: xy * scale)
        return shapely.polygons(self._rings(scale))

    def outlines(self, scale: tuple[float, float]) -> Outlines:
        if self.shapes.dtype == object:
            return Outlines.of(self.polygons(scale))
        rings = self._rings(scale)
        return Outlines(rings.reshape(-1, 2), np.arange(len(rings) + 1) * rings.shape[1])

    def _rings(self, scale: tuple[float, float]) -> np.ndarray:
        closed = np.append(np.arange(self.shapes.shape[1]), 0)
        offsets = self.shapes[:, closed, None] * ray_directions(self.shapes.shape[1])[closed]
        return np.ascontiguousarray((self.points[:, None, ::-1] + 0.5 + offsets) * scale)


class Detector(Protocol):
    def input_window(self, tile: Window, shape: Shape) -> Window:
        """The pixels that it must see, of a grid of that shape, for the nuclei of a tile."""

    def find(self, image: np.ndarray, tile: Window, shape: Shape, on_tissue: OnTissue) -> Found:
        """The tile's nuclei, from the normalised (y, x, channel) pixels of its input window."""


def _owned(points: np.ndarray, tile: Window) -> np.ndarray:
    return np.all((points >= tile[:2]) & (points < tile[2:]), axis=1)


@dataclass(frozen=True)
class StarDetector:
    model: Model
    device: str = "cpu"
    least_area: float = 0.0  # in pixels

    @cached_property
    def network(self) -> Any:
        if self.device == "cpu":
            return CpuNetwork(self.model)
        from nucleospot._core.segmentation.network import DeviceNetwork

        return DeviceNetwork(self.model, self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.device, self.least_area)  # without the prepared network

    def _extent(self, shape: Shape) -> Window:
        stride = self.model.architecture.stride
        return Window.of(shape).coarser(stride).finer(stride)

    def _wanted(self, tile: Window, shape: Shape) -> Window:
        grid = self.model.architecture.grid
        return tile.grown(_RIVALS).coarser(grid).within(Window.of(shape).coarser(grid))

    def input_window(self, tile: Window, shape: Shape) -> Window:
        architecture = self.model.architecture
        kinds, extent = [layer.kind for layer in architecture.layers()], self._extent(shape)
        window = dependencies(kinds, self._wanted(tile, shape), extent.coarser(architecture.grid))[0]
        return window.coarser(architecture.stride).finer(architecture.stride)

    def find(self, image: np.ndarray, tile: Window, shape: Shape, on_tissue: OnTissue) -> Found:
        grid = self.model.architecture.grid
        pixels = Map(image, self.input_window(tile, shape), self._extent(shape))
        least = float(special.logit(self.model.prob_thresh))
        points, logits, rays = self.network.candidates(pixels, self._wanted(tile, shape), least)
        allowed = _owned(points, Window.of(shape).coarser(grid).grown(-_BORDER)) & on_tissue(
            *(points * grid).T
        )
        points, logits, rays = (
            points[allowed] * grid,
            logits[allowed],
            np.maximum(rays[allowed], _SHORTEST_RAY),
        )
        kept = suppress(points, rays, logits, self.model.nms_thresh)
        kept = kept[_owned(points[kept], tile) & (_areas(rays[kept]) >= self.least_area)]
        return Found(points[kept], _inside_image(points[kept], rays[kept], shape))


def _areas(rays: np.ndarray) -> np.ndarray:
    return (rays * np.roll(rays, 1, axis=1)).sum(axis=1) * np.sin(2 * np.pi / rays.shape[1]) / 2


def _inside_image(points: np.ndarray, rays: np.ndarray, shape: Shape) -> np.ndarray:
    """Rays, cut short at the image's edge."""
    directions, centres = ray_directions(rays.shape[1]), points[:, None, ::-1] + 0.5
    room = np.where(directions > 0, shape[::-1] - centres, centres) / np.maximum(np.abs(directions), 1e-9)
    return np.minimum(rays, room.min(axis=2) - 1e-3).astype(np.float32)


@dataclass(frozen=True)
class FunctionDetector:
    function: Callable[[np.ndarray], np.ndarray]
    halo: int

    def input_window(self, tile: Window, shape: Shape) -> Window:
        return tile.grown(self.halo).within(Window.of(shape))

    def labels_of(self, image: np.ndarray) -> np.ndarray:
        labels = self.function(image)
        if (
            not isinstance(labels, np.ndarray)
            or labels.shape != image.shape[:2]
            or labels.dtype.kind not in "iu"
        ):
            given = (
                f"{labels.dtype} {labels.shape}" if isinstance(labels, np.ndarray) else type(labels).__name__
            )
            raise NucleospotError(
                f"The model function returned {given} for a tile of shape {image.shape}. It must return a "
                f"NumPy array of integer labels, of shape {image.shape[:2]}, with 0 for the background."
            )
        return labels

    def find(self, image: np.ndarray, tile: Window, shape: Shape, on_tissue: OnTissue) -> Found:
        polygons = join(*trace(self.labels_of(image), self.input_window(tile, shape)))[0]
        points = np.floor(centroids(polygons)[:, ::-1]).astype(np.int64)
        kept = _owned(points, tile) & on_tissue(*points.T)
        return Found(points[kept], polygons[kept])
