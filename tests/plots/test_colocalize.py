import warnings

import numpy as np
import pytest
from anndata import AnnData
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

import nucleospot as ns
from nucleospot._core import colocalization


def result(shares, positions, sections):
    """A table like spot_proportions."""
    table = AnnData(shares.astype(np.float32), obsm={"spatial": positions})
    table.var["label"] = list("abcd")
    table.varm["signatures"] = np.ones((4, 1))
    table.obs["section"] = sections
    return table


def loco_twin(shares, positions, bandwidth):
    distances = cdist(positions, positions)
    reach = bandwidth * np.nanmedian(np.sort(distances, axis=1)[:, 1])
    known = ~np.isnan(shares).any(axis=1)
    scores = np.full(len(shares), np.nan)
    for spot in np.flatnonzero(known):
        near = known & (distances[spot] <= reach)
        if near.sum() >= 3:
            with warnings.catch_warnings(action="ignore"):
                scores[spot] = spearmanr(*shares[near].T).statistic
    return scores


@pytest.mark.parametrize("bandwidth", [1.2, 2.5])
@pytest.mark.parametrize("layout", ["grid", "scattered"])
def test_scores_match_scipy(layout, bandwidth, monkeypatch):
    monkeypatch.setattr(colocalization, "_NEIGHBOURS_PER_BLOCK", 100)
    rng = np.random.default_rng(0)
    grid = np.tile(np.mgrid[:7, :6].reshape(2, -1).T, (2, 1)) * 100.0
    positions = grid if layout == "grid" else rng.uniform(0, 600, grid.shape)
    sections = np.repeat(["one", "two"], 42)  # they overlap, and must not mix
    shares = rng.dirichlet([0.3] * 4, 84).round(1)  # many ties
    shares[[5, 50]], positions[9] = np.nan, np.nan
    found = ns.tl.colocalize(result(shares, positions, sections), bandwidth=bandwidth)

    np.testing.assert_allclose(found.overall, spearmanr(np.delete(shares, [5, 50], 0)).statistic, atol=1e-6)
    assert found.local.shape == (84, 6)
    expected = [
        loco_twin(shares[rows][:, [1, 3]], positions[rows], bandwidth) for rows in np.split(np.arange(84), 2)
    ]
    assert np.isfinite(expected).sum() > 10
    np.testing.assert_allclose(found.local["b", "d"], np.concatenate(expected), atol=1e-6)


def test_a_store_and_its_table_agree(finished):
    pair = [("Fibroblast", "T cell")]
    whole, alone = (ns.tl.colocalize(data, pair) for data in (finished, finished["spot_proportions"]))
    assert whole.local.equals(alone.local)
    assert whole.local.index.equals(finished["table"].obs_names)
    assert whole.local.notna().any(axis=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pairs": [("Fibroblast", "Neuron")]}, "no type 'Neuron'. There are .*'Fibroblast'"),
        ({"pairs": ("Fibroblast", "T cell")}, "list of pairs"),
        ({"bandwidth": 150}, "not micrometres"),
        ({"key_added": "other"}, "Run ns.tl.deconvolve"),
    ],
)
def test_bad_requests_say_what_to_do(finished, options, message):
    with pytest.raises(ns.NucleospotError, match=message):
        ns.tl.colocalize(finished, **options)


def test_without_positions_there_are_only_overall_correlations():
    table = result(np.random.default_rng(0).dirichlet([1] * 4, 9), np.full((9, 2), np.nan), "one")
    with pytest.raises(ns.NucleospotError, match=r"pairs=\[\]"):
        ns.tl.colocalize(table)
    np.testing.assert_allclose(np.diag(ns.tl.colocalize(table, []).overall), 1, atol=1e-6)
