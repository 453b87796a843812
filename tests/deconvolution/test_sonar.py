import runpy
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from scipy import optimize, stats

import nucleospot as ns
from nucleospot._core.deconvolution import sonar, sonar_clusters
from nucleospot._core.deconvolution.sonar_solver import _log, fit_spot

pytestmark = pytest.mark.filterwarnings("ignore::nucleospot.NucleospotWarning")

CELLS = ns.datasets.reference(n_types=5, n_genes=200, n_cells=1000)
REFERENCE = CELLS[1::2].copy()


def simulate(depth=None, **layout):
    composition = ns.datasets.pattern(CELLS.obs["cell_type"], shape=(8, 24), **layout)
    return ns.datasets.simulate_spots(CELLS[::2], composition, depth=depth, equal_cells=True)


def fit(spots, reference=REFERENCE, **options):
    result = ns.tl.deconvolve(
        spots, reference, cell_type_key="cell_type", method="sonar", inplace=False, **options
    )
    return ns.get.proportions(result)


def error(spots, where=slice(None), **options):
    return ns.metrics.rmse(fit(spots, **options)[where], spots.obsm["truth"][where])


@pytest.mark.parametrize("seed", range(4))
def test_the_solver_equals_scipys_maximum(seed):
    rng = np.random.default_rng(seed)
    design = np.vstack([np.ones(40), rng.dirichlet(np.full(40, 0.5), 4)])
    totals, weights = np.array([900.0, 300, 2000]), np.array([1, 0.5, 0.1])
    counts = 1.0 * rng.poisson(
        totals[:, None] * ([1e-3, 0.6, 0.3, 0.1, 0] @ design) * rng.gamma(4, 1 / 4, (3, 40))
    )

    def loss(point):
        mean, shape = totals[:, None] * (point[1:] @ design), np.exp(point[0])
        return -weights @ stats.nbinom.logpmf(counts, shape, shape / (shape + mean)).sum(axis=1)

    bounds = [(-5, 10)] + [(1e-9, 5)] * 5
    best = optimize.minimize(loss, [1, 1e-3, 0.2, 0.2, 0.2, 0.2], bounds=bounds, method="SLSQP", tol=1e-12)
    np.testing.assert_allclose(fit_spot(counts, totals, weights, design, None), best.x[1:], atol=1e-3)


def test_the_kernel_is_bisquare_within_each_section():
    positions = np.array([[0, 0], [10, 0], [21, 0], [40, 0], [30, 0], [np.nan, 0], [0, 0], [300, 0]])
    rows, kernel = sonar.spatial_kernel(positions, np.array([0, 0, 0, 0, 0, 0, 1, 1]), 1.2)
    assert rows.tolist() == [[1, -1], [0, 2], [4, 1], [4, -1], [2, 3], [-1, -1], [7, -1], [6, -1]]
    np.testing.assert_allclose(kernel[1], (1 - (np.array([10, 11]) / 12) ** 2) ** 2)
    assert kernel[6, 0] == pytest.approx(kernel[1, 0])


def test_platform_effects_are_removed():
    rng = np.random.default_rng(0)
    signatures, effects = rng.dirichlet(np.full(400, 0.5), 3), rng.lognormal(0, 0.5, 400)
    corrected = sonar.correct_platform(signatures, [0.6, 0.3, 0.1] @ signatures * effects)
    assert np.log(corrected[0] / signatures[0] / effects).std() < 0.08


def test_sharp_borders_are_kept():
    spots = simulate()
    border = spots.obs["border"].to_numpy()
    assert error(spots, border) < 0.75 * error(spots, border, neighbours="fixed")


def test_it_beats_the_fixed_kernel_on_a_smooth_pattern():
    spots = simulate(transition="gradient")
    assert error(spots) < error(spots, neighbours="fixed")


def test_neighbours_help_shallow_spots_on_a_smooth_pattern():
    spots = simulate(depth=150, transition="gradient")
    assert error(spots, rho=5) < 0.98 * error(spots, neighbours="none")


def test_clusters_keep_a_border_where_elastic_weights_are_off(monkeypatch):
    monkeypatch.setattr(sonar_clusters, "_SAMPLE_SPOTS", 120)
    spots = simulate(sparse_cells=0)
    border = spots.obs["border"].to_numpy()
    assert error(spots, border, rho=0) < 0.5 * error(spots, border, neighbours="fixed")


def test_top_n_keeps_the_leading_types():
    spots = simulate(dominant_ratios=(1, 1))[:60].copy()
    whole, top = fit(spots), fit(spots, top_n=2)
    assert (whole > 0).sum(axis=1).max() > 2
    assert not ((top > 0) & (whole.rank(axis=1, ascending=False) > 2)).any(axis=None)
    np.testing.assert_allclose(top.sum(axis=1), 1, rtol=1e-6)


def test_order_and_batch_size_do_not_matter(monkeypatch):
    spots = simulate(depth=300)
    expected = fit(spots, rho=2)
    monkeypatch.setattr(sonar, "_BATCH_SPOTS", 50)
    shuffled = spots[np.random.default_rng(0).permutation(spots.n_obs)].copy()[:, ::-1].copy()
    np.testing.assert_allclose(fit(shuffled, rho=2).loc[expected.index], expected, atol=1e-4)


def test_without_positions_it_has_no_neighbours():
    spots = simulate(depth=300)[:40].copy()
    expected = fit(spots, neighbours="none")
    del spots.obsm["spatial"]
    np.testing.assert_allclose(fit(spots, rho=0), expected)


def test_empty_single_and_nearly_empty_spots():
    spots = simulate(depth=8)[:48].copy()
    spots.X = spots.X.toarray() * (np.arange(48) != 5)[:, None]
    result = ns.tl.deconvolve(spots, REFERENCE, cell_type_key="cell_type", method="sonar", inplace=False)
    has_counts = spots[:, result.uns["signature_genes"]].X.any(axis=1)
    assert not has_counts[5]
    np.testing.assert_allclose(result.X.sum(axis=1), np.where(has_counts, 1, np.nan), rtol=1e-6)
    assert fit(simulate()[:1].copy()).to_numpy().sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "option", [{"neighbours": False}, {"top_n": 0}, {"bandwidth": 500}, {"min_log_fold": 30}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ns.NucleospotError, match=next(iter(option))):
        fit(simulate(), **option)


def test_the_published_solution_is_reproduced(shared_data):
    papers = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "papers.py"))
    core = papers["SonarCore"](shared_data / "sonar_core")
    ours = core.solve()
    differ = np.flatnonzero(np.abs(ours - core.published).max(axis=1) >= 1e-3)
    assert len(differ) <= 0.06 * len(ours)
    assert core.likelihood_gains(ours, differ).min() > 0


def test_the_heart_from_raw_counts(shared_data):
    spots = ad.read_h5ad(shared_data / "cases" / "heart" / "spots.h5ad")
    published = spots.obsm["published_SONAR"].dropna()
    ours = fit(spots, shared_data / "cases" / "heart" / "reference.h5ad").loc[published.index]
    truth = spots.obsm["truth"].loc[published.index]
    assert ns.metrics.rmse(ours, truth) <= 1.05 * ns.metrics.rmse(published, truth)


def test_the_vectorised_logarithm_equals_numpys():
    values = np.exp(np.random.default_rng(0).uniform(-60, 60, 2_000))
    np.testing.assert_allclose([_log(value, value - 1) for value in values], np.log(values), rtol=1e-14)
    np.testing.assert_allclose([_log(1 + value, value) for value in values], np.log1p(values), rtol=1e-14)
