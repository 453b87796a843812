"""Find the counts of an AnnData, wherever and however they are stored, and check them."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xxhash
from scipy import sparse

from nucleospot._core.csr import csr_view
from nucleospot._core.transforms import COUNTS, LOGGED, kind_of_values
from nucleospot._errors import NucleospotError, listing, warn
from nucleospot._slide.genes import gene_namings
from nucleospot._slide.matrix import open_rows
from nucleospot._store.records import fingerprint
from nucleospot._tiling.threads import map_threads

if TYPE_CHECKING:
    from anndata import AnnData

MAX_GENES = 200_000
RAW = ".raw"
_LARGEST_COUNT = 2**31 - 1
_MOST_HELD_BLOCKS = 8
_SAMPLE_RUNS, _SAMPLE_RUN_ROWS = 4, 16

logger = logging.getLogger("nucleospot")


class _NotCounts(NucleospotError):
    """A value that no count can have."""


class Counts:
    """Checked counts, read by rows.

    Rows come as CSR with sorted int32 indices and int32 or float32 values. They may share memory with the
    caller's matrix, so they are never written to.
    """

    def __init__(
        self, matrix: Any, var: pd.DataFrame, slot: str, what: str, row_names: Sequence | None = None
    ) -> None:
        self.var, self.slot = var, slot
        self._what, self._row_names = what, row_names
        self._source = open_rows(matrix)
        self.shape = self._source.shape
        self._clean = False  # whether every row is known to be valid and sorted
        self._fingerprint = ""

    def blocks(self) -> list[tuple[int, int]]:
        """(start, stop) of row ranges of bounded size that cover the matrix."""
        return self._source.blocks()

    def rows(self, start: int, stop: int) -> sparse.csr_matrix:
        stop = min(stop, self.shape[0])
        return self._standard(self._source.read(start, stop), range(start, stop))

    def take(self, rows: np.ndarray) -> sparse.csr_matrix:
        """These rows, in this order."""
        rows = np.asarray(rows, np.intp)
        return self._standard(self._source.take(rows), rows)

    def held(self) -> "Counts":
        """The same counts in memory, if they are small enough. For steps that read them several times."""
        if self._source.in_memory or len(self.blocks()) > _MOST_HELD_BLOCKS:
            return self
        held = Counts(self.rows(0, self.shape[0]), self.var, self.slot, self._what, self._row_names)
        held._clean = True
        return held

    def scan(self) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        """Every block in turn. The fingerprint is taken on the way, which spares a file a second reading."""
        digests = [xxhash.xxh3_128() for _ in range(3)]
        for start, stop in self.blocks():
            block = self.rows(start, stop)
            for digest, part in zip(digests, (np.diff(block.indptr), block.indices, block.data), strict=True):
                digest.update(np.ascontiguousarray(part).data)
            yield slice(start, stop), block
        names = ["\n".join(naming) for naming in gene_namings(self.var).values()]
        self._fingerprint = fingerprint([digest.hexdigest() for digest in digests], names)

    def fingerprint(self) -> str:
        """A digest of the values and the genes' names, whatever the kind of matrix. It checks every value."""
        if not self._fingerprint:
            deque(self.scan(), maxlen=0)
        return self._fingerprint

    def _standard(self, block: sparse.csr_matrix, rows: range | np.ndarray) -> sparse.csr_matrix:
        if not self._clean:
            self._check(block, rows)
        values = block.data.astype(np.float32 if block.dtype.kind == "f" else np.int32, copy=False)
        block = csr_view(values, block.indices, block.indptr, self.shape[1])
        if self._clean:
            block.has_canonical_format = True
        elif not block.has_canonical_format:
            block = block.copy()
            block.sum_duplicates()
        return block

    def _check(self, block: sparse.csr_matrix, rows: range | np.ndarray) -> None:
        values = block.data
        if values.dtype.kind not in "iuf":
            raise _NotCounts(f"{self.slot!r} of {self._what} holds {values.dtype} values. Supply numbers.")
        if len(values) == 0 or (values.min() >= 0 and values.max() <= _LARGEST_COUNT):
            return
        entry = np.argmin((values >= 0) & (values <= _LARGEST_COUNT))
        row = int(rows[int(np.searchsorted(block.indptr, entry, side="right")) - 1])
        name = "" if self._row_names is None else f" ({str(self._row_names[row])!r})"
        value = values[entry]
        problem = (
            "NaN" if np.isnan(value) else f"{'a negative' if value < 0 else 'too large a'} value ({value:g})"
        )
        raise _NotCounts(
            f"{self.slot!r} of {self._what} holds {problem} in row {row}{name}, gene "
            f"{str(self.var.index[block.indices[entry]])!r}. Supply raw counts, not scaled values."
        )

    def _check_if_in_memory(self) -> None:
        """A matrix in memory is checked once, now. One in a file is checked as it is read."""

        def is_in_order(rows: tuple[int, int]) -> bool:
            block = self._source.read(*rows)
            self._check(block, range(*rows))
            return block.has_canonical_format

        if self._source.in_memory:
            self._clean = False not in list(map_threads(is_in_order, self.blocks()))

    def _sample_rows(self) -> np.ndarray:
        """A few runs of rows, placed where the values are."""
        offsets = self._source.offsets()
        marks = offsets[-1] * np.arange(_SAMPLE_RUNS) // _SAMPLE_RUNS
        starts = np.searchsorted(offsets, marks, side="right") - 1
        rows = np.unique(starts[:, None] + np.arange(_SAMPLE_RUN_ROWS))
        return rows[rows < self.shape[0]]

    def _kind(self) -> str:
        if self._source.dtype.kind in "biu":
            return COUNTS
        sample = self.take(self._sample_rows())
        if sample.count_nonzero() == 0:  # a dense slide can start with rows of bare glass
            blocks = (self.rows(*block) for block in self.blocks())
            sample = next((block for block in blocks if block.count_nonzero()), sample)
        return kind_of_values(sample)

    def _agrees_with(self, other: "Counts") -> bool:
        """Whether two slots hold the same values for the genes that both have."""
        mine, theirs = self.var.index, other.var.index
        my_columns: Any = slice(None)
        their_columns: Any = slice(None)
        if not mine.equals(theirs):
            shared = mine.drop_duplicates(keep=False).intersection(theirs.drop_duplicates(keep=False))
            my_columns, their_columns = mine.get_indexer_for(shared), theirs.get_indexer_for(shared)
        if self._source.in_memory and other._source.in_memory:
            pairs = ((self.rows(*block), other.rows(*block)) for block in self.blocks())
        else:
            pairs = ((self.take(rows), other.take(rows)) for rows in [self._sample_rows()])
        return not any((a[:, my_columns] != b[:, their_columns]).nnz for a, b in pairs)


def find_counts(
    adata: "AnnData", *, layer: str | None = None, what: str = "the spots", option: str = "layer (--layer)"
) -> Counts:
    """The counts in `X`, a layer or `.raw`. `what` and `option` name the data and its keyword in messages."""
    slots = {name: (adata.layers[name], adata.var) for name in adata.layers if name is not None}
    if (matrix := adata.X) is not None:
        slots = {"X": (matrix, adata.var), **slots}
    if adata.raw is not None:
        slots[RAW] = (adata.raw.X, adata.raw.var)
    return choose_counts(slots, layer=layer, what=what, option=option, row_names=adata.obs_names)


def choose_counts(
    slots: dict[str, tuple[Any, pd.DataFrame]],
    *,
    layer: str | None,
    what: str,
    option: str,
    row_names: Sequence | None = None,
) -> Counts:
    """The one slot that holds counts, out of each slot's matrix and genes."""
    if layer is not None:
        name = RAW if layer == "raw" and layer not in slots else layer
        if name not in slots:
            raise NucleospotError(
                f"There is no layer {layer!r} in {what}. Set {option} to one of {listing(slots)}."
            )
        slots = {name: slots[name]}
    if not slots:
        raise NucleospotError(
            f"There are no counts in {what}: X, layers and .raw are all empty. Supply raw counts."
        )
    for matrix, _ in slots.values():
        _check_shape(matrix.shape, what)
    candidates = [Counts(matrix, var, name, what, row_names) for name, (matrix, var) in slots.items()]
    counts = (
        _only_counts(candidates, what, option)
        if layer is None
        else _named_counts(candidates[0], what, option)
    )
    counts._check_if_in_memory()
    if counts.slot != "X":
        logger.info("The counts of %s are taken from %r.", what, counts.slot)
    return counts


def _check_shape(shape: tuple[int, int], what: str) -> None:
    if 0 in shape:
        raise NucleospotError(f"The matrix of {what} is empty ({shape[0]} x {shape[1]}). Check your filters.")
    if shape[1] > MAX_GENES:
        raise NucleospotError(
            f"There are {shape[1]:,} genes in {what}, and the limit is {MAX_GENES:,}. Check that genes are "
            "the columns, and keep only gene expression features."
        )


def _named_counts(counts: Counts, what: str, option: str) -> Counts:
    kind = counts._kind()
    if kind == LOGGED:
        raise NucleospotError(f"{counts.slot!r} of {what} holds logged values. Set {option} to raw counts.")
    if kind != COUNTS:
        warn(f"{counts.slot!r} of {what} looks {kind}. It is used as counts, because {option} names it.")
    return counts


def _only_counts(candidates: list[Counts], what: str, option: str) -> Counts:
    found, reasons = [], []
    for counts in candidates:
        try:
            kind = counts._kind()
        except _NotCounts as error:
            reasons.append(str(error))
            continue
        if kind == COUNTS:
            found.append(counts)
        else:
            reasons.append(f"{counts.slot!r} looks {kind}.")
    if not found:
        raise NucleospotError(
            f"No raw counts were found in {what}. {' '.join(reasons)} "
            f"Put raw counts in X, a layer or .raw, or name the slot that holds them with {option}."
        )
    if not all(found[0]._agrees_with(other) for other in found[1:]):
        raise NucleospotError(
            f"Several slots of {what} hold counts, and they differ: {listing(each.slot for each in found)}. "
            f"Choose one with {option}."
        )
    return found[0]
