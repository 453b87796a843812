"""Turn expected numbers of cells into whole ones, without losing rare types."""

import numpy as np

from nucleospot._core.cells.lattice import curve_order
from nucleospot._core.kernels import kernel

_FORBIDDEN = -1e3  # a score that is taken only when nothing else can meet the totals
_DOMINANCE = 0.5
_TOLERANCE = 0.05
_SPOTS_PER_REGION = 128
_CELLS_PER_REGION = 4_096


def largest_remainders(expected: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """For each row, the whole numbers with the given total that are nearest in L1."""
    counts = np.floor(expected).astype(np.int32)
    return counts + _top(expected - counts, totals - counts.sum(axis=1))


def balanced_counts(
    expected: np.ndarray, totals: np.ndarray, positions: np.ndarray, pieces: np.ndarray
) -> np.ndarray:
    """Round each number up or down so that spots, and each type in each region, keep their totals."""
    counts = np.floor(expected).astype(np.int32)
    rest = expected - counts
    # Of two equal remainders, the one in a spot that the type dominates is likelier to be a real cell.
    scores = np.where(rest > 0, rest + _DOMINANCE * expected / np.maximum(totals, 1)[:, None], _FORBIDDEN)
    regions = _regions(positions, pieces, _SPOTS_PER_REGION)
    return counts + _choose(rest, scores, totals - counts.sum(axis=1), regions, tolerance=0.0)


def balanced_types(probabilities: np.ndarray, positions: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """The types that are right most often, among those that keep each region's expected totals to 5%."""
    one_each, regions = np.ones(len(probabilities), np.int64), _regions(positions, pieces, _CELLS_PER_REGION)
    return _choose(probabilities, probabilities, one_each, regions, _TOLERANCE).argmax(axis=1)


def best_types(scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A type for each row, with exactly these numbers of each type and the highest total score."""
    chosen = np.eye(len(counts), dtype=bool)[np.where(counts > 0, scores, -np.inf).argmax(axis=1)]
    wanted = counts.astype(np.int64)
    _rebalance(np.ascontiguousarray(scores, np.float64), chosen, wanted, wanted)
    return chosen.argmax(axis=1)


def _top(scores: np.ndarray, k: np.ndarray) -> np.ndarray:
    ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    return ranks < np.asarray(k)[:, None]


def _regions(positions: np.ndarray, pieces: np.ndarray, size: int) -> list[np.ndarray]:
    """Compact groups of rows, each within one piece of tissue and next to the one before."""
    order = curve_order(positions)
    order = order[np.argsort(pieces[order], kind="stable")]
    runs = np.split(order, np.flatnonzero(np.diff(pieces[order])) + 1) if len(order) else []
    return [rows for run in runs for rows in np.array_split(run, -(-len(run) // size))]


def _choose(
    shares: np.ndarray, scores: np.ndarray, k: np.ndarray, regions: list[np.ndarray], tolerance: float
) -> np.ndarray:
    """Choose k columns in each row. The fraction of a cell that a region is owed passes to the next."""
    chosen, owed = np.zeros(shares.shape, bool), np.zeros(shares.shape[1])
    for rows in regions:
        expected = shares[rows].sum(axis=0, dtype=np.float64)
        owed += expected
        # A region takes no more of a type than its own evidence rounds up to.
        wanted = _apportion(owed, np.ceil(expected - 1e-2), k[rows].sum())
        owed -= wanted
        slack = (tolerance * wanted).astype(np.int64)
        picked = _top(scores[rows], k[rows])
        _rebalance(scores[rows].astype(np.float64), picked, wanted - slack, wanted + slack)
        chosen[rows] = picked
    return chosen


def _apportion(owed: np.ndarray, most: np.ndarray, total: int) -> np.ndarray:
    counts = np.clip(np.rint(owed), np.maximum(most - 1, 0), most).astype(np.int64)
    while excess := counts.sum() - total:
        if excess > 0:
            counts[np.where(counts > 0, owed - counts, np.inf).argmin()] -= 1
        else:
            counts[(owed - counts + np.where(counts < most, 0, _FORBIDDEN)).argmax()] += 1
    return counts


@kernel
def _rebalance(scores: np.ndarray, chosen: np.ndarray, least: np.ndarray, most: np.ndarray) -> None:
    """Move choices between columns, along cheapest paths, until each column's number is within its bounds.

    This is minimum-cost flow with one node per column. It starts from each row's best choices.
    """
    n_rows, n = scores.shape
    numbers = np.zeros(n, np.int64)
    for row in range(n_rows):
        for column in range(n):
            numbers[column] += chosen[row, column]
    cost, mover = np.empty((n, n)), np.empty((n, n), np.int64)
    for source in range(n):
        for target in range(n):
            _cheapest_move(scores, chosen, source, target, cost, mover)
    distance, previous = np.empty(n), np.empty(n, np.int64)
    moved = np.empty(n, np.int64)
    while True:
        target = _cheapest_path(cost, numbers, least, most, distance, previous)
        if target < 0:
            return
        numbers[target] += 1
        n_moved = 0
        while previous[target] >= 0 and n_moved < n:
            source = previous[target]
            row = moved[n_moved] = mover[source, target]
            chosen[row, source], chosen[row, target] = False, True
            target, n_moved = source, n_moved + 1
        numbers[target] -= 1
        for step in range(n_moved):
            row = moved[step]
            for source in range(n):
                for target in range(n):
                    if mover[source, target] == row:
                        _cheapest_move(scores, chosen, source, target, cost, mover)
                    elif chosen[row, source] and not chosen[row, target]:
                        loss = scores[row, source] - scores[row, target]
                        if loss < cost[source, target]:
                            cost[source, target], mover[source, target] = loss, row


@kernel
def _cheapest_move(
    scores: np.ndarray, chosen: np.ndarray, source: int, target: int, cost: np.ndarray, mover: np.ndarray
) -> None:
    least, best = np.inf, -1
    for row in range(len(scores)):
        if chosen[row, source] and not chosen[row, target]:
            loss = scores[row, source] - scores[row, target]
            if loss < least:
                least, best = loss, row
    cost[source, target], mover[source, target] = least, best


@kernel
def _cheapest_path(
    cost: np.ndarray,
    numbers: np.ndarray,
    least: np.ndarray,
    most: np.ndarray,
    distance: np.ndarray,
    previous: np.ndarray,
) -> int:
    """Bellman-Ford from the columns that can give to those that can take. Gives the path's end, or -1."""
    n = len(numbers)
    too_many = too_few = False
    for column in range(n):
        too_many |= numbers[column] > most[column]
        too_few |= numbers[column] < least[column]
    if not (too_many or too_few):
        return -1
    # Columns that are out of bounds come first; others give or take only what is still needed.
    keeps, fills = most if too_many else least, least if too_few else most
    for column in range(n):
        distance[column], previous[column] = 0.0 if numbers[column] > keeps[column] else np.inf, -1
    for _ in range(n):
        settled = True
        for source in range(n):
            for target in range(n):
                through = distance[source] + cost[source, target]
                if through < distance[target] - 1e-9:
                    distance[target], previous[target], settled = through, source, False
        if settled:
            break
    shortest, nearest = np.inf, -1
    for column in range(n):
        if numbers[column] < fills[column] and previous[column] >= 0 and distance[column] < shortest:
            shortest, nearest = distance[column], column
    return nearest
