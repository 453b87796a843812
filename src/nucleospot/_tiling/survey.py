"""The first pass over a slide: where its tissue is, and how strongly it is stained."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nucleospot._core.segmentation import tissue
from nucleospot._core.segmentation.resample import Shape, resample
from nucleospot._core.segmentation.stain import (
    MICRONS_PER_PIXEL,
    Staining,
    fit_staining,
)
from nucleospot._core.segmentation.tissue import SQUARE, Tissue
from nucleospot._core.segmentation.window import Window
from nucleospot._tiling.execute import map_tasks
from nucleospot._tiling.pyramid import LazyWindow, Pyramid

_FINEST_MICRONS, _COARSEST_MICRONS = 3.0, 4.0  # of the thumbnail: a nucleus shows, and a speck does not
_BLOCK = 1024
_N_SAMPLES, _SAMPLE_SIDE = 24, 512


class Survey(NamedTuple):
    tissue: Tissue
    staining: Staining


def thumbnail_level(pyramid: Pyramid) -> int:
    return pyramid.level_for(_COARSEST_MICRONS)


def survey(pyramid: Pyramid) -> Survey:
    grid = pyramid.grid(max(_FINEST_MICRONS, pyramid.pixel_size(thumbnail_level(pyramid))))
    side = max(1, pyramid.tile_size(grid, _BLOCK) // SQUARE) * SQUARE
    blocks = list(Window.of(grid.shape).split(side, side))
    tasks = [_Block(pyramid.reader(grid.level, (grid.shape, block)), block) for block in blocks]
    squares = np.empty((3, *Window.of(grid.shape).coarser(SQUARE).shape), np.float32)
    for block, summary in zip(
        blocks, map_tasks(partial(_summarise, grid.shape), tasks, "Finding tissue"), strict=True
    ):
        squares[(..., *block.coarser(SQUARE).slices)] = summary
    dark_field = tissue.is_dark_field(squares, pyramid.n_channels)
    found = Tissue(tissue.find_tissue(squares, dark_field), (grid.shape[0] / SQUARE, grid.shape[1] / SQUARE))
    return Survey(found.widened(), fit_staining(_samples(pyramid, found), dark_field))


class _Block(NamedTuple):
    source: LazyWindow
    window: Window


def _summarise(shape: Shape, block: _Block) -> np.ndarray:
    return tissue.summarise_squares(resample(block.source.read(), shape, block.window))


def _samples(pyramid: Pyramid, found: Tissue) -> list[np.ndarray]:
    """Tissue pixels from windows spread evenly over the tissue; of a blank slide, from its glass."""
    level = pyramid.levels[pyramid.level_for(MICRONS_PER_PIXEL)]
    if not found.mask.any():
        found = Tissue(~found.mask, found.extent)
    windows = list(Window.of(level.shape[1:]).split(_SAMPLE_SIDE, _SAMPLE_SIDE))
    weights = np.cumsum([_on_tissue(found, window, level.shape[1:], 16).sum() + 1e-6 for window in windows])
    chosen = np.unique(np.searchsorted(weights, (np.arange(_N_SAMPLES) + 0.5) * weights[-1] / _N_SAMPLES))
    sources = [
        LazyWindow(level, windows[i]) for i in (range(len(windows)) if len(windows) <= _N_SAMPLES else chosen)
    ]
    return map_tasks(partial(_sample, found), sources, "Measuring the stain")


def _on_tissue(found: Tissue, window: Window, shape: Shape, step: int) -> np.ndarray:
    rows, columns = np.ogrid[window.top : window.bottom : step, window.left : window.right : step]
    return found.holds(rows, columns, shape)


def _sample(found: Tissue, source: LazyWindow) -> np.ndarray:
    return source.read().values[:, ::2, ::2][:, _on_tissue(found, source.window, source.shape, 2)]
