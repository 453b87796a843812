"""Learn what each type's nuclei look like, with the spots' proportions as the only labels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import ndtri, softmax

from nucleospot._core.cells.lattice import group_sums

_MOST_CELLS = 12_000
_LEAST_SPOTS = 12
_FOLDS = 3
_RIDGES = (300.0, 30.0, 3.0)  # tried in turn, for as long as held-out spots are predicted better
_FLOOR = 1e-6
_SHARPNESS_RIDGE = 20.0


@dataclass(frozen=True)
class Classifier:
    """Log odds are `sharpness` times the log of the local mixture, plus a linear score of the features."""

    sharpness: float
    weights: np.ndarray  # (1 + features, types); the first row is the intercept
    gain: float  # the share of held-out spots' deviance that appearance explains

    def probabilities(self, field: np.ndarray, features: np.ndarray) -> np.ndarray:
        logits = self.sharpness * _log(field) + self.weights[0]
        if len(self.weights) > 1:
            logits += features @ self.weights[1:]
        return softmax(logits, axis=1)


def normal_scores(features: np.ndarray) -> np.ndarray:
    """Each feature by its rank, so that neither units nor outliers matter. A missing value is average."""
    if not features.size:
        return features.astype(np.float32)
    ranks = pd.DataFrame(features).rank().to_numpy()
    return np.nan_to_num(ndtri(ranks / (np.isfinite(features).sum(axis=0) + 1))).astype(np.float32)


def fit_classifier(
    field: np.ndarray, features: np.ndarray, spots: np.ndarray, shares: np.ndarray
) -> Classifier:
    """Fit so that each spot's mean prediction matches its proportions.

    `field` is the mixture predicted at each cell without its own spot, and `spots` its row of `shares`.
    """
    unchanged = Classifier(1.0, np.zeros((1, shares.shape[1]), np.float32), 0.0)
    used, spots = np.unique(spots, return_inverse=True)
    if len(used) < _LEAST_SPOTS or not features.shape[1]:
        return unchanged
    stride = -(-len(spots) // _MOST_CELLS)
    kept = spots % stride == 0
    bags = _Bags(_log(field[kept]), features[kept], spots[kept] // stride, shares[used][::stride])
    ridge, gain = _choose_ridge(bags)
    return unchanged if ridge is None else Classifier(*bags.fit(ridge), gain)


def _log(field: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(field, _FLOOR), dtype=np.float32)


@dataclass(frozen=True)
class _Bags:
    log_field: np.ndarray
    features: np.ndarray
    spots: np.ndarray
    shares: np.ndarray

    def without_features(self) -> "_Bags":
        return _Bags(self.log_field, self.features[:, :0], self.spots, self.shares)

    def subset(self, chosen_spots: np.ndarray) -> "_Bags":
        cells = chosen_spots[self.spots]
        spots = (np.cumsum(chosen_spots) - 1)[self.spots[cells]]
        return _Bags(self.log_field[cells], self.features[cells], spots, self.shares[chosen_spots])

    def deviance(self, sharpness: float, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each spot's multinomial deviance, and its gradient in each cell's log odds."""
        logits = sharpness * self.log_field + weights[0] + self.features @ weights[1:]
        probabilities = softmax(logits, axis=1)
        sizes = np.bincount(self.spots, minlength=len(self.shares)).astype(np.float32)[:, None]
        ratios = self.shares * sizes / (group_sums(probabilities, self.spots, len(sizes)) + 1e-6)
        deviance = (sizes * self.shares * np.log(np.maximum(ratios, 1e-12))).sum(axis=1, dtype=np.float64)
        pulls = probabilities * ratios[self.spots]
        return deviance, probabilities * pulls.sum(axis=1, keepdims=True) - pulls

    def fit(self, ridge: float) -> tuple[float, np.ndarray]:
        shape = (1 + self.features.shape[1], self.shares.shape[1])
        penalties = np.full(1 + shape[0] * shape[1], ridge)
        penalties[0], penalties[1 : 1 + shape[1]] = _SHARPNESS_RIDGE, 1.0

        def unpack(values: np.ndarray) -> tuple[float, np.ndarray]:
            return 1 + float(values[0]), values[1:].reshape(shape).astype(np.float32)

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            deviance, slopes = self.deviance(*unpack(values))
            parts = (
                [np.vdot(slopes, self.log_field)],
                slopes.sum(axis=0),
                (self.features.T @ slopes).ravel(),
            )
            total = deviance.sum() + 0.5 * penalties @ values**2
            return total / len(slopes), (np.concatenate(parts) + penalties * values) / len(slopes)

        options = {"maxiter": 60, "ftol": 1e-5}
        return unpack(
            minimize(loss, np.zeros(len(penalties)), jac=True, method="L-BFGS-B", options=options).x
        )


def _held_out_deviance(bags: _Bags, ridge: float) -> np.ndarray:
    # Spots come in curve order, so runs of them are patches of tissue.
    folds = np.arange(len(bags.shares)) // 4 % _FOLDS
    deviance = np.empty(len(folds))
    for fold in range(_FOLDS):
        deviance[folds == fold] = bags.subset(folds == fold).deviance(*bags.subset(folds != fold).fit(ridge))[
            0
        ]
    return deviance


def _choose_ridge(bags: _Bags) -> tuple[float | None, float]:
    """The ridge that predicts held-out spots best, or None if appearance is no clear help."""
    baseline = _held_out_deviance(bags.without_features(), _RIDGES[0])
    best_ridge, best = None, baseline
    for ridge in _RIDGES:
        deviance = _held_out_deviance(bags, ridge)
        if deviance.sum() >= best.sum():
            break
        best_ridge, best = ridge, deviance
    saved = baseline - best
    if saved.sum() <= 2 * saved.std() * np.sqrt(len(saved)):
        return None, 0.0
    return best_ridge, float(saved.sum() / baseline.sum())
