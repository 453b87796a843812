"""SONAR's weighted Poisson-Gamma likelihood, maximised for each spot by Newton's method."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from nucleospot._core.kernels import fast_kernel, inlined

_MAX_ROUNDS = 200
_TOLERANCE = 1e-7  # on the gain in log-likelihood
_LEAST_RATE = 1e-12
_LOG_SHAPE_RANGE = (-7.0, 14.0)  # at the upper end the counts are Poisson
_STARTING_SHAPES = (1.0, 1000.0)


_ROOT_HALF, _EXPONENT = np.float64(0.5**0.5).view(np.int64), np.int64(-1 << 52)


@inlined
def _log(value: float, less_one: float) -> float:
    """The logarithm of a value, also given less one. Unlike the C library's, it can be vectorised."""
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _ROOT_HALF) & _EXPONENT
    excess = np.int64(bits - exponent).view(np.float64) - 1 if exponent else less_one
    ratio = excess / (2 + excess)
    x = ratio * ratio
    tail = 1 / 11 + x * (1 / 13 + x * (1 / 15 + x * (1 / 17 + x / 19)))
    series = 1 + x * (1 / 3 + x * (1 / 5 + x * (1 / 7 + x * (1 / 9 + x * tail))))
    return np.int32(np.int32(exponent >> 32) >> 20) * math.log(2) + 2 * ratio * series


@fast_kernel
def _log_likelihood(
    counts: np.ndarray, totals: np.ndarray, weights: np.ndarray, rates: np.ndarray, shape: float
) -> float:
    """The terms of the log-likelihood that depend on the rates."""
    result, pooled = 0.0, np.zeros(len(rates))
    for spot in range(len(counts)):
        observed, weight, exposure = counts[spot], weights[spot], totals[spot] / shape
        for gene in range(len(rates)):
            ratio = exposure * rates[gene]
            result -= weight * (observed[gene] + shape) * _log(1 + ratio, ratio)
            pooled[gene] += weight * observed[gene]
    for gene in range(len(rates)):
        result += pooled[gene] * _log(rates[gene], rates[gene] - 1)
    return result


@fast_kernel
def _digamma_trigamma(x: float) -> tuple[float, float]:
    first = second = 0.0
    while x < 8:
        first, second, x = first - 1 / x, second + 1 / (x * x), x + 1
    r = 1 / (x * x)
    first += math.log(x) - 0.5 / x - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240)))
    return first, second + (1 + 0.5 / x + r * (1 / 6 - r * (1 / 30 - r / 42))) / x


@fast_kernel
def _step_shape(
    counts: np.ndarray,
    totals: np.ndarray,
    weights: np.ndarray,
    tally: np.ndarray,
    rates: np.ndarray,
    shape: float,
) -> tuple[float, float]:
    """One Newton step on the logarithm of the Gamma's shape: the new shape, and the gain expected."""
    digamma, trigamma = _digamma_trigamma(shape)
    first = second = 0.0
    for count, weight in tally:
        at_count = _digamma_trigamma(shape + count)
        first, second = first + weight * (at_count[0] - digamma), second + weight * (at_count[1] - trigamma)
    for spot in range(len(counts)):
        observed, total, weight = counts[spot], totals[spot], weights[spot]
        for gene in range(len(rates)):
            mean = total * rates[gene]
            damping = 1 / (shape + mean)
            excess = (mean - observed[gene]) * damping
            first += weight * (excess - _log(1 + mean / shape, mean / shape))
            second += weight * (mean / shape - excess) * damping
    slope, curve = first * shape, (second * shape + first) * shape
    step = min(max(slope / max(-curve, 1e-12), -1.0), 1.0)
    moved = min(max(math.log(shape) + step, _LOG_SHAPE_RANGE[0]), _LOG_SHAPE_RANGE[1])
    return math.exp(moved), abs(slope * (moved - math.log(shape)))


@fast_kernel
def _derivatives(
    counts: np.ndarray,
    totals: np.ndarray,
    weights: np.ndarray,
    rates: np.ndarray,
    shape: float,
    design: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient in the coefficients, and a positive stand-in for the negative Hessian."""
    n_terms, n_genes = design.shape
    slope, curve, scaled = np.zeros(n_genes), np.zeros(n_genes), np.zeros(n_genes)
    for spot in range(len(counts)):
        for gene in range(n_genes):
            count, rate = counts[spot, gene], rates[gene]
            damped = totals[spot] / (shape + totals[spot] * rate)
            slope[gene] += weights[spot] * (count / rate - (count + shape) * damped)
            curve[gene] += weights[spot] * max(count / rate**2 - (count + shape) * damped**2, 0.0)
    gradient, hessian = np.zeros(n_terms), np.zeros((n_terms, n_terms))
    for row in range(n_terms):
        total = 0.0
        for gene in range(n_genes):
            total += design[row, gene] * slope[gene]
            scaled[gene] = design[row, gene] * curve[gene]
        gradient[row] = total
        for column in range(row + 1):
            total = 0.0
            for gene in range(n_genes):
                total += scaled[gene] * design[column, gene]
            hessian[row, column] = hessian[column, row] = total
    return gradient, hessian


@fast_kernel
def _bounded_step(
    gradient: np.ndarray, hessian: np.ndarray, start: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The step that maximises the quadratic model and leaves no coefficient negative."""
    step, remaining = np.zeros(len(start)), gradient.copy()
    for _ in range(500):
        gain = 0.0
        for term in range(len(start)):
            if free[term]:
                curve = hessian[term, term] + 1e-9
                change = max(remaining[term] / curve, -start[term] - step[term])
                step[term] += change
                gain += change * change * curve
                for other in range(len(start)):
                    remaining[other] -= change * hessian[term, other]
        if gain < _TOLERANCE * 1e-3:
            break
    return step


@fast_kernel
def _rates(design: np.ndarray, coefficients: np.ndarray, step: np.ndarray, length: float) -> np.ndarray:
    rates = np.zeros(design.shape[1])
    for term in range(len(design)):
        coefficient = max(coefficients[term] + length * step[term], 0.0)
        for gene in range(len(rates)):
            rates[gene] += coefficient * design[term, gene]
    for gene in range(len(rates)):
        rates[gene] += _LEAST_RATE
    return rates


@fast_kernel
def _maximise(
    counts: np.ndarray,
    totals: np.ndarray,
    weights: np.ndarray,
    tally: np.ndarray,
    design: np.ndarray,
    coefficients: np.ndarray,
    shape: float,
) -> float:
    """Improve one spot's coefficients in place, and return the log-likelihood. Zeros stay zero."""
    free = coefficients > 0
    rates = _rates(design, coefficients, coefficients, 0.0)
    for _ in range(_MAX_ROUNDS):
        gradient, hessian = _derivatives(counts, totals, weights, rates, shape, design)
        step = _bounded_step(gradient, hessian, coefficients, free)
        promised = 0.0
        for term in range(len(step)):
            promised += gradient[term] * step[term]
        before, length = _log_likelihood(counts, totals, weights, rates, shape), 1.0
        while length > 1e-6:
            trial = _rates(design, coefficients, step, length)
            if _log_likelihood(counts, totals, weights, trial, shape) >= before + 0.1 * length * promised:
                rates = trial
                for term in range(len(step)):
                    coefficients[term] = max(coefficients[term] + length * step[term], 0.0)
                break
            length /= 2
        shape, gain = _step_shape(counts, totals, weights, tally, rates, shape)
        if promised * length + gain < _TOLERANCE:
            break
    result = _log_likelihood(counts, totals, weights, rates, shape)
    for count, weight in tally:
        result += weight * (math.lgamma(count + shape) - math.lgamma(shape) - count * math.log(shape))
    return result


def fit_spot(
    counts: np.ndarray, totals: np.ndarray, weights: np.ndarray, design: np.ndarray, top_n: int | None
) -> np.ndarray:
    """The intercept and the types' weights of one spot, given its weighted neighbourhood x genes.

    `design` is a row of ones above the signatures. All arrays are float64.
    """
    start = (
        (weights @ counts.sum(axis=1)) / (weights @ totals) / (len(design) * design.sum(axis=1) + _LEAST_RATE)
    )
    # Gamma functions are slow, and there are few different counts: each is listed once, with its weight.
    values, places = np.unique(counts, return_inverse=True)
    tally = np.column_stack([values, np.bincount(places.ravel(), np.repeat(weights, counts.shape[1]))])
    maximise = partial(_maximise, counts, totals, weights, tally, design)
    best = _best_of_starts(maximise, start)
    if top_n is None or np.count_nonzero(best[1:]) <= top_n:
        return best
    start[1 + np.argsort(-best[1:], kind="stable")[top_n:]] = 0
    return _best_of_starts(maximise, start)


def _best_of_starts(maximise: Callable[[np.ndarray, float], float], start: np.ndarray) -> np.ndarray:
    """The likelihood can have two peaks: one blames a misfit on dispersion, the other on further types."""
    fits = [(start.copy(), shape) for shape in _STARTING_SHAPES]
    likelihoods = [maximise(*fit) for fit in fits]
    best = fits[int(likelihoods[1] > likelihoods[0] + 100 * _TOLERANCE)][0]
    if best[1:].any() or start[0] == 0:
        return best
    # The intercept alone can explain a handful of counts, but it gives no proportions.
    return _best_of_starts(maximise, np.append(0.0, start[1:]))
