from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from nucleospot import _keys
from nucleospot._core.cells import molecules
from nucleospot._core.cells.lattice import Lattice, typical_spacing
from nucleospot._core.cells.mixtures import Mixtures
from nucleospot._core.cells.signatures import reference_signatures, rna_shares
from nucleospot._core.csr import place_rows
from nucleospot._core.seed import Seed, seed_of
from nucleospot._errors import NucleospotError, listing, require_one_of
from nucleospot._slide.cells import nucleus_records
from nucleospot._slide.counts import Counts
from nucleospot._slide.genes import match_genes
from nucleospot._slide.layout import in_curve_order, on_one_plane
from nucleospot._slide.reference import Reference, ReferenceLike, load_reference
from nucleospot._slide.results import Deconvolved, find_deconvolved
from nucleospot._store.records import Record, deliver_table, require_free
from nucleospot._store.tables import replace_counts
from nucleospot._tiling.rows import block_edges, lazy_rows, load_rows
from nucleospot.tl._cell_table import deliver_cell_table, set_types
from nucleospot.tl._expression_model import ExpressionModel, SpotCounts, gene_ranks
from nucleospot.tl._steps import find_cell_table, find_counted, measured_types

if TYPE_CHECKING:
    from spatialdata import SpatialData


def decompose(
    sdata: "SpatialData",
    reference: ReferenceLike,
    *,
    cell_type_key: str | None = None,
    method: Literal["fitted", "spotiphy"] = "fitted",
    by: Literal["cell", "type"] | None = None,
    min_share: float = 0.05,
    reference_layer: str | None = None,
    lazy: bool = False,
    key_added: str | None = None,
    inplace: bool = True,
    rng: Seed = 0,
) -> AnnData | None:
    """Deal each spot's molecules out to its cells, as whole counts that sum to the spot, gene by gene.

    Fills ``X`` of ``cell_table`` for the measured cells, over all genes of the slide.

    Parameters
    ----------
    sdata
        After :func:`assign_cell_types` or, for ``by="type"``, after :func:`deconvolve`.
    reference, cell_type_key, reference_layer
        As for :func:`deconvolve`, with the same types.
    method
        ``"fitted"`` splits by each type's share of the RNA, and by its expression as fitted to this part of
        this slide. ``"spotiphy"`` splits by cell numbers and the reference's means, as that paper does.
    by
        ``"type"`` needs no nuclei, and adds ``spot_type_expression``: a row for each type in each spot.
        It is the default when there are no nuclei.
    min_share
        For ``by="type"``, the share of a spot's cells below which a type is taken to be absent.
    lazy
        Leave ``X`` as a Dask array, which :func:`~nucleospot.io.write` computes a block at a time.
    key_added
        The prefix that the earlier steps were given.
    inplace
        If false, return the table and leave ``sdata`` as it is.
    rng
        The seed that rounds expected counts up or down.
    """
    require_one_of("method", method, ["fitted", "spotiphy"])
    deconvolved, seed = find_deconvolved(sdata, key_added), seed_of(rng)
    by = by or ("cell" if nucleus_records(sdata, key_added) else "type")
    require_one_of("by", by, ["cell", "type"])
    loaded = load_reference(reference, cell_type_key, layer=reference_layer)
    if by == "type":
        name = _keys.element_name(_keys.SPOT_TYPE_EXPRESSION, key_added)
        require_free(sdata, [name] if inplace else [])
        table = _by_type(deconvolved, loaded, method, min_share, seed, lazy)
        parameters, inputs = (
            {"method": method, "min_share": min_share, "seed": seed},
            deconvolved.record.inputs,
        )
        record = Record("decompose", parameters, {**inputs, "reference": loaded.fingerprint()})
        record.parents.append(deconvolved.record.fingerprint)
        return deliver_table(sdata, name, table, record, inplace)

    slide = find_counted(sdata, key_added)
    typed, record = find_cell_table(sdata, slide, key_added)
    layout, types = slide.layout, measured_types(typed, slide)
    counts = SpotCounts(deconvolved.counts(), layout.rows)
    model = _fit(deconvolved, counts, layout.lattice, slide.cell_counts, loaded, method)
    table = replace_counts(typed, _deal(model, counts, layout.spots, types, seed, lazy))
    table.uns[_keys.EXPRESSION_MODEL] = model.to_uns(layout.rows)
    _forget_imputed(table, types)
    record = record.without("impute").extended(
        "decompose", method=method, seed=seed, reference=loaded.fingerprint()
    )
    return deliver_cell_table(sdata, table, record, key_added, inplace)


def _fit(
    deconvolved: Deconvolved,
    counts: SpotCounts,
    lattice: Lattice,
    cell_counts: np.ndarray,
    reference: Reference,
    method: str,
) -> ExpressionModel:
    means = _reference_means(reference, counts.counts, deconvolved.table.var_names)
    cell_share = deconvolved.table.X[counts.rows]
    if method == "spotiphy":
        shares = np.where(cell_counts.any(axis=1, keepdims=True), cell_counts, cell_share)
        shares = (shares / shares.sum(axis=1, keepdims=True)).astype(np.float32)
        return ExpressionModel.fixed(Mixtures(lattice, shares, cell_counts, counts.depths()), means, means)
    shares = rna_shares(deconvolved.table.layers[_keys.RNA_SHARE][counts.rows], cell_share, cell_counts)
    return ExpressionModel.fit(Mixtures(lattice, shares, cell_counts, counts.depths()), counts, means)


def _reference_means(reference: Reference, counts: Counts, types: pd.Index) -> np.ndarray:
    labels = pd.Index([str(label) for label in reference.types])
    if set(labels) != set(types):
        raise NucleospotError(
            f"The reference has the types {listing(labels)}, but the proportions are of {listing(types)}. "
            "Pass the reference and cell_type_key that ns.tl.deconvolve() was given."
        )
    genes = match_genes(counts.var, reference.counts.var)
    return reference_signatures(
        reference.summarise(genes).mean[labels.get_indexer(types)], genes.spot_columns
    )


def _deal(
    model: ExpressionModel, counts: SpotCounts, spots: np.ndarray, types: np.ndarray, seed: int, lazy: bool
) -> Any:
    """The counts of cells, given each one's spot and type. A spot of -1 gives an empty row."""
    n_genes, ranks = counts.counts.shape[1], gene_ranks(counts.counts.var)
    by_spot = np.lexsort((types, spots))
    firsts = np.searchsorted(spots[by_spot], np.arange(len(counts.rows) + 1))

    def fill(start: int, stop: int) -> sparse.csr_matrix:
        # A spot that lies across two blocks is dealt in both, with the same result.
        own = np.unique(spots[start:stop][spots[start:stop] >= 0])
        if not len(own):
            return sparse.csr_matrix((stop - start, n_genes), dtype=np.int32)
        cells = np.concatenate([by_spot[firsts[spot] : firsts[spot + 1]] for spot in own])
        starts = np.append(0, np.cumsum(firsts[own + 1] - firsts[own]))
        depths = model.measured_depths(spots[cells], types[cells])
        profiles = model.spot_profiles(spots[cells], types[cells])
        keys = molecules.keys(own, seed)
        dealt = molecules.deal(counts.take(own), starts, depths, profiles, keys, ranks)
        order = np.argsort(cells)
        order = order[(start <= cells[order]) & (cells[order] < stop)]
        return place_rows(dealt[order], cells[order] - start, stop - start)

    depth = model.spots.depths[np.diff(firsts) > 0].sum() / (spots >= 0).sum()
    matrix = lazy_rows(fill, block_edges(len(spots), depth), n_genes)
    return matrix if lazy else load_rows(matrix, "Dealing out molecules")


def _forget_imputed(table: AnnData, types: np.ndarray) -> None:
    """Cells imputed from an earlier split do not belong with this one."""
    kept = types >= 0
    set_types(table, types, table.obsm[_keys.TYPE_PROBABILITIES] * kept[:, None], kept)
    table.obs = table.obs.drop(
        columns=[_keys.TYPE_UNCERTAINTY, _keys.EXPRESSION_UNCERTAINTY], errors="ignore"
    )


def _by_type(
    deconvolved: Deconvolved, reference: Reference, method: str, min_share: float, seed: int, lazy: bool
) -> AnnData:
    if not 0 <= min_share < 1:
        raise NucleospotError(f"min_share must lie between 0 and 1, not {min_share}.")
    lattice, rows = _lattice_without_nuclei(deconvolved)
    shares = deconvolved.table.X[rows]
    present = (shares > min_share) | (shares == shares.max(axis=1, keepdims=True))
    counts = SpotCounts(deconvolved.counts(), rows)
    # Each present type acts as one cell, whose size is its share.
    model = _fit(deconvolved, counts, lattice, shares * present, reference, method).with_one_cell_per_type()
    spots, types = np.nonzero(present)
    order = np.lexsort((types, rows[spots]))
    spots, types = spots[order], types[order]
    source = deconvolved.spots
    obs = pd.DataFrame(
        {
            _keys.SPOT: pd.Categorical(source.table.obs_names[rows[spots]]),
            _keys.SECTION: source.sections[rows[spots]].remove_unused_categories(),
            _keys.CELL_TYPE: pd.Categorical(deconvolved.table.var_names[types]),
            _keys.PROPORTION: shares[spots, types],
        },
        index=np.arange(len(spots)).astype(str),
    )
    split = _deal(model, counts, spots, types, seed, lazy)
    return AnnData(split, obs, deconvolved.var.copy(), obsm={_keys.SPATIAL: source.positions[rows[spots]]})


def _lattice_without_nuclei(deconvolved: Deconvolved) -> tuple[Lattice, np.ndarray]:
    plane = on_one_plane(deconvolved.spots.positions, deconvolved.spots.sections.codes)
    placed = in_curve_order(plane, deconvolved.usable)
    spacing = typical_spacing(plane[placed]) or 1.0
    # A spot without a position is set down alone, far from the rest.
    unplaced = np.flatnonzero(np.isfinite(deconvolved.table.X).all(axis=1) & ~deconvolved.usable)
    plane[unplaced] = plane[placed].max(initial=0) + 100 * spacing * (1 + np.arange(len(unplaced)))[:, None]
    rows = np.concatenate([placed, unplaced])
    return Lattice(plane[rows], spacing, np.ones(len(rows), bool)), rows
