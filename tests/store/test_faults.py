"""Whatever stops a run, the store opens, the user's elements are intact, and the same command finishes."""

import shutil

import numpy as np
import pytest
from results import (
    RESULTS,
    assert_elements_unchanged,
    assert_same_element,
    assert_same_results,
    files_of,
    names_in,
)
from spatialdata import read_zarr
from victim import run_with_fault

import nucleospot as ns
from nucleospot._store.records import records_of

pytestmark = pytest.mark.filterwarnings("ignore:Object at", "ignore:The table is annotating")


@pytest.fixture(scope="module")
def earlier_store(pristine_store, run_options, tmp_path_factory):
    """A store with other results in every one of the six elements."""
    store = shutil.copytree(pristine_store, tmp_path_factory.mktemp("earlier") / "slide.zarr")
    ns.run(store, nuclei_key="true_cells", rng=1, **run_options)
    return store


def fault_points(changes, n):
    """Half of them before the journal is written, and half in the swap."""
    journal = next(number for number, target in enumerate(changes) if target.endswith("journal.json"))
    last = max(number for number, target in enumerate(changes) if target.endswith("journal.json"))
    rng = np.random.default_rng(len(changes))
    phases = ((journal, last + 1, n - n // 2), (0, journal, n // 2))
    return [
        int(low + (part + rng.random()) * (high - low) / k) for low, high, k in phases for part in range(k)
    ]


def assert_one_run_only(copy, old, new):
    sdata = read_zarr(copy)
    present = names_in(sdata) & RESULTS
    if {"cell_table", "spot_proportions"} & present:
        assert present >= RESULTS - {"cell_table", "spot_proportions"}
    old_runs = {record.run for record in records_of(old).values()}
    (is_old,) = {record.run in old_runs for record in records_of(sdata).values()} or {False}
    for name in present:
        assert_same_element(sdata[name], (old if is_old else new)[name])


@pytest.mark.parametrize(
    ("storage", "fault", "again", "quick", "full"),
    [
        ("disk", "SIGKILL", False, 1, 20),
        ("disk", "SIGKILL", True, 2, 20),
        ("disk", "SIGINT", True, 0, 4),
        ("disk", "full disk", True, 2, 6),
        ("s3", "SIGKILL", False, 0, 20),
        ("s3", "SIGKILL", True, 1, 20),
        ("s3", "failed request", True, 0, 6),
    ],
    indirect=["storage"],
)
def test_a_fault_loses_nothing(
    storage, fault, again, quick, full, pristine_store, earlier_store, run_options, finished, request
):
    n_faults = full if request.config.getoption("--all-faults") else quick
    if not n_faults:
        pytest.skip("runs with --all-faults")
    start = earlier_store if again else pristine_store
    options = {**run_options, "storage_options": storage.options, "overwrite": again}
    ending, changes = run_with_fault(storage.put(start), options)
    assert ending == "finished"
    expected = {"SIGKILL": "killed", "SIGINT": "interrupted"}.get(fault, "repeat the command")
    struck = 0
    for at in fault_points(changes, n_faults):
        url = storage.put(start)
        ending, _ = run_with_fault(url, options, fault, at)
        assert expected in ending or ending == "finished"  # a late fault may find nothing left to break
        struck += ending != "finished"
        copy = storage.get(url)
        assert_elements_unchanged(copy, pristine_store)
        assert_one_run_only(copy, ns.io.read(start), finished)
        ns.run(url, verbose=False, **options)
        copy = storage.get(url)
        assert_same_results(read_zarr(copy), finished)
        assert_elements_unchanged(copy, pristine_store)
        assert not [name for name in files_of(copy) if name.startswith(".nucleospot")]
    assert struck >= 0.7 * n_faults


def test_a_read_only_store_is_refused_before_any_change(store, run_options):
    ending, changes = run_with_fault(str(store), run_options, "read-only")
    store.chmod(0o755)
    assert "read-only" in ending
    assert changes == []


def test_an_interrupted_run_resumes_after_its_last_finished_step(store, run_options, finished, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("nucleospot._pipeline.runner._make_cells", interrupt)
        with pytest.raises(KeyboardInterrupt):
            ns.run(store, **run_options)
    assert not names_in(read_zarr(store)) & RESULTS
    for step in (
        "im._segment_plan.SegmentationPlan.execute",
        "tl._deconvolve_plan.DeconvolutionPlan.execute",
        "im.expand_nuclei",
    ):
        monkeypatch.setattr(f"nucleospot.{step}", lambda *_, **__: pytest.fail("a finished step ran again"))
    assert_same_results(ns.run(store, **run_options), finished)
    assert_same_results(read_zarr(store), finished)
