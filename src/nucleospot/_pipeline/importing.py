"""Turn a Space Ranger folder into a store, and say what it holds."""

from collections.abc import Mapping
from typing import Any

from nucleospot import _keys
from nucleospot._pipeline.summary import as_text
from nucleospot._slide.transforms import raster_size
from nucleospot._store.location import StoreLike, locate, shown
from nucleospot._store.writing import new_store
from nucleospot._tiling.progress import graph_progress
from nucleospot.io._from_arrays import IMAGE, TABLE
from nucleospot.io._space_ranger import from_space_ranger


def import_space_ranger(
    folder: StoreLike, out: StoreLike, *, storage_options: Mapping[str, Any] | None = None, **options: Any
) -> str:
    target = locate(out, storage_options)
    with new_store(target) as scratch:
        sdata = from_space_ranger(folder, storage_options=storage_options, **options)
        with graph_progress("Writing the image"):
            sdata.write(scratch)
    (n_spots, n_genes), saved = sdata[TABLE].shape, sdata.attrs[_keys.RECORD]
    image = "no scan, so a run gives proportions but no cells. Add it with --image."
    if IMAGE in sdata:
        image = "{:,} x {:,} px".format(*raster_size(sdata[IMAGE]))
    return as_text(
        [
            ("Table", f"{n_spots:,} spots of {saved[_keys.SPOT_DIAMETER]:g} µm x {n_genes:,} genes"),
            ("Pixel size", f"{saved[_keys.MICRONS_PER_PIXEL]:.3g} µm at full resolution"),
            ("Image", image),
            ("Store", shown(target)),
        ]
    )
