"""The spots as mixtures of types."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nucleospot._core.cells.lattice import Lattice


@dataclass(frozen=True)
class Mixtures:
    """What is known of some spots before looking at a gene."""

    lattice: Lattice
    shares: np.ndarray  # (spots, types) of RNA
    cell_counts: np.ndarray  # (spots, types)
    depths: np.ndarray  # (spots,) total counts

    def residuals(self, counts: np.ndarray, signatures: np.ndarray) -> np.ndarray:
        """Observed minus expected shares of some genes."""
        return counts / self.depths[:, None] - self.shares @ signatures

    def subset(self, spots: np.ndarray) -> "Mixtures":
        lattice = Lattice(self.lattice.positions[spots], self.lattice.spacing, self.lattice.in_tissue[spots])
        return Mixtures(lattice, self.shares[spots], self.cell_counts[spots], self.depths[spots])

    @cached_property
    def trust(self) -> np.ndarray:
        """A spot's weight: it grows with depth until differences between cells dominate."""
        return self.depths / (self.depths + np.median(self.depths))
