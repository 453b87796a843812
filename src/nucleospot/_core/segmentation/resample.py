"""Cubic resampling between two grids over one slide. A pixel's value does not depend on its window."""

from typing import NamedTuple

import numpy as np

from nucleospot._core.kernels import kernel
from nucleospot._core.segmentation.window import Window

Shape = tuple[int, int]


class Pixels(NamedTuple):
    """Values (channel, y, x) in a window of a grid that covers the slide with `shape` pixels."""

    values: np.ndarray
    window: Window
    shape: Shape


def _taps(n_source: int, n_target: int, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """For each target pixel, source pixels and their weights. The slide is mirrored beyond its end."""
    targets = np.arange(start, stop)
    targets = np.clip(np.minimum(targets, 2 * n_target - 2 - targets), 0, None)
    if n_source == n_target:
        return targets[:, None], np.ones((len(targets), 1), np.float32)
    step = n_source / n_target
    width, centres = max(1.0, step), (targets + 0.5) * step - 0.5
    sources = np.ceil(centres - 2 * width).astype(np.int64)[:, None] + np.arange(int(np.ceil(4 * width)))
    t = np.minimum(np.abs(sources - centres[:, None]) / width, 2)
    weights = np.where(t < 1, (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2)  # Catmull-Rom
    return sources.clip(0, n_source - 1), (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def source_window(source: Shape, target: Shape, window: Window) -> Window:
    """The source pixels that a window of the target grid is made from."""
    rows = _taps(source[0], target[0], window.top, window.bottom)[0]
    columns = _taps(source[1], target[1], window.left, window.right)[0]
    return Window(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)


def resample(
    pixels: Pixels,
    target: Shape,
    window: Window,
    low: np.ndarray | float = 0.0,
    high: np.ndarray | float = 1.0,
) -> np.ndarray:
    """A window of the target grid as float32 (y, x, channel), with `low` at 0 and `high` at 1."""
    rows, row_weights = _taps(pixels.shape[0], target[0], window.top, window.bottom)
    columns, column_weights = _taps(pixels.shape[1], target[1], window.left, window.right)
    values, n_channels = pixels.values, len(pixels.values)
    if values.dtype not in (np.uint8, np.uint16):
        values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    out = np.empty((*window.shape, n_channels), np.float32)
    _resample(
        np.ascontiguousarray(values),
        (rows - pixels.window.top).astype(np.uintp),
        row_weights,
        (columns - pixels.window.left).astype(np.uintp),
        column_weights,
        np.full(n_channels, low, np.float32),
        np.full(n_channels, 1 / (high - low), np.float32),
        out,
    )
    return out


@kernel
def _resample(
    values: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    low: np.ndarray,
    gain: np.ndarray,
    out: np.ndarray,
) -> None:
    line = np.empty(values.shape[2], np.float32)
    for i in range(len(rows)):
        for channel in range(len(values)):
            line[:] = 0
            for tap in range(rows.shape[1]):
                source, weight = values[channel, rows[i, tap]], row_weights[i, tap]
                for j in range(len(line)):
                    line[j] += weight * np.float32(source[j])
            for j in range(len(columns)):
                total = np.float32(0)
                for tap in range(columns.shape[1]):
                    total += column_weights[j, tap] * line[columns[j, tap]]
                out[i, j, channel] = (total - low[channel]) * gain[channel]
