"""Non-maximum suppression of star-shaped polygons, with StarDist's rule and its rounding."""

import numpy as np

from nucleospot._core.kernels import kernel

_BUCKET = 16  # pixels


def ray_directions(n_rays: int) -> np.ndarray:
    """(n_rays, 2) unit vectors (x, y)."""
    angles = 2 * np.pi * np.arange(n_rays) / n_rays
    return np.column_stack([np.cos(angles), np.sin(angles)])


def suppress(points: np.ndarray, rays: np.ndarray, scores: np.ndarray, nms_thresh: float) -> np.ndarray:
    """The sorted indices of the polygons to keep, for whole (row, column) centres.

    From the best score down, a polygon goes if it shares more than `nms_thresh` of the smaller one's area
    with a polygon that was kept.
    """
    if not len(points):
        return np.empty(0, np.intp)
    centres = np.ascontiguousarray(points[:, ::-1] - points.min(axis=0)[::-1], np.int64)
    order, kept = np.argsort(-scores, kind="stable"), np.zeros(len(points), bool)
    first = np.full(centres.max(axis=0) // _BUCKET + 1, -1)
    _suppress(
        centres, np.ascontiguousarray(rays), ray_directions(rays.shape[1]), order, nms_thresh, first, kept
    )
    return np.flatnonzero(kept)


@kernel
def _corners(rays: np.ndarray, directions: np.ndarray, out: np.ndarray) -> tuple[float, float, float]:
    """Vertices about the centre, on whole pixels as StarDist has them; area, inner and outer radius."""
    n = len(rays)
    for k in range(n + 1):
        ray = k if k < n else 0
        out[k, 0] = np.floor(rays[ray] * directions[ray, 0] + 1e-5)
        out[k, 1] = np.floor(rays[ray] * directions[ray, 1] + 1e-5)
    area, inner, outer = 0.0, np.inf, 0.0
    for k in range(n):
        x, y, dx, dy = out[k, 0], out[k, 1], out[k + 1, 0] - out[k, 0], out[k + 1, 1] - out[k, 1]
        area += x * dy - y * dx
        along = min(1.0, max(0.0, -(x * dx + y * dy) / (dx * dx + dy * dy + 1e-12)))
        inner, outer = min(inner, (x + along * dx) ** 2 + (y + along * dy) ** 2), max(outer, x * x + y * y)
    return abs(area) / 2, np.sqrt(inner), np.sqrt(outer)


@kernel
def _lens(r: float, s: float, distance: float) -> float:
    """The area that two discs share."""
    if distance >= r + s:
        return 0.0
    if distance <= abs(r - s):
        return np.pi * min(r, s) ** 2
    a = (distance**2 + r * r - s * s) / (2 * distance)
    sectors = r * r * np.arccos(a / r) + s * s * np.arccos((distance - a) / s)
    return sectors - distance * np.sqrt(r * r - a * a)


@kernel
def _shared_area(a: np.ndarray, b: np.ndarray, dx: float, dy: float) -> float:
    """The area common to two closed rings, the second shifted: a signed sum over pairs of their edges."""
    total = 0.0
    for i in range(len(a) - 1):
        x0, y0, x1, y1 = a[i, 0] - dx, a[i, 1] - dy, a[i + 1, 0] - dx, a[i + 1, 1] - dy
        if x0 == x1:
            continue
        low, high, slope = min(x0, x1), max(x0, x1), (y1 - y0) / (x1 - x0)
        for j in range(len(b) - 1):
            u0, u1 = b[j, 0], b[j + 1, 0]
            left, right = max(low, min(u0, u1)), min(high, max(u0, u1))
            if left >= right:
                continue
            rise = (b[j + 1, 1] - b[j, 1]) / (u1 - u0)
            p = y0 + slope * (left - x0) - b[j, 1] - rise * (left - u0)
            q = p + (slope - rise) * (right - left)
            between = (abs(p) + abs(q) if p * q >= 0 else (p * p + q * q) / abs(p - q)) * (right - left)
            total += between if (x1 > x0) == (u1 > u0) else -between
    return abs(total) / 4


@kernel
def _suppress(
    centres: np.ndarray,
    rays: np.ndarray,
    directions: np.ndarray,
    order: np.ndarray,
    threshold: float,
    first: np.ndarray,
    kept: np.ndarray,
) -> None:
    n = len(order)
    # Kept polygons fill these from the start, and each bucket chains its own from `first` by `following`.
    rings, sizes = np.empty((n, len(directions) + 1, 2)), np.empty((n, 5))
    following, doubtful = np.empty(n, np.int64), np.empty(n, np.int64)
    n_kept, widest = 0, 0.0
    for i in order:
        ring, x, y = rings[n_kept], centres[i, 0], centres[i, 1]
        area, inner, outer = _corners(rays[i], directions, ring)
        reach, n_doubtful, nearest, gone = int(outer + widest), 0, np.inf, False
        for u in range(max(0, x - reach) // _BUCKET, min(first.shape[0], (x + reach) // _BUCKET + 1)):
            for v in range(max(0, y - reach) // _BUCKET, min(first.shape[1], (y + reach) // _BUCKET + 1)):
                k = first[u, v]
                while k >= 0:
                    distance = np.sqrt((sizes[k, 0] - x) ** 2 + (sizes[k, 1] - y) ** 2)
                    if distance < outer + sizes[k, 4]:
                        doubtful[n_doubtful] = k
                        if distance < nearest:  # the likeliest to suppress it is tried first
                            doubtful[0], doubtful[n_doubtful], nearest = k, doubtful[0], distance
                        n_doubtful += 1
                    k = following[k]
        for k in doubtful[:n_doubtful]:
            dx, dy = sizes[k, 0] - x, sizes[k, 1] - y
            distance, allowed = np.sqrt(dx * dx + dy * dy), threshold * min(area, sizes[k, 2]) + 1e-6
            # Discs inside and round the polygons settle most pairs.
            gone = _lens(inner, sizes[k, 3], distance) > allowed or (
                _lens(outer, sizes[k, 4], distance) > allowed
                and _shared_area(ring, rings[k], dx, dy) > allowed
            )
            if gone:
                break
        if not gone:
            kept[i], widest = True, max(widest, outer)
            for column, value in enumerate((float(x), float(y), area, inner, outer)):
                sizes[n_kept, column] = value
            following[n_kept], first[x // _BUCKET, y // _BUCKET] = first[x // _BUCKET, y // _BUCKET], n_kept
            n_kept += 1
