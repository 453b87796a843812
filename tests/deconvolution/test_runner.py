"""What every deconvolution method shares: inputs, order, storage and refusals."""

import json

import anndata as ad
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, spatial

import nucleospot as ns
from nucleospot._core.deconvolution import adaptive
from nucleospot._core.deconvolution.neighbours import nearest_neighbours
from nucleospot._slide import matrix
from nucleospot.tl._deconvolve_plan import DeconvolutionOptions, plan_deconvolution


@pytest.fixture(scope="module")
def reference():
    return ns.datasets.reference(n_types=4, n_genes=700, n_cells=400)


@pytest.fixture(scope="module")
def slide(reference):
    layout = ns.datasets.pattern(reference.obs["cell_type"], shape=(8, 12), sparse_cells=1)
    return ns.datasets.simulate_spots(reference, layout, depth=800, batch_effect=0.3)


@pytest.fixture
def spots(slide):
    return slide.copy()


@pytest.fixture(scope="module")
def expected(slide, reference):
    return solve(slide, reference)


def run(data, reference, **options):
    return ns.tl.deconvolve(data, reference, cell_type_key="cell_type", **options)


def solve(data, reference, **options):
    return ns.get.proportions(run(data, reference, inplace=False, **options))


@pytest.mark.parametrize("form", ["dense", "csc", "float64", "dask", "backed", "layer"])
def test_every_kind_of_matrix_gives_the_same_result(form, spots, reference, expected, tmp_path):
    if form == "backed":
        spots.write_h5ad(tmp_path / "spots.h5ad")
        spots = ad.read_h5ad(tmp_path / "spots.h5ad", backed="r")
    elif form == "layer":
        spots.layers["counts"], spots.X = spots.X, spots.X.log1p()
    else:
        dense = spots.X.toarray()
        forms = {"csc": spots.X.tocsc(), "float64": spots.X.astype(float), "dask": da.from_array(dense, 40)}
        spots.X = forms.get(form, dense)
    pd.testing.assert_frame_equal(solve(spots, reference), expected, atol=1e-5, check_index_type=False)


@pytest.mark.parametrize("many_bins", [20_000, 0], ids=["full", "shallow"])
def test_order_batches_and_threads_change_nothing(spots, reference, many_bins, monkeypatch):
    monkeypatch.setattr(adaptive, "_MANY_BINS", many_bins)
    monkeypatch.setattr(adaptive, "_SHALLOW_COUNTS", np.inf)
    monkeypatch.setattr(adaptive, "_CALIBRATION_SPOTS", 40)
    monkeypatch.setattr(adaptive, "_SAMPLED_SPOTS", 60)
    with dask.config.set(scheduler="synchronous"):
        before = solve(spots, reference)
    rng = np.random.default_rng(0)
    spots, reference = (
        each[rng.permutation(each.n_obs), rng.permutation(each.n_vars)].copy() for each in (spots, reference)
    )
    labels = reference.obs["cell_type"]
    reference.obs["cell_type"] = labels.cat.reorder_categories(labels.cat.categories[::-1])
    monkeypatch.setattr(adaptive, "_BATCH", 7)
    monkeypatch.setattr(adaptive, "_SHALLOW_BATCH", 7)
    monkeypatch.setattr(matrix, "BLOCK_VALUES", 9000)
    with dask.config.set(num_workers=3):
        after = solve(spots, reference)
    assert after.index.equals(spots.obs_names)
    np.testing.assert_allclose(after.loc[before.index, before.columns], before, atol=2e-5)


def test_the_names_of_genes_change_nothing(spots, reference, expected):
    cells = reference.copy()
    spots.var_names = cells.var_names = [f"g{n}" for n in np.random.default_rng(0).permutation(spots.n_vars)]
    np.testing.assert_allclose(solve(spots, cells), expected, atol=2e-5)


def test_a_cluster_gives_the_same_result(spots, reference, expected):
    from distributed import Client

    with Client(processes=False, n_workers=2, threads_per_worker=1, dashboard_address=None):
        pd.testing.assert_frame_equal(solve(spots, reference), expected, atol=1e-6)


def test_repeated_genes_are_summed(spots, reference, expected):
    half = spots.X.toarray()[:, :50] // 2
    counts = np.hstack([spots.X.toarray(), half])
    counts[:, :50] -= half
    with pytest.warns(UserWarning, match="not unique"):
        split = ad.AnnData(counts, spots.obs, pd.concat([spots.var, spots.var[:50]]), obsm=dict(spots.obsm))
    np.testing.assert_allclose(solve(split, reference), expected, atol=1e-5)


@pytest.mark.parametrize("method", ["adaptive", "sonar"])
def test_an_empty_spot_keeps_its_row_and_gets_nothing(method, spots, reference):
    counts = spots.X.toarray()
    counts[[0, 40]] = 0
    spots.X = counts
    spots.obsm["spatial"][3] = np.nan
    result = run(spots, reference, method=method, inplace=False)
    assert result.obs_names.equals(spots.obs_names)
    empty = (result.obs["status"] == "no_counts").to_numpy()
    assert np.flatnonzero(empty).tolist() == [0, 40]
    assert all(np.isnan(values[empty]).all() for values in (result.X, *result.layers.values()))
    np.testing.assert_allclose(result.X[~empty].sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(result.layers["rna_share"][~empty].sum(axis=1), 1, atol=1e-5)


def test_empty_spots_do_not_change_the_others(spots, reference, expected):
    glass = spots[:30].copy()
    glass.X, glass.obs_names = glass.X * 0, glass.obs_names + " glass"
    glass.obsm["spatial"] += 50
    np.testing.assert_allclose(
        solve(ad.concat([spots, glass]), reference)[: spots.n_obs], expected, atol=1e-5
    )


@pytest.mark.parametrize(
    "labels", [["a/b", "a_b", "A_b", "_index"], [30, 1, 2, 10], ["é <b>", "..", "x y", "7"]]
)
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_labels_come_back_as_given_after_saving(labels, suffix, spots, reference, expected, tmp_path):
    names, reference = dict(zip(expected.columns, labels, strict=True)), reference.copy()
    reference.obs["cell_type"] = [names[label] for label in reference.obs["cell_type"]]
    run(spots, reference)
    getattr(spots, f"write_{suffix}")(tmp_path / f"spots.{suffix}")
    shares = ns.get.proportions(getattr(ad, f"read_{suffix}")(tmp_path / f"spots.{suffix}")[::2])
    assert shares.columns.tolist() == sorted(labels)
    np.testing.assert_allclose(shares[labels], expected[::2], atol=0.01)


def test_the_callers_data_is_only_added_to(spots, slide, reference):
    cells = reference.copy()
    run(spots, cells, inplace=False)
    assert (set(spots.obsm), set(spots.uns)) == (set(slide.obsm), set(slide.uns))
    run(spots, cells)
    for after, before in ((spots, slide), (cells, reference)):
        assert (after.X != before.X).nnz == 0
        pd.testing.assert_frame_equal(after.obs, before.obs)
        pd.testing.assert_frame_equal(after.var, before.var)
    assert {"proportions", "proportions_uncertainty"} <= set(spots.obsm)
    run(spots, cells, method="sonar")
    assert "proportions_uncertainty" not in spots.obsm


def test_the_users_own_proportions_are_kept(spots, reference, expected):
    spots.obsm["proportions"] = own = np.ones((spots.n_obs, 2))
    with pytest.raises(ns.NucleospotError, match="key_added"):
        run(spots, reference)
    with pytest.raises(ns.NucleospotError, match="deconvolve first"):
        ns.get.proportions(spots)
    run(spots, reference, key_added="ns")
    assert spots.obsm["proportions"] is own
    pd.testing.assert_frame_equal(ns.get.proportions(spots, key_added="ns"), expected)


def test_a_spatialdata_gains_a_recorded_table(spots, reference, expected, tmp_path):
    sdata = ns.io.from_arrays(spots, spot_diameter=55, microns_per_pixel=1)
    plan = plan_deconvolution(sdata, reference, DeconvolutionOptions("cell_type"))
    assert "spot_proportions" not in sdata
    plan.execute()
    sdata.write(tmp_path / "slide.zarr")
    saved = ns.io.read(tmp_path / "slide.zarr")
    np.testing.assert_allclose(ns.get.proportions(saved), expected, atol=1e-5)
    table = saved["spot_proportions"]
    assert table.varm["signatures"].shape == (4, len(table.uns["signature_genes"]))
    assert json.loads(table.uns["nucleospot"])["parameters"]["n_shared_genes"] == 700
    assert (
        plan_deconvolution(saved, reference, DeconvolutionOptions("cell_type")).record.inputs
        == plan.record.inputs
    )
    with pytest.raises(ns.NucleospotError, match="rna_share"):
        ns.get.proportions(saved, layer="rna")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "rctd"}, "'adaptive', 'spotiphy', 'sonar'"),
        ({"rho": 3}, "no option 'rho'"),
        ({"method": "sonar", "bandwith": 3}, "'bandwidth'"),
        ({"table_key": "table"}, "Leave it out"),
        ({"key_added": "a/b"}, "only letters"),
        ({"rng": "seed"}, "whole number"),
    ],
)
def test_bad_options_are_refused_by_the_plan(options, message, spots, reference):
    with pytest.raises(ns.NucleospotError, match=message):
        ns.tl.deconvolve(spots, reference, cell_type_key="cell_type", **options)


def test_references_and_slides_that_cannot_serve(spots, reference):
    one_type = reference[reference.obs["cell_type"] == reference.obs["cell_type"].iloc[0]]
    blank = ad.AnnData(sparse.csr_matrix(reference.shape, dtype=np.int32), reference.obs, reference.var)
    for cells, message in ((one_type, "at least two"), (reference[:, :5], "too few"), (blank, "counts")):
        with pytest.raises(ns.NucleospotError, match=message):
            run(spots, cells)
    spots.X = spots.X * 0
    with pytest.raises(ns.NucleospotError, match="counts"):
        run(spots, reference)


def test_nearest_neighbours_match_all_pairs():
    rng = np.random.default_rng(0)
    positions, sections = rng.random((60, 2)), np.repeat([0, 1, 2], [30, 27, 3])
    positions[4] = np.nan
    rows, distances = nearest_neighbours(positions, sections, 4)
    pairs = spatial.distance.cdist(positions, positions)
    pairs[np.isnan(pairs) | (sections[:, None] != sections) | np.eye(60, dtype=bool)] = np.inf
    np.testing.assert_allclose(distances, np.sort(pairs)[:, :4])
    np.testing.assert_array_equal(rows, np.where(np.isfinite(distances), np.argsort(pairs)[:, :4], -1))
