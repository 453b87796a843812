"""What a spot's surroundings say of it, and how far to believe them."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls
from scipy.spatial import KDTree

from nucleospot._core.kernels import fast_kernel

# In units of the spots' spacing: two rings of a square or a hexagonal array.
_RADIUS = 2.3
_MOST_IN_STRIP = 200  # bounds the work where spots are heaped on one another
_LEAST_WEIGHT = 0.02  # of the section's mean, which is all that a lone spot has
_MOST_TRUST = 0.97
_MOST_CONCENTRATION = 10
_ROUGH_SPREAD = 0.8  # rough shares are smoother than the true ones
_SIZE_POWER = 0.7
_SIZE_EVIDENCE = 3.0  # of the slide's totals, against the reference's library sizes


def local_means(values: np.ndarray, positions: np.ndarray, sections: np.ndarray) -> np.ndarray:
    """Means of `values` over each spot's near and wide neighbours, itself left out: 2 x spots x values.

    Spots of a negative section are left out, and get zeros.
    """
    means = np.zeros((2, *values.shape), np.float32)
    by_section = np.argsort(sections, kind="stable")
    for members in np.split(by_section, np.flatnonzero(np.diff(sections[by_section])) + 1):
        if sections[members[0]] >= 0:
            _section_means(values, positions, members, means)
    return means


def _section_means(values: np.ndarray, positions: np.ndarray, members: np.ndarray, means: np.ndarray) -> None:
    overall = values[members].mean(axis=0, dtype=np.float64).astype(np.float32)
    placed = np.isfinite(positions[members, 0])
    rows = members[placed]
    rows = rows[np.argsort(positions[rows] @ np.array([1, 1j]), kind="stable")]  # by x, then by y
    spacing = _spacing(positions[rows])
    means[:, members[~placed] if spacing else members] = overall
    if spacing:
        points = (positions[rows] - positions[rows].min(axis=0)) / spacing
        strips, pitch = points[:, 1] // _RADIUS, points[-1, 0] + 4 * _RADIUS
        order = np.argsort(strips, kind="stable")
        keys = strips * pitch + points[:, 0]
        _average(points[order], keys[order], pitch, rows[order], values, overall, means)


def _spacing(points: np.ndarray) -> float:
    """The usual distance to the fourth neighbour, which on an array is its pitch. `points` are sorted."""
    points = points[np.diff(points, axis=0, prepend=np.inf).any(axis=1)]
    if len(points) < 6:
        return 0.0
    middle = points[max(len(points) // 2 - 5000, 0) :][:10_000]
    return float(np.median(KDTree(middle).query(middle[:: len(middle) // 300 + 1], [5])[0]))


@fast_kernel
def _average(
    points: np.ndarray,
    keys: np.ndarray,
    pitch: float,
    rows: np.ndarray,
    values: np.ndarray,
    overall: np.ndarray,
    means: np.ndarray,
) -> None:
    """Points are sorted by key: along strips as high as the radius, whose keys start `pitch` apart."""
    starts = np.zeros(3, np.int64)
    near, wide = np.empty_like(overall), np.empty_like(overall)
    for spot in range(len(rows)):
        near_total = wide_total = np.float32(_LEAST_WEIGHT)
        for k in range(len(overall)):
            near[k] = wide[k] = overall[k] * near_total
        for strip in range(3):
            centre = keys[spot] + (strip - 1) * pitch
            while starts[strip] < len(rows) and keys[starts[strip]] < centre - _RADIUS:
                starts[strip] += 1
            for other in range(starts[strip], min(starts[strip] + _MOST_IN_STRIP, len(rows))):
                if keys[other] > centre + _RADIUS:
                    break
                squared = (points[spot, 0] - points[other, 0]) ** 2 + (
                    points[spot, 1] - points[other, 1]
                ) ** 2
                if squared < _RADIUS**2 and other != spot:
                    # At the nearest ring and at the radius: 0.87 and 0.33 wide, 0.34 and 0 near.
                    wide_weight = np.float32(1 - squared / _RADIUS**2 / 1.5)
                    near_weight = wide_weight**8
                    near_total, wide_total = near_total + near_weight, wide_total + wide_weight
                    neighbour = values[rows[other]]
                    for k in range(len(overall)):
                        near[k] += near_weight * neighbour[k]
                        wide[k] += wide_weight * neighbour[k]
        for k in range(len(overall)):
            means[0, rows[spot], k], means[1, rows[spot], k] = near[k] / near_total, wide[k] / wide_total


@dataclass(frozen=True)
class Prior:
    """A Dirichlet prior for each spot."""

    centres: np.ndarray  # spots x types
    concentration: float  # in a spot of average depth
    neighbour_weight: float


def learn_prior(shares: np.ndarray, local: np.ndarray, sample: np.ndarray) -> Prior:
    """Predict the sample's shares from their surroundings. What is left over sets the concentration."""
    own = shares[sample].astype(float)
    overall = (own.sum(axis=0) + 1 / own.shape[1]) / (len(own) + 1)
    predictors = (local[:, sample] - overall).reshape(2, -1).T
    # The two added rows pull towards no trust, which decides where the surroundings are all alike.
    weights = nnls(np.vstack([predictors, 0.3 * np.eye(2)]), np.append(own - overall, [0, 0]))[0]
    weights *= min(1, _MOST_TRUST / max(weights.sum(), 1e-9))
    centres = np.float32(weights[0]) * local[0]
    centres += np.float32(weights[1]) * local[1]
    centres += ((1 - weights.sum()) * overall).astype(np.float32)
    predicted = centres[sample].astype(float)
    # A Dirichlet's variance is p (1 - p) / (concentration + 1). The added terms serve slides of few spots.
    ratio = (np.sum(predicted * (1 - predicted)) + 5) / (np.sum((own - predicted) ** 2) + 1)
    return Prior(
        centres, float(np.clip(_ROUGH_SPREAD * (ratio - 1), 1, _MOST_CONCENTRATION)), float(weights.sum())
    )


def reference_sizes(library_sizes: np.ndarray) -> np.ndarray:
    """Each type's RNA per cell. Dissociation exaggerates the differences between types."""
    return library_sizes**_SIZE_POWER


def to_cells(rna_shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    cells = rna_shares / sizes.astype(rna_shares.dtype)
    return cells / cells.sum(axis=1, keepdims=True)


def learn_sizes(sizes: np.ndarray, own: np.ndarray, around: np.ndarray) -> np.ndarray:
    """Correct the types' sizes: a spot with more of a large type than its neighbours has more counts.

    Rows are shares of RNA followed by the logarithm of the total. Comparing with the neighbours keeps
    regional differences in depth and density out of it.
    """
    contrast = to_cells(own[:, :-1], sizes) - to_cells(around[:, :-1], sizes)
    surplus = (
        own[:, -1] - around[:, -1] + np.log((own[:, :-1] @ (1 / sizes)) / (around[:, :-1] @ (1 / sizes)))
    )
    penalty = (surplus @ surplus + 10) / _SIZE_EVIDENCE
    change = np.linalg.solve(contrast.T @ contrast + penalty * np.eye(len(sizes)), contrast.T @ surplus)
    return sizes * np.exp(np.clip(change, -0.7, 0.7))
