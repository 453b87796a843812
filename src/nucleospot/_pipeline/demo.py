"""Make a slide with known truth, run on it, and say how close the run came."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from spatialdata import SpatialData

from nucleospot import _keys, datasets, get, metrics
from nucleospot._core.polygons import centroids
from nucleospot._pipeline.runner import run_lazily
from nucleospot._pipeline.summary import as_text
from nucleospot._store.location import StoreLike, locate, shown
from nucleospot._store.writing import new_store
from nucleospot.datasets._slide import REFERENCE, TRUE_CELLS

_REFERENCE_FILE = "reference.h5ad"
_MATCH_PIXELS = 6  # 3 µm


def demo(store: StoreLike, *, seed: int = 0, storage_options: Mapping[str, Any] | None = None) -> None:
    with new_store(locate(store, storage_options)) as folder:
        slide = datasets.slide(rng=seed)
        reference = slide.tables.pop(REFERENCE)
        slide.write(folder)
        reference.write_h5ad(f"{folder}/{_REFERENCE_FILE}")
    options = {"cell_type_key": _keys.CELL_TYPE, "model": "bundled"}
    found = score(run_lazily(store, reference, options, storage_options=storage_options))
    lines = [
        (
            "Nuclei",
            f"{found['recall']:.1%} found, at {found['precision']:.1%} precision",
        ),
        ("Proportions", f"root mean square error {found['rmse']:.3f}"),
        ("Types", f"{found['inside']:.1%} right inside spots, {found['between']:.1%} between them"),
    ]
    print(f"\nAgainst the known truth:\n{as_text(lines)}")
    saved = f"{shown(store).rstrip('/')}/{_REFERENCE_FILE}"
    print(f"\nThe reference is {saved}, with the types in 'cell_type'.")


def score(sdata: SpatialData) -> dict[str, float]:
    truth, cells = sdata[TRUE_CELLS], sdata[_keys.CELL_TABLE]
    true_centres, true_types = centroids(truth), truth[_keys.CELL_TYPE].to_numpy(str)
    distances, nearest = KDTree(true_centres).query(cells.obsm[_keys.SPATIAL])
    closest = KDTree(cells.obsm[_keys.SPATIAL]).query(true_centres)[1]
    matched = (distances <= _MATCH_PIXELS) & (closest[nearest] == np.arange(cells.n_obs))
    right = cells.obs[_keys.CELL_TYPE].to_numpy(str) == true_types[nearest]
    measured = (cells.obs[_keys.ORIGIN] == _keys.MEASURED).to_numpy()

    estimated, spots = get.proportions(sdata), sdata["spots"]
    distances, nearest = KDTree(centroids(spots)).query(true_centres)
    inside = distances <= spots["radius"].iloc[0]
    shares = pd.crosstab(estimated.index[nearest[inside]], true_types[inside], normalize="index")
    shares = shares.reindex(columns=estimated.columns, fill_value=0)
    return {
        "recall": matched.sum() / len(truth),
        "precision": matched.mean(),
        "rmse": metrics.rmse(estimated.loc[shares.index], shares),
        "inside": right[matched & measured].mean(),
        "between": right[matched & ~measured].mean(),
    }
