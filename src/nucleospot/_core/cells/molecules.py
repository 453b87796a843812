"""Whole counts for cells: a spot's molecules dealt out, or an expected profile sampled.

Random numbers come from hashing a cell's or spot's key with a gene's, so a count never depends on
batches, threads or the order of spots and genes.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nucleospot._core.csr import csr_view
from nucleospot._core.kernels import inlined, kernel

_HALF = np.float32(0.5)
_DISPERSION = np.float32(0.5)  # a usual squared coefficient of variation of a gene between cells of one type


@dataclass(frozen=True)
class Profiles:
    """The share of each gene in the RNA of some cells: a type's signature, except for regional genes."""

    signatures: np.ndarray  # (types, genes) float32
    types: np.ndarray  # (cells,) int64
    slots: np.ndarray  # (genes,) int64: a gene's column in `regional`, or -1
    regional: np.ndarray  # (cells, regional genes) float32

    def dense(self, genes: np.ndarray) -> np.ndarray:
        shares = self.signatures[:, genes][self.types]
        slots = self.slots[genes]
        shares[:, slots >= 0] = self.regional[:, slots[slots >= 0]]
        return shares


def deal(
    counts: sparse.csr_matrix,
    starts: np.ndarray,
    depths: np.ndarray,
    profiles: Profiles,
    spot_keys: np.ndarray,
    gene_ranks: np.ndarray,
) -> sparse.csr_matrix:
    """Share each spot's counts among its cells, `starts[spot]:starts[spot + 1]`, by depth times profile.

    Systematic sampling gives every cell its expected count, rounded up or down.
    """
    values = counts.data.astype(np.float64)
    most = np.minimum(np.ceil(values), np.repeat(np.diff(starts), np.diff(counts.indptr))).sum()
    cells, genes, numbers = np.empty((3, int(most) + 1), np.int32)
    spots = (counts.indptr.astype(np.int64), counts.indices, values, starts, spot_keys)
    by_gene = np.ascontiguousarray(profiles.signatures.T)
    rates = (by_gene, profiles.types, profiles.slots, profiles.regional, depths)
    n = _deal(*spots, *rates, gene_ranks, cells, genes, numbers)
    return sparse.csr_matrix((numbers[:n], (cells[:n], genes[:n])), (len(depths), counts.shape[1]))


def draw(
    depths: np.ndarray, crowds: np.ndarray, profiles: Profiles, cell_keys: np.ndarray, gene_ranks: np.ndarray
) -> sparse.csr_matrix:
    """Counts with mean depth times profile, as noisy as those dealt to a cell in a spot of `crowds` cells.

    Poisson draws would be noisier than dealt counts, and cells would cluster by their origin.
    """
    n_genes = len(gene_ranks)
    expected = depths * (1 + profiles.regional.sum(axis=1))
    most = np.minimum(expected + 10 * np.sqrt(expected) + 20, n_genes).sum()
    genes, numbers = np.empty((2, int(most) + n_genes), np.int32)
    indptr = np.zeros(len(depths) + 1, np.int32)
    regional_genes = np.flatnonzero(profiles.slots >= 0)
    rates = (profiles.signatures, profiles.types, regional_genes, profiles.slots, profiles.regional)
    cells = (depths.astype(np.float32), crowds.astype(np.float32), cell_keys)
    _draw(*rates, *cells, gene_ranks.astype(np.uint32), indptr, genes, numbers)
    return csr_view(numbers[: indptr[-1]], genes[: indptr[-1]], indptr, n_genes)


def keys(ids: np.ndarray, seed: int) -> np.ndarray:
    """A random stream's key for each id, by SplitMix64."""
    bits = (ids.astype(np.uint64) + np.uint64((seed << 31) + 1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


@inlined
def _folded(bits: np.uint32, shift: int) -> np.uint32:
    return np.bitwise_xor(bits, np.right_shift(bits, np.uint32(shift)))


@inlined
def _uniform(key: np.uint64, step: int) -> np.float32:
    """The given step of a stream, in (0, 1). With 32 bits, eight steps fit in a vector register."""
    word = np.uint32  # Numba's operators would widen it, and its ufuncs do not
    bits = np.add(np.multiply(word(step), word(0x9E3779B9)), word(key))
    bits = np.add(np.multiply(_folded(bits, 16), word(0x7FEB352D)), word(key >> np.uint64(32)))
    bits = _folded(np.multiply(_folded(bits, 15), word(0x846CA68B)), 16)
    return (np.float32(np.int32(np.right_shift(bits, word(9)))) + _HALF) * np.float32(2.0**-23)


@kernel
def _deal(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    spot_keys: np.ndarray,
    by_gene: np.ndarray,
    types: np.ndarray,
    slots: np.ndarray,
    regional: np.ndarray,
    depths: np.ndarray,
    gene_ranks: np.ndarray,
    cells: np.ndarray,
    genes: np.ndarray,
    numbers: np.ndarray,
) -> int:
    n = 0
    reach = np.empty(len(depths))
    for spot in range(len(spot_keys)):
        first, stop = np.uint64(starts[spot]), np.uint64(starts[spot + 1])
        for entry in range(indptr[spot], indptr[spot + 1]):
            gene = np.uint32(indices[entry])
            slot = slots[gene]
            total = 0.0
            for cell in range(first, stop):
                total += depths[cell] * (
                    by_gene[gene, np.uint32(types[cell])] if slot < 0 else regional[cell, slot]
                )
                reach[cell] = total
            offset = float(_uniform(spot_keys[spot], gene_ranks[gene]))
            scale, dealt = values[entry] / total, 0
            for cell in range(first, stop):
                due = int((reach[cell] * scale if reach[cell] < total else values[entry]) + offset)
                cells[n], genes[n], numbers[n] = cell, gene, due - dealt  # kept only if above zero
                n, dealt = n + (due > dealt), max(due, dealt)
    return n


@kernel
def _draw(
    signatures: np.ndarray,
    types: np.ndarray,
    regional_genes: np.ndarray,
    slots: np.ndarray,
    regional: np.ndarray,
    depths: np.ndarray,
    crowds: np.ndarray,
    cell_keys: np.ndarray,
    gene_ranks: np.ndarray,
    indptr: np.ndarray,
    genes: np.ndarray,
    numbers: np.ndarray,
) -> None:
    shares, counts = np.empty(len(gene_ranks), np.float32), np.empty(len(gene_ranks), np.int32)
    one, n = np.float32(1), np.uint64(0)
    for cell in range(len(depths)):
        signature, key, depth = signatures[types[cell]], cell_keys[cell], depths[cell]
        for gene in range(len(shares)):
            shares[gene] = signature[gene]
        for gene in regional_genes:
            shares[gene] = regional[cell, slots[gene]]
        spread = np.float32(3) / crowds[cell]
        for gene in range(len(shares)):
            mean = depth * shares[gene]
            width = min(np.sqrt(spread * mean * (one + _DISPERSION * mean)), mean)
            jitter = width * (_uniform(~key, gene_ranks[gene]) / _HALF - one)
            # Below a half, the jitter could not change the odds of a count.
            mean += jitter if mean > _HALF else np.float32(0)
            counts[gene] = np.int32(mean + _uniform(key, gene_ranks[gene]))
        for gene in range(len(counts) if int(n) + len(counts) <= len(genes) else 0):
            genes[n], numbers[n] = gene, counts[gene]  # written always and kept if not zero: no branch
            n += np.uint64(counts[gene] > 0)
        indptr[cell + 1] = n
