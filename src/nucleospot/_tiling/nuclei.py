"""Find and measure a slide's nuclei, tile by tile."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nucleospot._core.polygons import centroids
from nucleospot._core.segmentation.detectors import Detector, Found
from nucleospot._core.segmentation.outlines import Outlines
from nucleospot._core.segmentation.resample import Pixels, Shape, resample
from nucleospot._core.segmentation.stain import (
    MICRONS_PER_PIXEL,
    REACH,
    Staining,
    measure_stain,
)
from nucleospot._core.segmentation.tissue import share_out
from nucleospot._core.segmentation.window import Window
from nucleospot._tiling.execute import map_tasks
from nucleospot._tiling.pyramid import LazyWindow, Pyramid, scale_between
from nucleospot._tiling.survey import Survey
from nucleospot._tiling.threads import local_threads


class Measured(NamedTuple):
    polygons: np.ndarray  # in the image's full-resolution pixels
    stain: np.ndarray


@dataclass(frozen=True)
class _Meter:
    """Measures stain on one grid, the same whichever model found the nuclei."""

    shape: Shape
    staining: Staining

    def window_round(self, tile: Window, shape: Shape) -> Window:
        x, y = scale_between(shape, self.shape)
        window = Window(int(tile.top * y), int(tile.left * x), int(tile.bottom * y), int(tile.right * x))
        return window.grown(REACH + 1).within(Window.of(self.shape))

    def measure(self, pixels: Pixels, window: Window, outlines: Outlines, centres: np.ndarray) -> np.ndarray:
        low = self.staining.low if self.staining.dark_field else 0.0
        light = resample(pixels, self.shape, window, low, self.staining.high)
        return measure_stain(outlines, centres, light, self.staining.dark_field, window)


class _Tile(NamedTuple):
    window: Window
    source: LazyWindow


@dataclass(frozen=True)
class _Finder:
    detector: Detector
    shape: Shape
    survey: Survey
    meter: _Meter
    as_grey_stain: bool

    def __call__(self, tile: _Tile) -> tuple[Found, np.ndarray]:
        pixels, (tissue, staining) = tile.source.read(), self.survey
        window = self.detector.input_window(tile.window, self.shape)
        image = resample(pixels, self.shape, window, staining.low, staining.high)
        if self.as_grey_stain:
            image = np.repeat(1 - image.clip(max=1.1) if staining.dark_field else image, 3, axis=2)
        found = self.detector.find(
            image, tile.window, self.shape, lambda y, x: tissue.holds(y, x, self.shape)
        )
        del image
        scale = scale_between(self.shape, self.meter.shape)
        outlines, centres = found.outlines(scale), (found.points + 0.5) * scale[::-1]
        return found, self.meter.measure(
            pixels, self.meter.window_round(tile.window, self.shape), outlines, centres
        )


def find_nuclei(
    pyramid: Pyramid,
    survey: Survey,
    detector: Detector,
    *,
    microns: float,
    tile_size: int,
    as_grey_stain: bool,
) -> Measured | None:
    """The nuclei in reading order, or None if there are none. `microns` is the model's pixel size."""
    shape, level = grid = pyramid.grid(microns)
    meter = _Meter(pyramid.grid(MICRONS_PER_PIXEL).shape, survey.staining)
    windows, tiles = survey.tissue.tiles(shape, pyramid.tile_size(grid, tile_size)), []
    for window in share_out(windows, local_threads()):
        wanted = (
            (shape, detector.input_window(window, shape)),
            (meter.shape, meter.window_round(window, shape)),
        )
        tiles.append(_Tile(window, pyramid.reader(level, *wanted)))
    results = map_tasks(_Finder(detector, shape, survey, meter, as_grey_stain), tiles, "Segmenting nuclei")
    if not any(len(found.points) for found, _ in results):
        return None
    order = np.lexsort(np.concatenate([found.points for found, _ in results]).T[::-1])
    polygons = np.concatenate([found.polygons(scale_between(shape, pyramid.shape)) for found, _ in results])
    return Measured(polygons[order], np.concatenate([stain for _, stain in results])[order])


@dataclass(frozen=True)
class _Group:
    """The given nuclei of one tile."""

    tile: _Tile
    polygons: np.ndarray
    centres: np.ndarray
    scale: tuple[float, float]
    meter: _Meter

    def measure(self) -> np.ndarray:
        xy, starts = Outlines.of(self.polygons)
        outlines = Outlines(xy * self.scale, starts)
        return self.meter.measure(self.tile.source.read(), self.tile.window, outlines, self.centres)


def measure_nuclei(pyramid: Pyramid, staining: Staining, polygons: np.ndarray, tile_size: int) -> np.ndarray:
    """The stain features of given polygons, which are in the image's full-resolution pixels."""
    shape, level = grid = pyramid.grid(MICRONS_PER_PIXEL)
    meter, scale, side = (
        _Meter(shape, staining),
        scale_between(pyramid.shape, shape),
        pyramid.tile_size(grid, tile_size),
    )
    centres = (centroids(polygons) * scale)[:, ::-1].clip(0, np.subtract(shape, 1)).astype(np.int64)
    tiles = np.ravel_multi_index(tuple(centres.T // side), shape)
    order = np.argsort(tiles, kind="stable")
    groups = []
    for rows in np.split(order, np.flatnonzero(np.diff(tiles[order])) + 1):
        window = meter.window_round(Window(*centres[rows].min(axis=0), *centres[rows].max(axis=0) + 1), shape)
        tile = _Tile(window, pyramid.reader(level, (shape, window)))
        groups.append(_Group(tile, polygons[rows], centres[rows], scale, meter))
    return np.concatenate(map_tasks(_Group.measure, groups, "Measuring nuclei"))[np.argsort(order)]
