"""Leading principal components, by subspace iteration."""

import numpy as np

_EXTRA_COLUMNS = 14  # the last components of an iteration converge slowly, so more are carried than kept


def leading_components(
    values: np.ndarray, n: int, *, n_rounds: int, seed: int, row_ranks: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first `n` parts of a singular value decomposition: rows x n, n, and n x columns.

    The random start does not depend on the order of the columns, nor, with `row_ranks`, on that of the rows.
    """
    width = min(n + _EXTRA_COLUMNS, *values.shape)
    scores = np.random.default_rng(seed).standard_normal((len(values), width), values.dtype)
    scores = scores if row_ranks is None else scores[row_ranks]
    for _ in range(n_rounds):
        basis = np.linalg.qr((scores.T @ values).T)[0]
        scores = values @ basis
    left, sizes, right = np.linalg.svd(scores, full_matrices=False)
    return left[:, :n], sizes[:n], right[:n] @ basis.T
