import numpy as np
import pytest
from scipy import sparse, stats

from nucleospot._core.cells import molecules

RNG = np.random.default_rng(0)
SIGNATURES = RNG.dirichlet(np.ones(40), 3).astype(np.float32)
SLOTS = np.where(np.arange(40) == 7, 0, -1)


def profiles(types):
    return molecules.Profiles(SIGNATURES, types, SLOTS, np.full((len(types), 1), 0.2, np.float32))


def test_dealt_counts_are_the_expected_ones_rounded_without_bias():
    n, spot = 3000, RNG.poisson(6, 40)
    types, depths = np.tile([0, 0, 1, 2], n), np.tile([1.0, 1, 3, 2], n)
    counts = sparse.csr_matrix(np.tile(spot, (n, 1)))
    keys, ranks = molecules.keys(np.arange(n), 0), np.arange(40)
    dealt = (
        molecules.deal(counts, np.arange(n + 1) * 4, depths, profiles(types), keys, ranks)
        .toarray()
        .reshape(n, 4, 40)
    )
    rates = profiles(types[:4]).dense(ranks) * depths[:4, None]
    expected = rates / rates.sum(axis=0) * spot
    assert (dealt.sum(axis=1) == spot).all()
    assert np.abs(dealt - expected).max() < 1
    np.testing.assert_allclose(dealt.mean(axis=0), expected, atol=0.04)


def test_drawn_counts_are_unbiased_independent_and_calmer_in_a_crowd():
    n, ranks = 6000, RNG.permutation(40)
    types, keys = np.ones(n, np.int64), molecules.keys(np.arange(n), 0)
    few, many = (
        molecules.draw(np.full(n, 60.0), np.full(n, crowd), profiles(types), keys, ranks).toarray()
        for crowd in (2, 20)
    )
    means = 60 * profiles(types[:1]).dense(np.arange(40))[0]
    for drawn in (few, many):
        assert np.abs((drawn.mean(axis=0) - means) / np.sqrt(drawn.var(axis=0) / n)).max() < 4
        assert np.abs(np.corrcoef(drawn.T) - np.eye(40)).max() < 0.07
    assert few.var(axis=0).sum() > 3 * many.var(axis=0).sum()


def test_rare_genes_are_drawn_at_their_rate_and_neighbouring_cells_independently():
    n, n_genes = 4_000, 2_000
    flat = np.full((1, n_genes), 1 / n_genes, np.float32)
    even = molecules.Profiles(flat, np.zeros(n, np.int64), np.full(n_genes, -1), np.empty((n, 0), np.float32))
    keys = molecules.keys(np.arange(n), 0)
    drawn = molecules.draw(np.full(n, 20.0), np.ones(n), even, keys, np.arange(n_genes)).toarray()
    for totals, n_trials in ((drawn.sum(axis=0), n), (drawn.sum(axis=1), n_genes)):
        binomial = stats.binom(n_trials, 0.01)
        assert (totals.mean(), totals.std()) == pytest.approx((binomial.mean(), binomial.std()), rel=0.05)
    for together in (drawn[1:] * drawn[:-1], drawn[:, 1:] * drawn[:, :-1], drawn[1:, 1:] * drawn[:-1, :-1]):
        assert together.mean() == pytest.approx(1e-4, rel=0.15)
