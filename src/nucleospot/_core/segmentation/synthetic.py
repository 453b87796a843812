"""Paint H&E-like images whose nuclei are known, as optical densities of each stain."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from nucleospot._core.kernels import kernel
from nucleospot._core.segmentation.stain import EOSIN, HAEMATOXYLIN

_TEXTURE_SIDE = 512
_STRIP = 8  # rows that stay in the cache
_GLASS = 244.0


@dataclass
class Blobs:
    """Irregular ellipses, in pixels. Every field after `angles` is a number, or one number per blob."""

    centres: np.ndarray  # x, y
    axes: np.ndarray  # half the length and half the width
    angles: np.ndarray  # of the length, in radians from x towards y
    density: np.ndarray | float = 1.0
    rim: np.ndarray | float = 0.0  # extra density of the membrane
    grain: np.ndarray | float = 0.0  # strength of the chromatin texture
    nucleolus: np.ndarray | float = 0.0  # extra density of one dot
    wobble: np.ndarray | float = 0.04  # departure from an ellipse
    softness: np.ndarray | float = 1.0  # width of the edge

    def paint(self, texture: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Density, coverage (0 to 1) and labels, in the texture's shape. Later blobs lie on top."""
        n = len(self.centres)
        looks = (self.density, self.rim, self.grain, self.nucleolus, self.wobble, self.softness)
        table = np.column_stack(
            [self.centres, self.axes, self.angles, *(np.broadcast_to(x, n) for x in looks)]
        )
        density, cover = np.zeros((2, *texture.shape), np.float32)
        labels = np.zeros(texture.shape, np.int32)
        chance = rng.uniform(-1, 1, (n, 8))
        _paint(
            np.ascontiguousarray(table, np.float64),
            chance,
            np.ascontiguousarray(texture),
            density,
            cover,
            labels,
        )
        return density, cover, labels


@kernel
def _paint(
    table: np.ndarray,
    chance: np.ndarray,
    texture: np.ndarray,
    density: np.ndarray,
    cover: np.ndarray,
    labels: np.ndarray,
) -> None:
    height, width = labels.shape
    for n in range(len(table)):
        x, y, a, b, angle, level, rim, grain, nucleolus, wobble, softness = table[n]
        k = chance[n]
        cos, sin = np.cos(angle), np.sin(angle)
        reach = max(a, b) * (1 + 3 * wobble) + softness + 1
        for i in range(max(0, int(y - reach)), min(height, int(y + reach) + 1)):
            for j in range(max(0, int(x - reach)), min(width, int(x + reach) + 1)):
                u = ((j + 0.5 - x) * cos + (i + 0.5 - y) * sin) / a
                v = ((i + 0.5 - y) * cos - (j + 0.5 - x) * sin) / b + 4 * wobble * k[7] * (u * u - 0.3)
                r = np.sqrt(u * u + v * v) + 1e-6
                c, s = (u + 1e-6) / r, v / r
                c3, s3 = c * (4 * c * c - 3), s * (3 - 4 * s * s)
                waves = k[0] * c3 + k[1] * s3 + 0.6 * (k[2] * (c3 * c - s3 * s) + k[3] * (2 * c3 * s3))
                depth = (1 + wobble * waves - r) / np.sqrt((c / a) ** 2 + (s / b) ** 2)
                alpha = min(1.0, 0.5 + depth / softness)
                if alpha <= 0:
                    continue
                membrane = max(0.0, 1 - max(0.0, depth - 0.6) / 1.4) * (
                    1 + 0.6 * k[4] * c + grain * texture[i, j]
                )
                dot = ((u - 0.45 * k[5]) * a) ** 2 + ((v - 0.45 * k[6]) * b) ** 2
                value = level * max(0.1, 1 + grain * texture[i, j] + 0.2 * k[4] * v) + rim * max(
                    0.0, membrane
                )
                value += nucleolus * max(0.0, 1 - dot / (1 + 0.07 * a * b))
                # A section is thick enough for what lies below to show through.
                density[i, j] = alpha * value + density[i, j] * (1 - 0.7 * alpha)
                cover[i, j] = min(1.0, cover[i, j] + alpha)
                if depth > -0.15:
                    labels[i, j] = n + 1


def noise(rng: np.random.Generator, length: float, width: float | None = None) -> np.ndarray:
    """A periodic square of unit-variance noise, smooth over `length` pixels in x and `width` in y."""
    white = rng.standard_normal((_TEXTURE_SIDE, _TEXTURE_SIDE), np.float32)
    spectrum = ndimage.fourier_gaussian(fft.rfft2(white), (width or length, length), n=_TEXTURE_SIDE)
    field = fft.irfft2(spectrum).astype(np.float32)
    return (field - field.mean()) / field.std()


def _tiled(texture: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.tile(texture, [-(-n // _TEXTURE_SIDE) for n in shape])[: shape[0], : shape[1]]


def paint_slide(
    centres: np.ndarray,
    axes: np.ndarray,
    angles: np.ndarray,
    darkness: np.ndarray,
    *,
    microns_per_pixel: float,
    tissue: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """An RGB uint8 image (y, x, 3) of stained tissue on glass.

    Parameters
    ----------
    centres
        (n, 2) x, y of each nucleus, in micrometres from the image's corner.
    axes
        (n, 2) half its length and half its width, in micrometres.
    angles
        The direction of its length, in radians from x towards y.
    darkness
        From 0, a pale nucleus with a membrane and a nucleolus, to 1, a solid dark one.
    tissue
        Boolean (y, x), in the shape of the image.
    """
    micron, shape = 1 / microns_per_pixel, tissue.shape
    pale = 1 - darkness
    nuclei = Blobs(
        centres * micron, axes * micron, angles, 0.6 + 1.2 * darkness, 0.4 * pale, 0.18, 0.8 * pale
    )
    haematoxylin, cover, _ = nuclei.paint(_tiled(noise(rng, 0.4 * micron), shape), rng)
    fibres = 0.2 * noise(rng, 5 * micron, 0.8 * micron) + 0.15 * noise(rng, 6 * micron)
    fabric = 0.45 * np.clip(1 + fibres + 0.08 * noise(rng, 0.5 * micron), 0.1, None)
    fabric, grain = (_tiled(part, (_TEXTURE_SIDE, shape[1])) for part in (fabric, 1.2 * noise(rng, 0.3)))
    image = np.empty((*shape, 3), np.uint8)
    for rows in np.split(np.arange(shape[0]), np.arange(_STRIP, shape[0], _STRIP)):
        eosin = fabric[rows % _TEXTURE_SIDE] * tissue[rows] * (1 - 0.6 * cover[rows])
        nuclear = haematoxylin[rows] + 0.2 * eosin
        for channel in range(3):
            light = _GLASS * np.exp(-HAEMATOXYLIN[channel] * nuclear - EOSIN[channel] * eosin)
            image[rows[0] : rows[-1] + 1, :, channel] = np.clip(light + grain[rows % _TEXTURE_SIDE], 0, 255)
    return image
