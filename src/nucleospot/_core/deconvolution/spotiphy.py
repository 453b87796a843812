"""Spotiphy (Yang et al., Nature Methods 2025): marker genes, a batch effect, variational inference."""

from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse

from nucleospot._core.deconvolution.markers import MarkerRule, marker_signatures, spotiphy_markers
from nucleospot._core.deconvolution.problem import Batch, Problem, Solution
from nucleospot._core.deconvolution.spotiphy_model import fit_gains, fit_shares
from nucleospot._core.device import resolve_device
from nucleospot._errors import NucleospotError, listing

PANEL_GENES = 1000  # fewer shared genes than this are a panel: someone has chosen them as markers already
_SAMPLE_SPOTS = 1500
_BATCH_SPOTS = 1024


def check(device: str, *, batch_effect: bool, select_markers: bool | None, **rule: Any) -> None:
    if batch_effect not in (True, False):
        raise NucleospotError(f"batch_effect is {batch_effect!r}. Set it to True or False.")
    if select_markers not in (None, True, False):
        raise NucleospotError(f"select_markers is {select_markers!r}. Set it to True, False or None.")
    MarkerRule(**rule)
    resolve_device(device)


def deconvolve(
    problem: Problem,
    *,
    batch_effect: bool = True,
    select_markers: bool | None = None,
    n_markers: int = MarkerRule.n_markers,
    min_fold: float = MarkerRule.min_fold,
    fold_quantile: float = MarkerRule.fold_quantile,
    max_p_value: float = MarkerRule.max_p_value,
    min_coverage: float = MarkerRule.min_coverage,
) -> Solution:
    rule = MarkerRule(n_markers, min_fold, fold_quantile, max_p_value, min_coverage)
    genes = _choose_genes(problem, rule, select_markers)
    signatures, held = marker_signatures(problem.reference, genes)
    if not held.all():
        raise NucleospotError(
            f"{listing(np.array(problem.types)[held == 0])} express none of the marker genes. "
            "Pass select_markers=False to use every shared gene."
        )
    # Noise is drawn by position. An order that follows the data keeps names from mattering.
    order = np.argsort(held + signatures[:, -1], kind="stable")
    sample = problem.sample(_SAMPLE_SPOTS)
    counts = _per_million(problem.read(sample, genes), problem.totals[sample])
    if not counts.any():
        raise NucleospotError("The spots have no counts in the marker genes. Pass select_markers=False.")
    if batch_effect:
        gains = fit_gains(*_tensors(problem.device, counts, signatures[order]), problem.seed)
        signatures = signatures * gains.cpu().numpy()

    solve = partial(_solve, signatures[order], problem.totals, problem.device, problem.seed)
    shares = np.vstack(problem.map(solve, genes, batch_size=_BATCH_SPOTS))[:, np.argsort(order)]
    cells = shares / held
    return Solution(
        rna_share=shares,
        cell_share=cells / cells.sum(axis=1, keepdims=True),
        genes=genes,
        signatures=signatures / signatures.sum(axis=1, keepdims=True),
    )


def _choose_genes(problem: Problem, rule: MarkerRule, select_markers: bool | None) -> np.ndarray:
    expression = problem.reference.mean.max(axis=0)
    if select_markers or (select_markers is None and len(expression) >= PANEL_GENES):
        genes = spotiphy_markers(problem.reference, rule, problem.types).genes
    else:
        genes = np.flatnonzero(expression)
    if len(genes) < 2:
        raise NucleospotError("No genes tell the reference's types apart. Check its labels.")
    return genes[np.argsort(expression[genes], kind="stable")]


def _per_million(counts: sparse.csr_array, totals: np.ndarray) -> np.ndarray:
    return counts.toarray() * (1e6 / np.where(totals > 0, totals, 1).astype(np.float64))[:, None]


def _tensors(device: str, counts: np.ndarray, signatures: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    place = resolve_device(device)
    # At a million counts a spot, float32 cannot hold the Dirichlet's terms. Apple's GPUs have nothing else.
    dtype = torch.float32 if place.type == "mps" else torch.float64
    return torch.tensor(counts, dtype=dtype, device=place), torch.tensor(
        signatures, dtype=dtype, device=place
    )


def _solve(signatures: np.ndarray, totals: np.ndarray, device: str, seed: int, batch: Batch) -> np.ndarray:
    counts = _per_million(batch.counts, totals[batch.rows])
    shares = np.full((len(counts), len(signatures)), np.nan)
    if (seen := counts.any(axis=1)).any():
        shares[seen] = fit_shares(*_tensors(device, counts[seen], signatures), seed).cpu().numpy()
    return shares
