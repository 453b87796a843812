from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from nucleospot import _keys
from nucleospot._core.cells.appearance import fit_classifier, normal_scores
from nucleospot._core.cells.assignment import local_mixtures, match_proportions, optimal_types, random_types
from nucleospot._core.seed import Seed, seed_of
from nucleospot._errors import require_one_of
from nucleospot._store.records import Record, require_free
from nucleospot._tiling.threads import map_threads, single_threaded
from nucleospot.tl._cell_table import deliver_cell_table, new_cell_table, set_types
from nucleospot.tl._steps import Counted, find_counted

if TYPE_CHECKING:
    from spatialdata import SpatialData


def assign_cell_types(
    sdata: "SpatialData",
    *,
    method: Literal["optimal", "spotiphy"] = "optimal",
    appearance: bool = True,
    key_added: str | None = None,
    inplace: bool = True,
    rng: Seed = 0,
) -> AnnData | None:
    """Give each nucleus inside a spot one of the types that were counted there.

    Adds ``cell_table``, with a row for every nucleus. Those between spots stay ``"unassigned"`` until
    :func:`impute`, and ``X`` is empty until :func:`decompose`.

    Parameters
    ----------
    sdata
        After :func:`count_cells`.
    method
        ``"optimal"`` places the types by the surrounding spots and by what each nucleus looks like.
        ``"spotiphy"`` places them at random, as that paper does.
    appearance
        Learn each type's appearance from this slide. It counts only if it predicts held-out spots.
    key_added
        The prefix that the earlier steps were given.
    inplace
        If false, return the table and leave ``sdata`` as it is.
    rng
        The seed of ``"spotiphy"``.
    """
    require_one_of("method", method, ["optimal", "spotiphy"])
    slide, seed = find_counted(sdata, key_added), seed_of(rng)
    require_free(sdata, [_keys.element_name(_keys.CELL_TABLE, key_added)] if inplace else [])
    layout, spots_table = slide.layout, slide.deconvolved.spots.table
    measured, spots = layout.measured, layout.spots[layout.measured]
    table = new_cell_table(slide.nuclei, slide.deconvolved.var, slide.types)
    types, probabilities = np.full(table.n_obs, -1), table.obsm[_keys.TYPE_PROBABILITIES]
    if method == "spotiphy":
        probabilities[measured] = slide.shares[spots]
        types[measured] = random_types(spots, slide.cell_counts, np.random.default_rng(seed))
    else:
        prior, table.uns[_keys.TYPE_MODEL] = _learn_types(slide, appearance)
        probabilities[measured] = match_proportions(prior, spots, slide.shares)
        types[measured] = optimal_types(probabilities[measured], spots, slide.cell_counts)
    set_types(table, types, probabilities, layout.spots >= 0)
    codes, names = pd.factorize(spots_table.obs_names)
    spot_codes = np.where(layout.spots >= 0, codes[layout.table_rows], -1)
    table.obs[_keys.SPOT] = pd.Categorical.from_codes(spot_codes, names).remove_unused_categories()
    record = Record(
        "assign_cell_types",
        {"method": method, "appearance": appearance, "seed": seed},
        {"counted": slide.fingerprint()},
        parents=[slide.deconvolved.record.fingerprint, *slide.nuclei.parents],
    )
    return deliver_cell_table(sdata, table, record, key_added, inplace)


def _learn_types(slide: Counted, appearance: bool) -> tuple[np.ndarray, dict[str, Any]]:
    """What each measured cell is likely to be before its own spot is seen, and the model that says so."""
    from nucleospot._core.cells.gp import fit_kernel, gp_weights

    layout = slide.layout
    points, spots = layout.points[layout.measured], layout.spots[layout.measured]
    features = slide.nuclei.features if appearance else slide.nuclei.features[:, :0]
    with single_threaded():
        features = normal_scores(features)[layout.measured]
        kernel = fit_kernel(layout.lattice, slide.shares, layout.weights)
        weights, _ = gp_weights(
            layout.lattice,
            kernel,
            layout.weights,
            points,
            spots,
            hold_out_anchor=True,
            map_batches=map_threads,
        )
        field = local_mixtures(weights, slide.shares)
        classifier = fit_classifier(field, features, spots, slide.shares)
        prior = classifier.probabilities(field, features)
    return prior, {"kernel": asdict(kernel), "classifier": asdict(classifier)}
