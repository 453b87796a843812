import threading
import time

import pytest
from distributed import Client
from results import assert_same_results, files_of
from servers import cluster, free_port
from spatialdata import read_zarr
from threadpoolctl import threadpool_info

import nucleospot as ns
from nucleospot._tiling.execute import map_tasks


@pytest.fixture(scope="module")
def two_workers(s3_options):
    with cluster(2) as started:
        yield started


def tasks_done(address):
    with Client(address, set_as_default=False) as client:
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_a_cluster_on_s3_gives_the_result_of_threads_on_disk(
    two_workers, bucket, pristine_store, run_options, finished
):
    address, _ = two_workers
    url, before = bucket.put(pristine_store), tasks_done(address)
    ns.run(url, scheduler=address, storage_options=bucket.options, tile_size=256, **run_options)
    assert tasks_done(address) - before >= 16
    assert_same_results(read_zarr(bucket.get(url)), finished)


def test_an_active_client_is_used_and_a_lost_worker_is_survived(two_workers, store, run_options, finished):
    address, workers = two_workers
    before = tasks_done(address)

    def kill_in_mid_run():
        deadline = time.monotonic() + 120
        while tasks_done(address) < before + 30 and time.monotonic() < deadline:
            time.sleep(0.02)
        workers[0].kill()

    killer = threading.Thread(target=kill_in_mid_run)
    with Client(address):
        killer.start()
        ns.run(store, tile_size=128, **run_options)
        assert workers[0].poll() is not None
    killer.join()
    assert_same_results(read_zarr(store), finished)


def test_an_unreachable_scheduler_is_an_early_error(store, pristine_store, run_options, monkeypatch):
    monkeypatch.setattr("nucleospot._tiling.execute._CONNECT_SECONDS", 0.5)
    with pytest.raises(ns.NucleospotError, match="No Dask scheduler answers"):
        ns.run(store, scheduler=f"tcp://127.0.0.1:{free_port()}", **run_options)
    assert files_of(store) == files_of(pristine_store)


def test_a_cluster_without_workers_does_not_hang(monkeypatch):
    monkeypatch.setattr("nucleospot._tiling.execute.NO_WORKER_SECONDS", 0.5)
    with cluster(0) as (address, _), Client(address), pytest.raises(ns.NucleospotError, match="no worker"):
        map_tasks(abs, [1], "Waiting")


def test_a_method_runs_on_one_thread_of_each_worker(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    cells = ns.datasets.reference(n_types=3, n_genes=60, n_cells=90)
    spots = ns.datasets.simulate_spots(cells, ns.datasets.pattern(cells.obs["cell_type"], shape=(3, 6)))
    with cluster(1) as (address, _), Client(address) as client:
        ns.tl.deconvolve(spots, cells, cell_type_key="cell_type", method="spotiphy")
        (pools,) = client.run(threadpool_info).values()
    assert {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"} == {1}
