"""Read windows of an image, each from the level that suits the grid it is wanted on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import xxhash

from nucleospot._core.segmentation.resample import Pixels, Shape, source_window
from nucleospot._core.segmentation.window import Window
from nucleospot._tiling.execute import map_tasks
from nucleospot._tiling.multiscale import levels_of

BLOCK = 2048  # side of the blocks in which a whole array is read
_SAME_SIZE = 0.03  # pixel sizes this close are not worth resampling


class LazyWindow:
    """A window that a task reads for itself, so that no chunk waits in memory for another task."""

    def __init__(self, array: da.Array, window: Window) -> None:
        # Optimising drops the other chunks, which would otherwise travel to a cluster with every task.
        (self.array,) = dask.optimize(array[(..., *window.slices)])
        self.window, self.shape = window, array.shape[-2:]

    def read(self) -> Pixels:
        values = self.array.compute(scheduler="synchronous", optimize_graph=False, callbacks=())
        return Pixels(np.asarray(values), self.window, self.shape)


def blocks_of(array: da.Array) -> list[LazyWindow]:
    return [LazyWindow(array, window) for window in Window.of(array.shape[-2:]).split(BLOCK, BLOCK)]


def digest(array: da.Array) -> list[str]:
    """A digest of each block, which does not depend on the array's chunks."""
    return map_tasks(_digest, blocks_of(array), "Checking the input")


def _digest(block: LazyWindow) -> str:
    return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(block.read().values).view(np.uint8).data)


class Grid(NamedTuple):
    """Pixels of one size that cover the slide, and the level to make them from."""

    shape: Shape
    level: int


@dataclass(frozen=True)
class Pyramid:
    levels: list[da.Array]  # (channel, y, x)
    microns: tuple[float, float]  # height and width of a full-resolution pixel

    @classmethod
    def of(cls, image: Any, channels: list[int], to_microns: np.ndarray) -> "Pyramid":
        width, height = np.linalg.norm(to_microns[:2, :2], axis=0)
        chosen = slice(channels[0], channels[-1] + 1) if np.all(np.diff(channels) == 1) else channels
        return cls([level.data[chosen] for level in levels_of(image)], (float(height), float(width)))

    @property
    def shape(self) -> Shape:
        return self.levels[0].shape[1:]

    @property
    def n_channels(self) -> int:
        return self.levels[0].shape[0]

    def pixel_size(self, level: int) -> float:
        return float(np.max(np.multiply(self.microns, self.shape) / self.levels[level].shape[1:]))

    def level_for(self, microns: float) -> int:
        """The coarsest level that is fine enough."""
        return max(
            (i for i in range(len(self.levels)) if self.pixel_size(i) <= microns * (1 + _SAME_SIZE)),
            default=0,
        )

    def grid(self, microns: float) -> Grid:
        level = self.level_for(microns)
        exact, stored = (
            np.multiply(self.microns, self.shape) / microns,
            np.array(self.levels[level].shape[1:]),
        )
        height, width = (
            stored if np.allclose(stored, exact, rtol=_SAME_SIZE) else np.maximum(exact.round(), 1)
        )
        return Grid((int(height), int(width)), level)

    def tile_size(self, grid: Grid, wanted: int) -> int:
        """A tile's side on a grid, made smaller where it would take far more pixels to read."""
        shrinkage = self.levels[grid.level].shape[1] / grid.shape[0]
        return max(16, int(wanted / max(1, shrinkage / 2)))

    def reader(self, level: int, *wanted: tuple[Shape, Window]) -> LazyWindow:
        """The pixels of a level from which each of these windows, on a grid of its shape, can be made."""
        array = self.levels[level]
        tops, lefts, bottoms, rights = zip(
            *(source_window(array.shape[1:], *pair) for pair in wanted), strict=True
        )
        return LazyWindow(array, Window(min(tops), min(lefts), max(bottoms), max(rights)))


def scale_between(source: Shape, target: Shape) -> tuple[float, float]:
    """Target pixels per source pixel, in x and y."""
    return target[1] / source[1], target[0] / source[0]
