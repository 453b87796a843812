"""The scores that the Spotiphy and SONAR papers give to estimated proportions.

Each takes two tables of spots x types. DataFrames are aligned by their labels, arrays by position.
Spots whose truth is missing are left out.
"""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from nucleospot._errors import NucleospotError, listing, warn

__all__ = [
    "absolute_error",
    "cosine_similarity",
    "fraction_correct",
    "jsd",
    "mean_rank",
    "pearson",
    "rmse",
    "score",
    "square_error",
]

Table: TypeAlias = pd.DataFrame | np.ndarray
_TINY = 1e-300  # gives 0 log 0 its limit


def _sums(values: np.ndarray) -> np.ndarray:
    return np.einsum("st->s", values, dtype=np.float64)  # `sum` is slow along a short axis


def _dots(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return np.einsum("st,st->s", p, q, dtype=np.float64)


def _floats(table: Table) -> np.ndarray:
    """Float32 is not copied here. It is widened as it is used."""
    values = np.asarray(table)
    return values if values.dtype == np.float32 else np.asarray(table, np.float64)


def _errors(estimated: Table, truth: Table) -> tuple[np.ndarray, pd.DataFrame]:
    p, q, labels = _aligned(estimated, truth)
    return np.subtract(p, q, dtype=np.float64), labels


def _in_order_of(truth: pd.DataFrame, estimated: pd.DataFrame) -> pd.DataFrame:
    for axis, what in enumerate(("spots", "types")):
        ours, theirs = estimated.axes[axis], truth.axes[axis]
        if ours.equals(theirs):
            continue
        if len(odd := ours.symmetric_difference(theirs, sort=False)):
            raise NucleospotError(
                f"Only one of the tables has the {what} {listing(odd)}. Give both the same."
            )
        if ours.has_duplicates or theirs.has_duplicates:
            raise NucleospotError(f"The tables repeat names of {what}, so give both in the same order.")
        estimated = estimated.reindex(theirs, axis=axis)
    return estimated


def _aligned(estimated: Table, truth: Table) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """Both tables' values on the spots that can be scored, and a table with those spots' labels."""
    if isinstance(estimated, pd.DataFrame) and isinstance(truth, pd.DataFrame):
        estimated = _in_order_of(truth, estimated)
    p, q = _floats(estimated), _floats(truth)
    if p.shape != q.shape or p.ndim != 2:
        raise NucleospotError(f"The tables have shapes {p.shape} and {q.shape}. Give both as spots x types.")
    labelled = estimated if isinstance(estimated, pd.DataFrame) else pd.DataFrame(truth)
    if len(p) and not np.isnan(p.sum() + q.sum()):
        return p, q, labelled
    known, answered = ~np.isnan(q).any(axis=1), ~np.isnan(p).any(axis=1)
    scored = known & answered
    if not scored.any():
        raise NucleospotError("No spot has both an estimate and a truth. Check the tables for NaN.")
    if n_unanswered := np.count_nonzero(known & ~answered):
        warn(f"{n_unanswered:,} of {known.sum():,} spots have no estimate, and are left out of the score.")
    return p[scored], q[scored], labelled[scored]


def rmse(estimated: Table, truth: Table, *, per: Literal["type", "spot"] | None = None) -> float | pd.Series:
    """Root mean square error: over the whole table, or for each type or spot. Lower is better.

    Examples
    --------
    >>> rmse(np.array([[0.75, 0.25]]), np.array([[1.0, 0.0]]))
    0.25
    """
    errors, labels = _errors(estimated, truth)
    squares = np.square(errors, out=errors)
    if per is None:
        return float(np.sqrt(squares.mean()))
    if per not in ("type", "spot"):
        raise NucleospotError(f"per is {per!r}. Set it to 'type', 'spot' or None.")
    axis = 0 if per == "type" else 1
    return pd.Series(np.sqrt(squares.mean(axis=axis)), labels.axes[1 - axis])


def jsd(estimated: Table, truth: Table) -> pd.Series:
    """Each spot's Jensen-Shannon distance, with the natural logarithm. Lower is better.

    This is Spotiphy's form. SONAR's paper reports the divergence, which is its square.

    Examples
    --------
    >>> jsd(np.array([[1.0, 0.0], [0.5, 0.5]]), np.array([[0.0, 1.0], [0.5, 0.5]])).round(3).tolist()
    [0.833, 0.0]
    """
    p, q, labels = _aligned(estimated, truth)
    p, q = (part / _sums(part)[:, None] + _TINY for part in (p, q))
    middle = (p + q) / 2
    divergence = sum(_dots(part, np.log(part / middle)) for part in (p, q)) / 2
    return pd.Series(np.sqrt(np.maximum(divergence, 0)), labels.index)


def absolute_error(estimated: Table, truth: Table) -> pd.Series:
    """Each spot's sum of absolute differences, from 0 to 2. Lower is better."""
    errors, labels = _errors(estimated, truth)
    return pd.Series(_sums(np.abs(errors, out=errors)), labels.index)


def square_error(estimated: Table, truth: Table) -> pd.Series:
    """Each spot's sum of squared differences, from 0 to 2. Lower is better."""
    errors, labels = _errors(estimated, truth)
    return pd.Series(_dots(errors, errors), labels.index)


def fraction_correct(estimated: Table, truth: Table) -> pd.Series:
    """Each spot's fraction of cells that are given the right type. Higher is better."""
    p, q, labels = _aligned(estimated, truth)
    return pd.Series(_sums(np.minimum(p, q)), labels.index)


def _cosines(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    norms = np.sqrt(_dots(p, p) * _dots(q, q))
    return _dots(p, q) / np.where(norms > 1e-12, norms, np.nan)


def cosine_similarity(estimated: Table, truth: Table) -> pd.Series:
    """Each spot's cosine of the angle between its two rows. Higher is better."""
    p, q, labels = _aligned(estimated, truth)
    return pd.Series(_cosines(p, q), labels.index)


def pearson(estimated: Table, truth: Table) -> pd.Series:
    """Each spot's Pearson correlation over types; NaN where a row is constant. Higher is better."""
    p, q, labels = _aligned(estimated, truth)
    return pd.Series(
        _cosines(*(part - _sums(part)[:, None] / part.shape[1] for part in (p, q))), labels.index
    )


def score(estimated: Table, truth: Table) -> pd.Series:
    """Every score at once: the RMSE, and the mean over spots of the others.

    Examples
    --------
    >>> score(np.array([[0.75, 0.25]]), np.array([[1.0, 0.0]]))[["rmse", "fraction_correct"]].tolist()
    [0.25, 0.75]
    """
    p, q, _ = _aligned(estimated, truth)
    per_spot = (jsd, absolute_error, square_error, cosine_similarity, pearson, fraction_correct)
    return pd.Series({"rmse": rmse(p, q)} | {metric.__name__: metric(p, q).mean() for metric in per_spot})


def mean_rank(estimates: Mapping[str, Table], truth: Table) -> pd.Series:
    """SONAR's mean rank of several methods on one data set. 1 is the best.

    Methods are ranked by RMSE within each type and by JSD within each spot, and the two mean ranks are
    averaged. In a spot that a method did not answer, it ranks last.

    Examples
    --------
    >>> truth = np.array([[1.0, 0.0]])
    >>> mean_rank({"near": np.array([[0.9, 0.1]]), "far": np.array([[0.5, 0.5]])}, truth).to_dict()
    {'near': 1.0, 'far': 2.0}
    """
    by_type = pd.DataFrame({name: rmse(table, truth, per="type") for name, table in estimates.items()})
    by_spot = pd.DataFrame({name: jsd(table, truth) for name, table in estimates.items()})
    return (by_type.rank(axis=1).mean() + by_spot.rank(axis=1, na_option="bottom").mean()) / 2
