"""Tell tissue from glass, and cover it with tiles."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from nucleospot._core.segmentation.resample import Shape
from nucleospot._core.segmentation.window import Window

SQUARE = 16  # thumbnail pixels along each side of a square of the mask
_LEAST_CONTRAST = 0.07  # of the glass's brightness; tints, halos and printed arrays have less
_NUCLEUS_CONTRAST = 0.3
_DARK = 0.6
_UNSCANNED = 0.03  # scanners leave black where they did not scan
_AROUND = np.ones((3, 3), bool)
_LEAST_SIGNAL = 0.04  # of a fluorescence image's range
_SMALLEST_TILE = 128
_TILE_OVERHEAD = 160  # pixels that halos add to a tile's side, roughly


@dataclass(frozen=True)
class Tissue:
    """A mask of squares over the slide. `extent` is the slide's size in squares, seldom a whole number."""

    mask: np.ndarray
    extent: tuple[float, float]

    def holds(self, rows: np.ndarray, columns: np.ndarray, shape: Shape) -> np.ndarray:
        """Whether pixels of a grid of that shape lie on tissue."""
        return self.mask[self._squares(rows, 0, shape), self._squares(columns, 1, shape)]

    def _squares(self, pixels: np.ndarray, axis: int, shape: Shape) -> np.ndarray:
        squares = ((pixels + 0.5) * (self.extent[axis] / shape[axis])).astype(np.intp)
        return squares.clip(0, self.mask.shape[axis] - 1)

    def widened(self) -> "Tissue":
        return Tissue(ndimage.binary_dilation(self.mask, _AROUND), self.extent)

    def trimmed(self, window: Window, shape: Shape) -> Window | None:
        """The smallest part of a window that holds all its tissue."""
        rows = self._squares(np.arange(window.top, window.bottom), 0, shape)
        columns = self._squares(np.arange(window.left, window.right), 1, shape)
        part = self.mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        if not part.any():
            return None
        y = window.top + np.flatnonzero(part.max(axis=1)[rows - rows[0]])
        x = window.left + np.flatnonzero(part.max(axis=0)[columns - columns[0]])
        return Window(int(y[0]), int(x[0]), int(y[-1]) + 1, int(x[-1]) + 1)

    def tiles(self, shape: Shape, size: int) -> list[Window]:
        """Windows, at most `size` wide, that hold each pixel of tissue once, and little glass."""
        whole = self.trimmed(Window.of(shape), shape)
        if whole is None:
            return []
        height, width = (-(-side // -(-side // size)) for side in whole.shape)
        return [tile for window in whole.split(height, width) for tile in self._cover(window, shape)]

    def _cover(self, window: Window, shape: Shape) -> list[Window]:
        whole = self.trimmed(window, shape)
        if whole is None:
            return []
        if max(whole.shape) < 2 * _SMALLEST_TILE:
            return [whole]
        return min([whole], [tile for half in whole.halves() for tile in self._cover(half, shape)], key=_cost)


def share_out(tiles: list[Window], n_workers: int) -> list[Window]:
    """Halve any tile that is more than one worker's share, so that a small slide keeps all of them busy."""
    share = 1.05 * _cost(tiles) / n_workers
    pending, shared = list(tiles), []
    while pending:
        tile = pending.pop()
        if np.prod(tile.shape) > share and max(tile.shape) >= 4 * _SMALLEST_TILE:
            pending += tile.halves()
        else:
            shared.append(tile)
    return shared


def _cost(tiles: list[Window]) -> int:
    return sum((tile.shape[0] + _TILE_OVERHEAD) * (tile.shape[1] + _TILE_OVERHEAD) for tile in tiles)


def summarise_squares(thumbnail: np.ndarray) -> np.ndarray:
    """The least, mean and greatest brightness in each square of a (y, x, channel) thumbnail."""
    grey = sum(thumbnail[..., c] for c in range(thumbnail.shape[2])) / np.float32(thumbnail.shape[2])
    grey = np.pad(grey, [(0, -side % SQUARE) for side in grey.shape], mode="symmetric")
    blocks = grey.reshape(len(grey) // SQUARE, SQUARE, -1, SQUARE).swapaxes(1, 2)
    squares = blocks.reshape(*blocks.shape[:2], -1)
    return np.stack([squares.min(axis=2), squares.mean(axis=2), squares.max(axis=2)])


def is_dark_field(squares: np.ndarray, n_channels: int) -> bool:
    """Whether nuclei are bright on a dark ground, as in fluorescence."""
    least, mean, most = squares
    if n_channels == 1:
        return bool(np.median(mean) - least.min() <= 0.45 * (most.max() - least.min()))
    scanned = most > _UNSCANNED * most.max()
    return bool(scanned.any() and np.percentile(mean[scanned], 75) < 0.3 * most.max())


def find_tissue(squares: np.ndarray, dark_field: bool) -> np.ndarray:
    """The squares that could hold a nucleus."""
    least, mean, most = squares
    if dark_field:
        ground, peaks = np.percentile(least, 5), np.sort(most, axis=None)
        # A few saturated specks must not set the range.
        peak = peaks[-1 - min(len(peaks) // 100, 20)]
        return most - ground > max(_LEAST_SIGNAL * (peak - ground), 1e-4 * abs(peak))
    glass = np.percentile(most, 99)
    contrast, scanned = most - least, most > _UNSCANNED * glass
    sure = ((contrast > _NUCLEUS_CONTRAST * glass) | (mean < _DARK * glass)) & scanned
    faint = sure | (contrast > _LEAST_CONTRAST * glass)
    # Faint marks are dust unless they form a sheet, or join something that is surely stained.
    sheets = ndimage.binary_erosion(faint, _AROUND, border_value=1)
    return ndimage.binary_propagation(sure | sheets, _AROUND, faint)
