"""A reference of labelled cells or of signatures, from memory, a file or a URL."""

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from nucleospot._core.reference import ReferenceSummary, TypeMoments, indistinguishable_pairs
from nucleospot._errors import NucleospotError, listing, warn
from nucleospot._slide.counts import Counts, choose_counts, find_counts
from nucleospot._slide.genes import GeneMatch
from nucleospot._slide.labels import encode_labels, require_column
from nucleospot._slide.reference_files import open_cells, open_reference
from nucleospot._slide.signature_table import types_by_genes
from nucleospot._store.records import fingerprint
from nucleospot._tiling.progress import progress
from nucleospot._tiling.threads import map_threads

if TYPE_CHECKING:
    from anndata import AnnData

FEW_CELLS = 10
_CELLS_BEHIND_A_SIGNATURE = 1_000_000  # a table's signatures are taken as exact
_WHAT = "the reference"


@dataclass(frozen=True, eq=False)
class Reference:
    """Checked counts with a type for each row. A signature table has one row per type."""

    types: pd.Index
    counts: Counts
    codes: np.ndarray  # int32: each row's position in types, or -1 without a label
    has_cells: bool = True
    _summaries: dict[str, ReferenceSummary] = field(default_factory=dict, repr=False)

    def fingerprint(self) -> str:
        return fingerprint(self.counts.fingerprint(), self.codes, self.types.tolist(), self.has_cells)

    def summarise(self, genes: GeneMatch) -> ReferenceSummary:
        """Each type's expression over the shared genes. The cells are read once for each set of genes."""
        key = fingerprint(genes.reference_columns)
        if key not in self._summaries:
            self._summaries[key] = self._checked(self._summarise(genes))
        return self._summaries[key]

    def _summarise(self, genes: GeneMatch) -> ReferenceSummary:
        if len(genes.names) < len(self.types):
            raise NucleospotError(
                f"{len(genes.names)} shared genes are too few to tell {len(self.types)} cell types apart. "
                "Set cell_type_key (--cell-type-key) to a coarser annotation, or use a reference with more "
                "genes."
            )
        moments = TypeMoments(len(self.types), genes.reference_columns, len(genes.names))
        with progress("Reading the reference", total=len(self.codes), unit="cell") as bar:
            for rows, cells in self.counts.scan():
                moments.add(cells, self.codes[rows], map_threads)
                bar.update(cells.shape[0])
        summary = moments.summary()
        if self.has_cells:
            return summary
        return replace(summary, n_cells=summary.n_cells * _CELLS_BEHIND_A_SIGNATURE, has_cells=False)

    def _checked(self, summary: ReferenceSummary) -> ReferenceSummary:
        if (empty := summary.n_cells == 0).any():
            raise NucleospotError(
                f"The reference has no counts for {listing(self.types[empty])} in the "
                f"{summary.mean.shape[1]:,} shared genes. Remove those types, or use a reference that has "
                "counts for them."
            )
        if (few := summary.n_cells < FEW_CELLS).any():
            warn(
                f"The reference has fewer than {FEW_CELLS} cells of {listing(self.types[few])}. They are "
                "kept, but their signatures are noisy, and so are their proportions."
            )
        pairs = [pair for pair in indistinguishable_pairs(summary) if not few[pair].any()]
        if pairs:
            names = "; ".join(
                " and ".join(repr(str(label)) for label in self.types[pair]) for pair in pairs[:8]
            )
            warn(
                "The shared genes cannot tell some types apart: "
                f"{names}{'; and more' if len(pairs) > 8 else ''}. They are kept, but only the sum of each "
                "pair's proportions is reliable. Consider merging them."
            )
        return summary


ReferenceLike: TypeAlias = "Reference | AnnData | pd.DataFrame | str | os.PathLike[str]"


def load_reference(
    reference: ReferenceLike,
    cell_type_key: str | None,
    *,
    layer: str | None = None,
    option: str = "reference_layer (--reference-layer)",
    storage_options: Mapping[str, Any] | None = None,
) -> Reference:
    """Check a reference. The counts of a file stay in the file. `option` names `layer` in messages."""
    if isinstance(reference, Reference):
        return reference
    in_file = isinstance(reference, str | os.PathLike)
    given: Any = reference
    if in_file:
        given = open_reference(os.fspath(given), storage_options)
    if isinstance(given, pd.DataFrame):
        return _from_table(given)
    source = f"The reference's obs[{cell_type_key!r}]"
    if in_file:
        with ExitStack() as opened:
            if hasattr(given, "close"):
                opened.callback(given.close)
            labels, slots = open_cells(given, cell_type_key)
            types, codes = encode_labels(labels, source)
            counts = choose_counts(slots, layer=layer, what=_WHAT, option=option)
            # HDF5 would crash in closing a remote file that is still open when Python has ended.
            weakref.finalize(counts, opened.pop_all().close)
        return Reference(types, counts, codes)
    if not hasattr(given, "obs"):
        raise NucleospotError(
            f"The reference is a {type(given).__name__}. Pass an AnnData of cells, a DataFrame of "
            "signatures, or the path of an .h5ad, AnnData zarr, CSV or TSV file."
        )
    types, codes = encode_labels(given.obs[require_column(cell_type_key, given.obs.columns)], source)
    return Reference(types, find_counts(given, layer=layer, what=_WHAT, option=option), codes)


def _from_table(table: pd.DataFrame) -> Reference:
    table = types_by_genes(table)
    types, codes = encode_labels(table.index, "The signature table")
    counts = Counts(table.to_numpy(), pd.DataFrame(index=table.columns), "table", _WHAT, table.index)
    return Reference(types, counts, codes, has_cells=False)
