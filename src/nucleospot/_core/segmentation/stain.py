"""Stain: one range of intensities for the whole slide, and how much of it each nucleus holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nucleospot import _keys
from nucleospot._core.kernels import kernel, uncounted_inlined
from nucleospot._core.segmentation.outlines import Outlines, fill
from nucleospot._core.segmentation.window import Window

MICRONS_PER_PIXEL = 0.5  # stain is measured on this grid, whatever the scan's
REACH = 64  # pixels from a nucleus's centre beyond which nothing is measured
HAEMATOXYLIN = np.array([0.62, 0.72, 0.31], np.float32)  # optical density in red, green and blue
EOSIN = np.array([0.14, 0.95, 0.27], np.float32)
_UNMIX = np.linalg.pinv(np.array([HAEMATOXYLIN, EOSIN]))
_RING = (1.0, 7.0)  # pixels from the nucleus
_RIM = 2
_PERCENTILES = (1, 99.8)  # StarDist's
_LEAST_RANGE = 0.2  # of the glass's brightness
_LEAST_RANGE_IN_NOISE = 20


@dataclass(frozen=True)
class Staining:
    """Per channel, the intensities that a model sees as 0 and 1."""

    low: np.ndarray
    high: np.ndarray
    dark_field: bool


def fit_staining(samples: list[np.ndarray], dark_field: bool) -> Staining:
    """StarDist's percentiles of (channel, n) runs of tissue pixels, never stretched until noise shows."""
    values = np.concatenate(samples, axis=1).astype(np.float32)
    values = values[:, np.isfinite(values).all(axis=0) & (dark_field | values.any(axis=0))]
    if values.shape[1] < 2:
        return Staining(np.zeros(len(values)), np.ones(len(values)), dark_field)
    low, high = np.percentile(values, _PERCENTILES, axis=1)
    if dark_field:
        noise = np.percentile(np.abs(np.diff(values, axis=1)), 25, axis=1) / 0.45  # the deviation, if normal
        high = np.maximum(high, low + _LEAST_RANGE_IN_NOISE * noise)
        high = np.where(high > low, high, values.max(axis=1))
    else:
        low = np.minimum(low, (1 - _LEAST_RANGE) * high)
    return Staining(low, np.where(high > low, high, low + 1), dark_field)


def measure_stain(
    outlines: Outlines, centres: np.ndarray, light: np.ndarray, dark_field: bool, window: Window
) -> np.ndarray:
    """Stain and eosin features, for outlines and whole (row, column) centres on the grid of `light`.

    That holds (y, x, channel) intensities whose white is 1, and is overwritten.
    """
    unmix = _UNMIX if light.shape[2] == 3 else np.tile(np.array([1, 0], np.float32), (light.shape[2], 1))
    if not dark_field:
        light, unmix = np.log(np.maximum(light, 0.02, out=light), out=light), -unmix
    out = np.empty((len(centres), len(_keys.STAIN_FEATURES) + len(_keys.EOSIN_FEATURES)), np.float32)
    stains = light, np.ascontiguousarray(unmix)
    _measure_stain(*outlines, np.ascontiguousarray(centres, np.int64), *stains, tuple(window), out)
    return out


@uncounted_inlined
def _amount(values: np.ndarray, unmix: np.ndarray, stain: int, row: int, column: int) -> Any:
    """Of the nuclear stain, 0, or of eosin, 1."""
    amount = np.float32(0)
    for channel in range(len(unmix)):
        amount += unmix[channel, stain] * values[row, column, channel]
    return amount


@kernel
def _distances(mask: np.ndarray) -> np.ndarray:
    """Chamfer distance to the mask, with a border of one pixel."""
    height, width = mask.shape
    d = np.empty((height + 2, width + 2))
    d[:] = 1e3
    for step in (1, -1):
        for row in range(height):
            for column in range(width):
                i, j = (row + 1, column + 1) if step == 1 else (height - row, width - column)
                straight, diagonal = (
                    min(d[i - step, j], d[i, j - step]),
                    min(d[i - step, j - 1], d[i - step, j + 1]),
                )
                d[i, j] = 0.0 if mask[i - 1, j - 1] else min(d[i, j], straight + 1, diagonal + 1.4)
    return d


@kernel
def _measure_stain(
    xy: np.ndarray,
    starts: np.ndarray,
    centres: np.ndarray,
    values: np.ndarray,
    unmix: np.ndarray,
    window: tuple[int, ...],
    out: np.ndarray,
) -> None:
    for n in range(len(centres)):
        y, x = centres[n, 0], centres[n, 1]
        top, left = max(window[0], y - REACH), max(window[1], x - REACH)
        limits = (top, left, min(window[2], y + REACH), min(window[3], x + REACH))
        mask, top, left = fill(xy[starts[n] : starts[n + 1]], int(_RING[1]), limits)
        height, width = mask.shape
        if not mask.any() and 0 <= y - top < height and 0 <= x - left < width:
            mask[y - top, x - left] = True
        distances = _distances(mask)
        # For the nucleus, its core and its ring: pixels, stain, stain squared, eosin.
        sums, steps = np.zeros((3, 4)), 0.0
        for i in range(height):
            for j in range(width):
                if distances[i + 1, j + 1] > _RING[1]:
                    continue
                u, v = top + i - window[0], left + j - window[1]
                stain, eosin = _amount(values, unmix, 0, u, v), _amount(values, unmix, 1, u, v)
                first, last = 2, 2 if distances[i + 1, j + 1] > _RING[0] else 1
                if mask[i, j]:
                    core = _RIM <= i < height - _RIM and _RIM <= j < width - _RIM
                    core = (
                        core and mask[i - _RIM, j] & mask[i + _RIM, j] & mask[i, j - _RIM] & mask[i, j + _RIM]
                    )
                    first, last = 0, int(core)
                    if core:
                        below, beside = (
                            _amount(values, unmix, 0, u + 1, v),
                            _amount(values, unmix, 0, u, v + 1),
                        )
                        steps += abs(below - stain) + abs(beside - stain)
                for part in range(first, last + 1):
                    sums[part, 0] += 1
                    sums[part, 1] += stain
                    sums[part, 2] += stain * stain
                    sums[part, 3] += eosin
        n_core = sums[1, 0]
        for part in range(3):
            for column in range(1, 4):
                sums[part, column] /= max(1.0, sums[part, 0])
        out[n, 0], out[n, 1] = sums[0, 1], np.sqrt(max(0.0, sums[0, 2] - sums[0, 1] ** 2))
        out[n, 2] = steps / max(1.0, 2 * n_core)
        out[n, 3] = (sums[0, 1] - sums[1, 1]) * sums[0, 0] / max(1.0, sums[0, 0] - n_core) if n_core else 0.0
        out[n, 4], out[n, 5] = sums[2, 1], np.sqrt(max(0.0, sums[2, 2] - sums[2, 1] ** 2))
        out[n, 6], out[n, 7] = sums[0, 3], sums[2, 3]
