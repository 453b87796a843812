"""3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray 2016): a quarter of the multiplications.

Feature maps are (y, x, channel) float32. Blocks of 4 x 4 outputs lie on the slide's own grid and every sum
has one fixed order, so a pixel's value does not depend on the tile that it was computed in.
"""

from typing import Any

import numba
import numpy as np

from nucleospot._core.kernels import kernel, uncounted_inlined, uncounted_kernel
from nucleospot._core.segmentation.lanes import WIDTH, fma, larger, load, splat, store

BLOCK = 4
PANEL = 2 * WIDTH  # output channels per pass of the product
ROWS = 6  # rows per pass: 6 x 2 vectors of sums fill the registers of AVX2
_BATCH = 4 * ROWS  # blocks transformed together, so that they stay in cache
_POINTS = 36
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def allocate(*shape: int) -> np.ndarray:
    """An empty float32 array that starts on a cache line, with room after it for a vector to overrun."""
    size = int(np.prod(shape))
    memory = np.empty(size + 2 * PANEL, np.float32)
    start = -memory.ctypes.data % 64 // 4
    memory[start + size :] = 0
    return memory[start : start + size].reshape(shape)


def panels(matrices: np.ndarray) -> np.ndarray:
    """(..., in, out) as (..., panel, in, PANEL), with zeros to fill the last panel."""
    *leading, n_in, n_out = matrices.shape
    padded = np.pad(matrices, [(0, 0)] * (matrices.ndim - 1) + [(0, -n_out % PANEL)])
    packed = allocate(*leading, padded.shape[-1] // PANEL, n_in, PANEL)
    packed[...] = padded.reshape(*leading, n_in, -1, PANEL).swapaxes(-2, -3)
    return packed


def transform_kernel(taps: np.ndarray) -> np.ndarray:
    """A (3, 3, in, out) kernel as one matrix for each of the 36 points."""
    transformed = np.einsum("ai,bj,ijkl->abkl", _G, _G, taps, optimize=True)
    return panels(transformed.reshape(_POINTS, *taps.shape[2:]))


@uncounted_inlined
def _add_row(value: float, left: Any, right: Any, sums: Any) -> Any:
    factor = splat(value)
    return fma(factor, left, sums[0]), fma(factor, right, sums[1])


@uncounted_inlined
def _put_row(out: np.ndarray, offset: int, sums: Any) -> None:
    store(out, offset, sums[0])
    store(out, offset + WIDTH, sums[1])


@uncounted_kernel
def multiply(
    rows: np.ndarray, n_rows: int, stride: int, matrix: np.ndarray, first: int, out: np.ndarray
) -> None:
    """out = rows[:, first:] @ matrix[first:], for flat `rows` and `out`, ROWS rows at a time."""
    n_panels, n_in, _ = matrix.shape
    width, at = n_panels * PANEL, numba.uintp  # an unsigned index is not tested for wrapping round
    for panel in range(n_panels):
        for row in range(0, n_rows, ROWS):
            s0 = s1 = s2 = s3 = s4 = s5 = (splat(0.0), splat(0.0))
            for k in range(first, n_in):
                weights, value = (panel * n_in + k) * PANEL, row * stride + k
                left, right = load(matrix, weights), load(matrix, weights + WIDTH)
                s0 = _add_row(rows[at(value)], left, right, s0)
                s1 = _add_row(rows[at(value + stride)], left, right, s1)
                s2 = _add_row(rows[at(value + 2 * stride)], left, right, s2)
                s3 = _add_row(rows[at(value + 3 * stride)], left, right, s3)
                s4 = _add_row(rows[at(value + 4 * stride)], left, right, s4)
                s5 = _add_row(rows[at(value + 5 * stride)], left, right, s5)
            corner = row * width + panel * PANEL
            _put_row(out, corner, s0)
            _put_row(out, corner + width, s1)
            _put_row(out, corner + 2 * width, s2)
            _put_row(out, corner + 3 * width, s3)
            _put_row(out, corner + 4 * width, s4)
            _put_row(out, corner + 5 * width, s5)


@uncounted_inlined
def _six(array: np.ndarray, offset: int, step: int) -> Any:
    return (
        load(array, offset),
        load(array, offset + step),
        load(array, offset + 2 * step),
        load(array, offset + 3 * step),
        load(array, offset + 4 * step),
        load(array, offset + 5 * step),
    )


@uncounted_inlined
def _spread(values: Any, out: np.ndarray, offset: int, step: int) -> None:
    """The input transform along one axis."""
    d0, d1, d2, d3, d4, d5 = values
    even, odd, high, low = fma(splat(-4.0), d2, d4), fma(splat(-4.0), d1, d3), d4 - d2, d3 - d1
    store(out, offset, fma(splat(4.0), d0 - d2, high))
    store(out, offset + step, even + odd)
    store(out, offset + 2 * step, even - odd)
    store(out, offset + 3 * step, fma(splat(2.0), low, high))
    store(out, offset + 4 * step, fma(splat(-2.0), low, high))
    store(out, offset + 5 * step, fma(splat(-4.0), low, d5 - d3))


@uncounted_inlined
def _gather(values: Any) -> Any:
    """The output transform along one axis."""
    m0, m1, m2, m3, m4, m5 = values
    even, odd, high, low = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return (
        m0 + even + high,
        fma(splat(2.0), low, odd),
        fma(splat(4.0), high, even),
        fma(splat(8.0), low, odd) + m5,
    )


@uncounted_inlined
def _transform_input(
    source: np.ndarray,
    top: int,
    left: int,
    shift: int,
    work: np.ndarray,
    out: np.ndarray,
    offset: int,
    step: int,
) -> None:
    """Transform the 6 x 6 pixels from (top, left) of a source enlarged 2**shift times. Outside it is zero."""
    height, width, n_channels = source.shape
    within = shift == 0 and 0 <= top <= height - 6 and 0 <= left <= width - 6
    for channel in range(0, n_channels, WIDTH):
        for i in range(6):
            row = (top + i) >> shift
            if within:
                values = _six(source, (row * width + left) * n_channels + channel, n_channels)
            else:
                for j in range(6):
                    column = (left + j) >> shift
                    present = 0 <= row < height and 0 <= column < width
                    pixel = (
                        load(source, (row * width + column) * n_channels + channel) if present else splat(0.0)
                    )
                    store(work, (_POINTS + j) * WIDTH, pixel)
                values = _six(work, _POINTS * WIDTH, WIDTH)
            _spread(values, work, i * 6 * WIDTH, WIDTH)
        for j in range(6):
            _spread(_six(work, j * WIDTH, 6 * WIDTH), out, offset + j * step + channel, 6 * step)


@uncounted_inlined
def _transform_output(
    products: np.ndarray,
    offset: int,
    step: int,
    bias: np.ndarray,
    work: np.ndarray,
    out: np.ndarray,
    top: int,
    left: int,
) -> None:
    """Write the 4 x 4 pixels from (top, left) that lie in `out`, with bias and ReLU."""
    height, width, n_channels = out.shape
    for channel in range(0, n_channels, WIDTH):
        for j in range(6):
            column = _gather(_six(products, offset + j * step + channel, 6 * step))
            for i in range(BLOCK):
                store(work, (i * 6 + j) * WIDTH, column[i])
        shift = load(bias, channel)
        for i in range(max(0, -top), min(BLOCK, height - top)):
            row = _gather(_six(work, i * 6 * WIDTH, WIDTH))
            for j in range(BLOCK):
                if 0 <= left + j < width:
                    pixel = ((top + i) * width + left + j) * n_channels + channel
                    store(out, pixel, larger(row[j] + shift, splat(0.0)))


@kernel
def convolve(
    sources: tuple[np.ndarray, np.ndarray],
    corners: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    out: np.ndarray,
) -> None:
    """Convolve the channels of a map at half resolution (there may be none), then those of a full one.

    `corners` holds the (row, column) on the slide's grid of each source, and then of `out`.
    """
    n_coarse, n_in, n_out = sources[0].shape[2], weights.shape[2], out.shape[2]
    stride = (n_in + WIDTH - 1) // WIDTH * WIDTH
    # The extra cache line keeps the 36 points from competing for one cache set.
    step_in, step_out = _BATCH * stride + PANEL, _BATCH * n_out + PANEL
    inputs, products = np.zeros(_POINTS * step_in, np.float32), np.zeros(_POINTS * step_out, np.float32)
    work = np.zeros((_POINTS + 6) * WIDTH, np.float32)
    top, left = -(corners[2, 0] % BLOCK), -(corners[2, 1] % BLOCK)
    across = (out.shape[1] - left + BLOCK - 1) // BLOCK
    n_blocks = across * ((out.shape[0] - top + BLOCK - 1) // BLOCK)
    for start in range(0, n_blocks, _BATCH):
        n = min(_BATCH, n_blocks - start)
        for b in range(n):
            y = corners[2, 0] + top + (start + b) // across * BLOCK - 1
            x = corners[2, 1] + left + (start + b) % across * BLOCK - 1
            for s in range(2):
                i, j = y - corners[s, 0] * (2 - s), x - corners[s, 1] * (2 - s)
                _transform_input(sources[s], i, j, 1 - s, work, inputs, b * stride + s * n_coarse, step_in)
        for point in range(_POINTS):
            # A map whose pixels come in equal pairs transforms to zero at these points.
            first = n_coarse if point // 6 == 2 or point % 6 == 2 else 0
            multiply(
                inputs[point * step_in :], n, stride, weights[point], first, products[point * step_out :]
            )
        for b in range(n):
            y, x = top + (start + b) // across * BLOCK, left + (start + b) % across * BLOCK
            _transform_output(products, b * n_out, step_out, bias, work, out, y, x)


@kernel
def max_pool(source: np.ndarray, out: np.ndarray) -> None:
    height, width, n_channels = out.shape
    below = 2 * width * n_channels
    for i in range(height):
        for j in range(width):
            for channel in range(0, n_channels, WIDTH):
                at = 2 * (i * below + j * n_channels) + channel
                upper = larger(load(source, at), load(source, at + n_channels))
                lower = larger(load(source, at + below), load(source, at + below + n_channels))
                store(out, (i * width + j) * n_channels + channel, larger(upper, lower))
