"""What the runner gives a deconvolution method, and what the method gives back.

A method is a function ``deconvolve(problem, *, option=default, ...) -> Solution``. It fits what belongs
to the whole slide on ``problem.sample(...)``, then solves batches of spots with ``problem.map(...)``.
Genes are positions in the list of shared genes, and types are rows of the reference's summary. Neither
depends on the order of the user's input.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
from scipy import sparse

if TYPE_CHECKING:
    from nucleospot._core.reference import ReferenceSummary

Result = TypeVar("Result")


@dataclass(frozen=True)
class Batch:
    """Consecutive spots, with the counts of the genes that the method asked for."""

    rows: slice
    counts: sparse.csr_array  # float32, the batch's spots x genes
    # Only where the method gave neighbours: for each spot, its neighbours' rows in `neighbour_counts`,
    # in the order given, and -1 where it has fewer.
    neighbours: np.ndarray | None = None
    neighbour_counts: sparse.csr_array | None = None


class Problem(Protocol):
    """A slide and a reference, on the genes that they share."""

    reference: "ReferenceSummary"
    types: list[str]  # for messages
    positions: np.ndarray  # spots x 2, NaN where unknown
    sections: np.ndarray  # an integer for each spot; spots of different sections are never neighbours
    totals: np.ndarray  # each spot's counts over the shared genes
    gene_totals: np.ndarray  # each shared gene's counts over all spots
    seed: int
    device: str

    def sample(self, size: int) -> np.ndarray:
        """The rows of at most `size` spots with counts: the same spots, in the same sequence, however
        the input is ordered."""

    def read(self, rows: np.ndarray, genes: np.ndarray | None = None) -> sparse.csr_array:
        """Float32 counts of these spots and genes (by default all shared ones), both in the order given."""

    def reference_cells(self, per_type: int, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A sample of each type's cells: their dense counts of these genes, their totals and their types."""

    def map(
        self,
        solve: Callable[[Batch], Result],
        genes: np.ndarray | None,
        *,
        batch_size: int,
        neighbours: np.ndarray | None = None,
    ) -> list[Result]:
        """Call `solve` on every batch, empty spots included, and return the results in the spots' order.

        `solve` must pickle. `neighbours` is spots x k, rows of the slide, padded with -1.
        """


@dataclass(frozen=True)
class Solution:
    """Every spot's shares. The runner blanks the rows of spots without counts, whatever they hold.

    A row of NaN says that the spot has no counts in the genes that the method uses.
    """

    rna_share: np.ndarray  # spots x types, rows sum to 1
    cell_share: np.ndarray
    genes: np.ndarray  # the shared genes that were used
    signatures: np.ndarray  # types x those genes, as fitted to the slide
    uncertainty: np.ndarray | None = None  # spots x types: the standard error of `cell_share`
    spot_scores: dict[str, np.ndarray] = field(default_factory=dict)  # stored in obs, under these names
    unexplained: np.ndarray | None = None  # for each shared gene, counts that the fit leaves unexplained
    learned: dict[str, float] = field(default_factory=dict)  # slide-wide values, for the user to read
