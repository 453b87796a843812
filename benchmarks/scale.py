"""Time and memory of whole runs on large slides, on a cluster and on S3.

    python benchmarks/scale.py [visium] [cells] [bins] [gigapixel] [workers] [s3] [--keep FOLDER]

Each run is a process of its own, timed from the command to the written store. Compile first, with
'nucleospot demo'. The slides are simulated; --keep saves making them again. Linux only.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import s3fs
from large_slides import TILE, reference, write_slide
from measuring import run, show_command

import nucleospot as ns

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from servers import cluster, s3_server

CELL_STEPS = """
import sys, time, nucleospot as ns, nucleospot.tl._impute
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) / 976_562
sdata, reference = ns.io.read(sys.argv[1]), {"reference": sys.argv[2], "cell_type_key": "cell_type"}
ns.im.segment_nuclei(sdata, nuclei_key="nuclei")
ns.tl.deconvolve(sdata, **reference)
steps = (ns.tl.count_cells, ns.tl.assign_cell_types, ns.tl.decompose, ns.tl.impute)
for step in (*steps, ns.im.expand_nuclei, ns.io.write):
    start = time.perf_counter()
    step(sdata, **(reference if step is ns.tl.decompose else {}))
    print(f"  {step.__name__:<56}{time.perf_counter() - start:7.1f} s{peak():19.2f} GB so far", flush=True)
"""
READ_WHOLE = """
import sys, spatialdata
table = spatialdata.read_zarr(sys.argv[1])["cell_table"]
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) / 976_562
print(f"  {f'read_zarr: {table.n_obs:,} cells, {table.X.nnz:,} values':<56}{peak:28.2f} GB")
"""


def slide(folder, name, n_types, n_genes, **layout):
    """A fresh copy of a slide, which is made on first use; and its reference."""
    original, cells, copy = folder / f"{name}.zarr", folder / f"{name}.h5ad", folder / f"{name}-run.zarr"
    if not cells.exists():
        made = reference(n_types, n_genes)
        shutil.rmtree(original, ignore_errors=True)
        write_slide(original, made, **layout)
        made.write_h5ad(cells)
    shutil.rmtree(copy, ignore_errors=True)
    return shutil.copytree(original, copy, copy_function=link_chunks), cells


def link_chunks(source, target):
    return Path(target).hardlink_to(source) if "/c/" in source else shutil.copy(source, target)


def whole_run(label, store, cells, *options):
    summary = show_command(label, *run(store, cells, *options))
    print(*(f"  {line}" for line in summary.splitlines() if line.startswith("Cells")), sep="\n")


def visium_slide(folder):
    return slide(folder, "visium", 25, 18_000, shape=(71, 71), depth=10_000, side=15 * TILE, n_nuclei=50_000)


def visium(folder):
    store, cells = visium_slide(folder)
    whole_run("5,041 spots, 18,000 genes, 236 megapixels", store, cells)
    show_command("the same again, with nothing changed", *run(store, cells))
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"NUMBA_CACHE_DIR": empty}
        show_command("as the first run after installing", *run(*visium_slide(folder)), env=environment)


def cells(folder):
    store, reference_file = slide(
        folder, "cells", 27, 20_000, shape=(71, 71), depth=10_000, n_nuclei=50_000, hexagonal=True
    )
    print("50,000 nuclei, 5,041 spots of 10,000 counts, 20,000 genes, 27 types", flush=True)
    for code in (CELL_STEPS, READ_WHOLE):
        subprocess.run([sys.executable, "-W", "ignore", "-c", code, store, reference_file], check=True)


def bins(folder):
    for rows in (100, 1000):
        store, cells = slide(
            folder, f"bins{rows}", 25, 18_000, shape=(rows, 1000), depth=250, pitch=8, diameter=8
        )
        show_command(f"{rows * 1000:,} bins of 250 counts, 18,000 genes, 25 types", *run(store, cells))


def image_slide(folder, tiles):
    side, n_nuclei = tiles * TILE, 520 * tiles**2
    return slide(
        folder,
        f"image{tiles}",
        25,
        18_000,
        shape=(side // 200,) * 2,
        depth=2_400,
        side=side,
        n_nuclei=n_nuclei,
    )


def gigapixel(folder):
    for tiles in (10, 31):
        whole_run(
            f"{(tiles * TILE) ** 2 / 1e6:,.0f} megapixels, cells of 500 counts", *image_slide(folder, tiles)
        )


def workers(folder):
    from distributed import Client

    store, _ = image_slide(folder, 10)
    warm_up = ns.datasets.slide(size=400)
    for n_workers in (1, 2):
        with cluster(n_workers) as (address, _), Client(address):
            ns.im.segment_nuclei(warm_up, model="bundled", tile_size=128)
            sdata, start = ns.io.read(store), time.perf_counter()
            ns.im.segment_nuclei(sdata, model="bundled")
            label = f"segment 105 megapixels on {n_workers} single-threaded workers"
            print(f"{label:<58}{time.perf_counter() - start:7.1f} s")


def s3(folder):
    requests, call, latency = Counter(), s3fs.S3FileSystem._call_s3, 0.0

    async def delayed(self, method, *arguments, **keywords):
        requests[method] += 1
        await asyncio.sleep(latency)
        return await call(self, method, *arguments, **keywords)

    def timed(label, store, **options):
        requests.clear()
        start = time.perf_counter()
        ns.run(store, cells, cell_type_key="cell_type", model="bundled", verbose=False, **options)
        print(
            f"{label:<58}{time.perf_counter() - start:7.1f} s{requests.total():7,} requests {dict(requests)}",
            flush=True,
        )

    demo, store = ns.datasets.slide(), folder / "small.zarr"
    cells = demo.tables.pop("reference")
    shutil.rmtree(store, ignore_errors=True)
    ns.run(ns.datasets.slide(size=400), cells, cell_type_key="cell_type", model="bundled", verbose=False)
    demo.write(store)
    s3fs.S3FileSystem._call_s3 = delayed
    with s3_server() as options:
        for latency in (0.0, 0.03):
            url = f"s3://slides/{latency}.zarr"
            s3fs.S3FileSystem(**options).put(str(store), url, recursive=True)
            timed(
                f"the demo slide on S3, with {latency * 1000:.0f} ms added to each request",
                url,
                storage_options=options,
            )
        timed("the same again, with nothing changed", url, storage_options=options)
    timed("the demo slide on disk", store)


def main():
    parts = {part.__name__: part for part in (visium, cells, bins, gigapixel, workers, s3)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for name in arguments.parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
