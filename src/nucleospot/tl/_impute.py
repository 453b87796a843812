from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from anndata import AnnData
from scipy import sparse

from nucleospot import _keys
from nucleospot._core.cells import gp, molecules
from nucleospot._core.cells.appearance import Classifier, normal_scores
from nucleospot._core.cells.assignment import local_mixtures, sampled_types
from nucleospot._core.cells.rounding import balanced_types
from nucleospot._core.csr import place_rows
from nucleospot._core.device import resolve_device
from nucleospot._core.seed import Seed, seed_of
from nucleospot._errors import require_one_of
from nucleospot._slide.layout import Layout
from nucleospot._slide.matrix import open_rows
from nucleospot._slide.results import require_unchanged
from nucleospot._store.tables import replace_counts
from nucleospot._tiling.rows import block_edges, lazy_rows, load_rows
from nucleospot._tiling.threads import map_threads, single_threaded
from nucleospot.tl._cell_table import deliver_cell_table, set_types
from nucleospot.tl._expression_model import ExpressionModel, SpotCounts, gene_ranks
from nucleospot.tl._steps import Counted, find_cell_table, find_counted, measured_types

if TYPE_CHECKING:
    from spatialdata import SpatialData

_CELLS_AT_ONCE = 8_192


def impute(
    sdata: "SpatialData",
    *,
    method: Literal["gp", "kernel", "spotiphy"] = "gp",
    device: str = "cpu",
    lazy: bool = False,
    key_added: str | None = None,
    inplace: bool = True,
    rng: Seed = 0,
) -> AnnData | None:
    """Give the nuclei between spots a type, and then that type's local expression.

    Their ``origin`` becomes ``"imputed"``, and their counts are drawn from the expected profile at a
    measured cell's depth. Nothing is borrowed across sections or gaps in the tissue. A nucleus more than
    1.25 spot spacings from every spot stays ``"unassigned"``, with no counts.

    Parameters
    ----------
    sdata
        After :func:`decompose`.
    method
        ``"gp"`` uses Gaussian processes and ``"kernel"`` a kernel smoother. Both add the appearance that
        :func:`assign_cell_types` learned, and keep each type's expected total. ``"spotiphy"`` draws each
        type at random from the Gaussian process, as that paper does.
    device
        Where the Gaussian processes for types are solved, such as ``"cuda"``.
    lazy
        Leave ``X`` as a Dask array, which :func:`~nucleospot.io.write` computes a block at a time.
    key_added
        The prefix that the earlier steps were given.
    inplace
        If false, return the table and leave ``sdata`` as it is.
    rng
        The seed of the drawn counts.
    """
    require_one_of("method", method, ["gp", "kernel", "spotiphy"])
    resolve_device(device)
    slide, seed = find_counted(sdata, key_added), seed_of(rng)
    decomposed, record = find_cell_table(sdata, slide, key_added, after="decompose")
    layout = slide.layout
    between = np.flatnonzero((layout.spots < 0) & (layout.anchors >= 0))
    types = measured_types(decomposed, slide)
    require_unchanged(decomposed.X.dtype.kind, "i", "cells' counts", "ns.tl.decompose()")
    probabilities = decomposed.obsm[_keys.TYPE_PROBABILITIES].copy()
    uncertainty = np.full((2, decomposed.n_obs), np.nan, np.float32)
    with single_threaded():
        probabilities[between], uncertainty[0, between] = _predict_types(
            slide, decomposed, between, method, device
        )
    if method == "spotiphy":
        types[between] = sampled_types(probabilities[between], np.random.default_rng(seed))
    else:
        pieces = layout.lattice.pieces[layout.anchors[between]]
        types[between] = balanced_types(probabilities[between], layout.points[between], pieces)

    model = _expression_model(slide, decomposed, method)
    keys = molecules.keys(slide.nuclei.obs[_keys.CELL_ID].to_numpy(), seed + 1)
    matrix = _add_drawn_counts(decomposed.X, model, layout, types, keys, gene_ranks(decomposed.var))
    table = replace_counts(decomposed, matrix if lazy else load_rows(matrix, "Imputing expression"))
    parts = map_threads(
        lambda cells: model.uncertainty(layout.points[cells], layout.anchors[cells], types[cells]),
        np.array_split(between, 1 + len(between) // _CELLS_AT_ONCE),
    )
    uncertainty[1, between] = np.concatenate(list(parts))
    set_types(table, types, probabilities, layout.spots >= 0)
    table.obs[_keys.TYPE_UNCERTAINTY], table.obs[_keys.EXPRESSION_UNCERTAINTY] = uncertainty
    record = record.extended("impute", method=method, seed=seed)
    return deliver_cell_table(sdata, table, record, key_added, inplace)


def _predict_types(
    slide: Counted, table: AnnData, cells: np.ndarray, method: str, device: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's probabilities, and the share of the local mixture's variance that the spots leave open."""
    layout, learned = slide.layout, table.uns.get(_keys.TYPE_MODEL)
    places = (layout.weights, layout.points[cells], layout.anchors[cells])
    if method == "kernel":
        weights, variance = gp.smoothing_weights(layout.lattice, *places)
    else:
        kernel = (
            gp.Kernel(**learned["kernel"])
            if learned
            else gp.fit_kernel(layout.lattice, slide.shares, layout.weights)
        )
        weights, variance = gp.gp_weights(
            layout.lattice, kernel, *places, device=resolve_device(device), map_batches=map_threads
        )
    if method == "spotiphy":
        return local_mixtures(weights, slide.shares, surroundings=0), variance
    field = local_mixtures(weights, slide.shares)
    if not learned:
        return field, variance
    features = normal_scores(slide.nuclei.features)[cells]
    return Classifier(**learned["classifier"]).probabilities(field, features), variance


def _expression_model(slide: Counted, table: AnnData, method: str) -> ExpressionModel:
    """The spots' counts are checked here, and let go before the cells' are drawn."""
    layout, stored = slide.layout, table.uns[_keys.EXPRESSION_MODEL]
    counts = SpotCounts(slide.deconvolved.counts(), layout.rows)
    model = ExpressionModel.from_uns(stored, layout.lattice, layout.rows, slide.cell_counts)
    return model.by_smoothing(counts) if method == "kernel" else model


def _add_drawn_counts(
    dealt: Any,
    model: ExpressionModel,
    layout: Layout,
    types: np.ndarray,
    keys: np.ndarray,
    ranks: np.ndarray,
) -> Any:
    """A lazy matrix with the measured cells' rows as they are, and rows drawn for the imputed ones."""
    source, n_genes = open_rows(dealt), dealt.shape[1]
    imputed = (types >= 0) & (layout.spots < 0)
    depths, crowds = np.zeros((2, len(types)))
    depths[imputed], crowds[imputed] = model.imputed_depths(layout.points[imputed], types[imputed])

    def fill(start: int, stop: int) -> sparse.csr_matrix:
        block, measured = source.read(start, stop), np.flatnonzero(layout.spots[start:stop] >= 0)
        if np.diff(block.indptr)[measured].sum() < block.nnz:  # it holds an earlier imputation
            block = place_rows(block[measured], measured, stop - start)
        if not len(rows := start + np.flatnonzero(imputed[start:stop])):
            return block
        profiles = model.profiles(layout.points[rows], layout.anchors[rows], types[rows])
        drawn = molecules.draw(depths[rows], crowds[rows], profiles, keys[rows], ranks)
        return block + place_rows(drawn, rows - start, stop - start)

    is_lazy = hasattr(dealt, "dask")
    edges = np.cumsum((0, *dealt.chunks[0])).tolist() if is_lazy else block_edges(len(types), depths.mean())
    return lazy_rows(fill, edges, n_genes)
