import json
import subprocess
import sys

import numpy as np
import pytest
import s3fs
from click.testing import CliRunner
from results import assert_elements_unchanged, assert_same_element, assert_same_results, files_of, names_in
from servers import SECRET
from spatialdata import read_zarr
from spatialdata.datasets import blobs
from spatialdata.transformations import Scale, get_transformation, set_transformation

import nucleospot as ns
from nucleospot.cli import main


def test_a_run_on_s3_gives_the_local_result(
    bucket, pristine_store, run_options, finished, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    url = bucket.put(pristine_store)
    bucket.system.put(str(run_options["reference"]), "slides/reference.h5ad")
    options = run_options | {"reference": "s3://slides/reference.h5ad", "storage_options": bucket.options}
    assert_same_results(ns.run(url, **options), finished)
    assert not list(tmp_path.iterdir())
    copy = bucket.get(url)
    assert_same_results(read_zarr(copy), finished)
    assert_elements_unchanged(copy, pristine_store)
    assert SECRET not in "".join(capsys.readouterr())
    assert not [
        name for name, content in files_of(copy).items() if b"dummy" in content or b"127.0.0.1" in content
    ]

    methods, call = [], s3fs.S3FileSystem._call_s3

    async def counted(self, method, *arguments, **keywords):
        methods.append(method)
        return await call(self, method, *arguments, **keywords)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    ns.run(url, **options)
    assert set(methods) <= {"get_object", "head_object", "list_objects_v2"}
    assert 0 < len(methods) < 400


def test_every_kind_of_element_is_read_as_spatialdata_reads_it(bucket, tmp_path):
    original = blobs(length=64, n_points=20)
    set_transformation(original["blobs_multiscale_image"], Scale([2, 3], ("x", "y")), "other")
    original.write(tmp_path / "blobs.zarr")
    local, remote = (
        read_zarr(tmp_path / "blobs.zarr"),
        ns.io.read(bucket.put(tmp_path / "blobs.zarr"), storage_options=bucket.options),
    )
    assert names_in(remote) == names_in(local)
    for _, name, element in local.gen_spatial_elements():
        assert get_transformation(remote[name], get_all=True) == get_transformation(element, get_all=True)
    assert remote["blobs_image"].equals(local["blobs_image"])
    np.testing.assert_array_equal(remote["blobs_points"].compute(), local["blobs_points"].compute())
    for name in ("blobs_multiscale_labels", "blobs_polygons", "table"):
        assert_same_element(remote[name], local[name])


def test_a_missing_bucket_is_named(s3_options, run_options):
    with pytest.raises(ns.NucleospotError, match=r"no store at s3://missing/slide\.zarr.*bucket"):
        ns.run("s3://missing/slide.zarr", storage_options=s3_options, **run_options)


def test_a_bucket_that_refuses_writes_fails_early_and_leaks_nothing(
    bucket, pristine_store, run_options, monkeypatch
):
    url, call = bucket.put(pristine_store), s3fs.S3FileSystem._call_s3

    async def refusing(self, method, *arguments, **keywords):
        if method == "put_object":
            raise PermissionError(f"Access denied for {SECRET}")
        return await call(self, method, *arguments, **keywords)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", refusing)
    monkeypatch.setattr("nucleospot._pipeline.runner._execute", lambda *_: pytest.fail("a step began"))
    with pytest.raises(ns.NucleospotError, match="Access denied") as raised:
        ns.run(url, storage_options=bucket.options, **run_options)
    assert SECRET not in str(raised.value)


def test_broken_storage_options_are_not_echoed():
    result = CliRunner().invoke(main, ["demo", "out.zarr", "--storage-options", f"{{'secret': '{SECRET}'}}"])
    assert (result.exit_code, SECRET in result.output) == (2, False)


def test_a_command_with_a_remote_h5ad_ends_cleanly(s3_options, pristine_store, run_options):
    s3fs.S3FileSystem(**s3_options).put(str(run_options["reference"]), "slides/cells.h5ad")
    arguments = [
        "run",
        pristine_store,
        "--reference",
        "s3://slides/cells.h5ad",
        "--model",
        "bundled",
        "--dry-run",
    ]
    arguments += ["--cell-type-key", "cell_type", "--storage-options", json.dumps(s3_options)]
    done = subprocess.run([sys.executable, "-m", "nucleospot", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (
        0,
        "The dry run found no problem, and wrote nothing.",
    )
