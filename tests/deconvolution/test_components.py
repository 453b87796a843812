import numpy as np
import pytest

from nucleospot._core.components import leading_components


@pytest.mark.parametrize("shape", [(200, 90), (90, 200), (8, 3)])
def test_they_equal_an_exact_decomposition_in_any_order_of_columns(shape):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(shape[0], 5)) @ rng.normal(size=(5, shape[1])) + 0.3 * rng.normal(size=shape)
    left, sizes, right = np.linalg.svd(values, full_matrices=False)
    order = rng.permutation(shape[1])
    ours = leading_components(values[:, order], 5, n_rounds=4, seed=0)
    np.testing.assert_allclose(ours[1], sizes[:5], rtol=1e-6)
    exact = left[:, :5] * sizes[:5] @ right[:5]
    np.testing.assert_allclose(ours[0] * ours[1] @ ours[2], exact[:, order], atol=1e-3)
