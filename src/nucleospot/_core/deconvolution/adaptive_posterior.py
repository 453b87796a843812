"""Shares of types under a Gaussian likelihood and a Dirichlet prior, for many spots at once.

The likelihood of a spot's shares w is ``exp(pull @ w - w @ curvature @ w / 2)``. Spots are the last axis
of every array, so that each innermost loop runs over spots and fills the processor's vector lanes.
Symmetric matrices use only their lower triangle.
"""

from functools import cache

import numpy as np

from nucleospot._core.kernels import fast_kernel

# The table of moments: log shape by rows, and z / (|z| + _SQUASH) by columns.
_LEAST_LOG_SHAPE, _ROWS_PER_UNIT, _N_ROWS = -7.0, 4, 47
_SQUASH, _EDGE, _N_COLUMNS = 4.0, 0.9, 257
_LARGEST_Z = _SQUASH * _EDGE / (1 - _EDGE)
_DAMPING = 0.2


@cache
def moment_table() -> np.ndarray:
    """Log mean and log variance of the density ``x ** (shape - 1) * exp(-(x - z) ** 2 / 2)`` on x > 0."""
    shapes = np.exp(_LEAST_LOG_SHAPE + np.arange(_N_ROWS) / _ROWS_PER_UNIT)[:, None]
    squashed = np.linspace(-_EDGE, _EDGE, _N_COLUMNS)
    z = _SQUASH * squashed / (1 - np.abs(squashed))
    step = 0.2
    nodes = np.arange(-20, _LARGEST_Z + 14, step)
    x = np.logaddexp(0, nodes)  # geometric near 0, even further out
    widths = step / (1 + np.exp(-nodes))
    widths[0] /= 2
    bell = np.exp(np.maximum((np.minimum(z, 0) ** 2 - (x[:, None] - z) ** 2) / 2, -400))
    mass, first, second = ((x ** (shapes - 1 + power) * widths) @ bell for power in range(3))
    mass += x[0] ** shapes / shapes * bell[0]  # what lies below the first node
    return np.log(np.stack([first / mass, second / mass - (first / mass) ** 2], axis=-1))


@fast_kernel
def tilted_moments(table: np.ndarray, log_shape: float, z: float) -> tuple[float, float]:
    """The mean and variance that `moment_table` describes, at any shape and z."""
    inside = min(max(z, -_LARGEST_Z), _LARGEST_Z)
    down = min(max((log_shape - _LEAST_LOG_SHAPE) * _ROWS_PER_UNIT, 0.0), _N_ROWS - 1.001)
    across = (inside / (abs(inside) + _SQUASH) / _EDGE + 1) / 2 * (_N_COLUMNS - 1)
    row, column = min(max(int(down), 0), _N_ROWS - 2), min(max(int(across), 0), _N_COLUMNS - 2)
    log_mean, log_variance = 0.0, 0.0
    for i in range(2):
        for j in range(2):
            weight = (1 - abs(down - row - i)) * (1 - abs(across - column - j))
            log_mean += weight * table[row + i, column + j, 0]
            log_variance += weight * table[row + i, column + j, 1]
    scale = inside / z if z < inside else 1.0
    return np.exp(log_mean) * scale + max(z - inside, 0.0), np.exp(log_variance) * scale**2


@fast_kernel
def _copy_column(matrix: np.ndarray, k: int, column: np.ndarray) -> None:
    for row in range(len(column)):
        source = matrix[max(row, k), min(row, k)]
        for spot in range(len(source)):
            column[row, spot] = source[spot]


@fast_kernel
def _add_outer(
    matrix: np.ndarray, vector: np.ndarray, column: np.ndarray, gain: np.ndarray, shift: np.ndarray
) -> None:
    """``matrix += gain * outer(column, column)`` and ``vector += shift * column``, on the leading rows."""
    scaled = np.empty(len(gain))
    for row in range(len(column)):
        for spot in range(len(gain)):
            scaled[spot] = column[row, spot] * gain[spot]
            vector[row, spot] += column[row, spot] * shift[spot]
        for other in range(row + 1):
            for spot in range(len(gain)):
                matrix[row, other, spot] += scaled[spot] * column[other, spot]


@fast_kernel
def invert(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Turn a precision and a pull into minus the covariance and the mean, by the sweep operator."""
    size, n_spots = vector.shape
    column, gain, shift = np.empty((size, n_spots)), np.empty(n_spots), np.empty(n_spots)
    for k in range(size):
        _copy_column(matrix, k, column)
        for spot in range(n_spots):
            gain[spot] = -1 / column[k, spot]
            shift[spot] = vector[k, spot] * gain[spot]
        _add_outer(matrix, vector, column, gain, shift)
        for row in range(size):
            target = matrix[max(row, k), min(row, k)]
            for spot in range(n_spots):
                target[spot] = -column[row, spot] * gain[spot]
        for spot in range(n_spots):
            matrix[k, k, spot], vector[k, spot] = gain[spot], -shift[spot]


@fast_kernel
def integrate_out(curvature: np.ndarray, pull: np.ndarray, n_kept: int) -> None:
    """Leave in the first `n_kept` rows the Gaussian that remains once the others are integrated out."""
    size, n_spots = pull.shape
    gain, shift = np.empty(n_spots), np.empty(n_spots)
    for k in range(size - 1, n_kept - 1, -1):
        for spot in range(n_spots):
            gain[spot] = -1 / curvature[k, k, spot]
            shift[spot] = pull[k, spot] * gain[spot]
        _add_outer(curvature, pull, curvature[k, :k], gain, shift)


@fast_kernel
def posterior_mode(
    curvature: np.ndarray, pull: np.ndarray, shapes: np.ndarray, shares: np.ndarray, n_sweeps: int
) -> None:
    """Move `shares` towards the mode of their logarithms, one type at a time, each in closed form."""
    n_types, n_spots = shares.shape
    rate, slope = np.zeros(n_spots), np.empty(n_spots)
    for k in range(n_types):
        for spot in range(n_spots):
            rate[spot] += shapes[k, spot]
    for step in range(n_sweeps * n_types):
        k = step % n_types
        for spot in range(n_spots):
            slope[spot] = pull[k, spot] - rate[spot]
        for other in range(n_types):
            if other != k:
                coupling = curvature[max(k, other), min(k, other)]
                for spot in range(n_spots):
                    slope[spot] -= coupling[spot] * shares[other, spot]
        for spot in range(n_spots):
            own = max(curvature[k, k, spot], 1e-6)
            root = np.sqrt(slope[spot] ** 2 + 4 * own * shapes[k, spot])
            shares[k, spot] = max((slope[spot] + root) / (2 * own), 1e-9)


def posterior_moments(
    curvature: np.ndarray, pull: np.ndarray, shapes: np.ndarray, start: np.ndarray, n_sweeps: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each share's posterior mean and variance, by expectation propagation. Overwrites the likelihood.

    The Dirichlet prior is a Gamma for each type. Each is replaced by the Gaussian "site" that, with the
    likelihood and the other sites, gives the same mean and variance.
    """
    n_types = len(shapes)
    site_precision = (shapes + 0.5) / (start + 0.01) ** 2
    site_pull = site_precision * start
    curvature[np.diag_indices(n_types)] += site_precision
    mean = pull[:n_types] + site_pull
    invert(curvature, mean)
    sites, moments = np.stack([site_precision, site_pull]), np.empty((2, *shapes.shape))
    for _ in range(n_sweeps):
        _refine_sites(curvature, mean, sites, np.log(shapes), shapes.sum(axis=0), moment_table(), moments)
    return moments[0], moments[1]


@fast_kernel
def _refine_sites(
    minus_covariance: np.ndarray,
    mean: np.ndarray,
    sites: np.ndarray,
    log_shapes: np.ndarray,
    rate: np.ndarray,
    table: np.ndarray,
    moments: np.ndarray,
) -> None:
    n_types, n_spots = mean.shape
    column, gain, shift = np.empty((n_types, n_spots)), np.empty(n_spots), np.empty(n_spots)
    for k in range(n_types):
        _copy_column(minus_covariance, k, column)
        for spot in range(n_spots):
            old_mean, old_variance = mean[k, spot], max(-column[k, spot], 1e-14)
            # What the counts and the other types' sites say of this share.
            precision = max(1 / old_variance - sites[0, k, spot], 1e-2)
            pull = old_mean / old_variance - sites[1, k, spot]
            spread = 1 / np.sqrt(precision)
            location, variance = tilted_moments(table, log_shapes[k, spot], (pull - rate[spot]) * spread)
            moments[0, k, spot], moments[1, k, spot] = location * spread, variance / precision
            # The bounds keep each site's precision positive, and its cavity within float64's reach.
            variance = min(max(variance, 1e-4), 0.98) / precision
            variance += _DAMPING * (old_variance - variance)
            location = (1 - _DAMPING) * location * spread + _DAMPING * old_mean
            sites[0, k, spot], sites[1, k, spot] = 1 / variance - precision, location / variance - pull
            gain[spot] = (old_variance - variance) / old_variance**2
            shift[spot] = (old_mean - location) / old_variance
        _add_outer(minus_covariance, mean, column, gain, shift)
