"""Turn a scan or an array into a multiscale image element."""

import os
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
from spatialdata.models import Image2DModel
from spatialdata.transformations import Identity
from upath import UPath

from nucleospot._errors import NucleospotError
from nucleospot._store.location import locate
from nucleospot._tiling.multiscale import from_levels
from nucleospot.io._scans import CHUNK, Scan, open_scan, require_size

_CHUNKS = (-1, CHUNK, CHUNK)


def parse_image(image: Any, storage_options: Mapping[str, Any] | None = None) -> Any:
    """A lazy pyramid in the system "global", from a path, a URL or a (y, x, c) array."""
    is_file = isinstance(image, str | os.PathLike | UPath)
    pixels, channels, has_alpha = open_scan(locate(image, storage_options)) if is_file else _of_array(image)
    pixels = pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)
    pixels = pixels.rechunk(_CHUNKS)
    if has_alpha:
        pixels = pixels.map_blocks(_opaque, chunks=(len(pixels) - 1, *pixels.chunks[1:]), meta=pixels._meta)
    if pixels.dtype.kind == "b":
        pixels = pixels.astype(np.uint8)
    channels = channels or (["r", "g", "b"] if len(pixels) == 3 else None)
    levels = [
        Image2DModel.parse(level, dims=("c", "y", "x"), c_coords=channels) for level in _pyramid(pixels)
    ]
    return levels[0] if len(levels) == 1 else from_levels(levels, {"global": Identity()})


def _of_array(image: Any) -> Scan:
    pixels = image if isinstance(image, da.Array) else np.asarray(image)
    if pixels.dtype.kind not in "biuf":
        raise NucleospotError(f"The image must be a path or an array of numbers, not {type(image).__name__}.")
    shape = pixels.shape
    if len(shape) not in (2, 3) or 0 in shape or (len(shape) == 3 and shape[2] >= min(shape[:2])):
        raise NucleospotError(
            f"The image has the shape {shape}. It needs the axes (y, x, c) or (y, x): move the "
            "channels last with numpy.moveaxis(), or choose one plane."
        )
    require_size(shape[0] * shape[1], "The image")
    has_alpha = shape[2:] == (4,) and _is_transparency(pixels[:, :, 3])
    lazy = pixels if isinstance(pixels, da.Array) else da.from_array(pixels, CHUNK, name=False)
    return Scan(lazy, has_alpha=has_alpha)


def _is_transparency(channel: Any) -> bool:
    """A fourth stain has many levels, where transparency is all or nothing."""
    top, left = (max(size - CHUNK, 0) // 2 for size in channel.shape)
    middle = np.asarray(channel[top : top + CHUNK, left : left + CHUNK])
    opaque = middle == _white(middle.dtype)
    return bool(opaque.any() and (opaque | (middle == 0)).mean() > 0.95)


def _white(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max if dtype.kind == "u" else 255 if dtype.kind == "i" else 1


def _opaque(block: np.ndarray) -> np.ndarray:
    """What a scanner skipped is transparent black. In colour, that would pass for the darkest stain."""
    colours, alpha = block[:-1], block[-1]
    if len(colours) == 1 or alpha.all():
        return colours
    return np.where(alpha == 0, _white(block.dtype), colours).astype(block.dtype)


def _pyramid(pixels: da.Array) -> list[da.Array]:
    levels = [pixels]
    while max(pixels.shape[1:]) > CHUNK and min(pixels.shape[1:]) > 1:
        n_channels, height, width = pixels.shape
        even = pixels[:, : height // 2 * 2, : width // 2 * 2]
        chunks = (n_channels, *(tuple(size // 2 for size in sizes) for sizes in even.chunks[1:]))
        pixels = even.map_blocks(_halve, chunks=chunks, meta=even._meta).rechunk(_CHUNKS)
        levels.append(pixels)
    return levels


def _halve(block: np.ndarray) -> np.ndarray:
    """The mean of each 2 x 2 pixels. Whole numbers are several times quicker than spatialdata's floats."""
    is_whole = block.dtype.kind in "iu"
    wide = np.dtype(f"{block.dtype.kind}{min(2 * block.itemsize, 8)}")
    rows = np.add(block[:, ::2], block[:, 1::2], dtype=wide)
    total = rows[:, :, ::2] + rows[:, :, 1::2]
    return ((total + 2) >> 2 if is_whole else total / 4).astype(block.dtype)
