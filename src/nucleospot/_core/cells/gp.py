"""Gaussian processes on GPyTorch: one small exact process round each spot, with shared parameters."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import gpytorch
import numpy as np
import torch
from linear_operator import to_linear_operator
from scipy import sparse
from scipy.optimize import minimize

from nucleospot._core.cells.lattice import PATCH_SIZE, Lattice
from nucleospot._core.kernels import Map

Family = Literal["matern", "compact"]

_FITTED_PATCHES = 64
_POINTS_PER_BATCH = 2_048
_PRIOR = np.log([2.0, 0.5, 0.15, 0.3, 0.3])  # lengthscale, signal, noise, sampling noise, local mean
_PRIOR_WEIGHT = 0.5
_JITTER = 1e-4


@dataclass(frozen=True)
class Kernel:
    """Covariance over the signal's variance. Distances are in spacings of the lattice."""

    family: Family
    lengthscale: float
    noise: float
    sampling_noise: float  # of a spot of average weight; it falls as the weight grows

    def correlation(self, offsets: np.ndarray) -> np.ndarray:
        """For pairs of places that lie at these (x, y) offsets."""
        scaled = torch.from_numpy(offsets / self.lengthscale).float()
        with torch.no_grad():
            return _unit_kernel(self.family).forward(scaled, torch.zeros(1, 2))[:, 0].numpy()


def _unit_kernel(family: Family) -> gpytorch.kernels.Kernel:
    kernel = (
        gpytorch.kernels.MaternKernel(nu=1.5)
        if family == "matern"
        else gpytorch.kernels.PiecewisePolynomialKernel(q=1)
    )
    kernel.lengthscale = 1.0
    return kernel.requires_grad_(False)


def _patch_tensors(
    lattice: Lattice, centres: np.ndarray, patches: np.ndarray, weights: np.ndarray, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """Where each patch's spots lie from its centre, which of them exist, and their relative noise."""
    offsets = (lattice.positions[patches] - lattice.positions[centres, None]) / lattice.spacing
    parts = (offsets, patches >= 0, weights.mean() / weights[patches])
    return tuple(torch.as_tensor(part, dtype=torch.float64, device=device) for part in parts)


def _covariance(
    unit: gpytorch.kernels.Kernel, scaled: torch.Tensor, present: torch.Tensor, noise: torch.Tensor
) -> torch.Tensor:
    """Padding is made independent of everything, so patches of any size share one batch."""
    both = present[:, :, None] * present[:, None, :]
    # Calling the kernel itself would change GPyTorch's settings for a moment, in every thread.
    return unit.forward(scaled, scaled) * both + torch.diag_embed((noise + _JITTER) * present + 1 - present)


def fit_kernel(
    lattice: Lattice, values: np.ndarray, weights: np.ndarray, family: Family = "matern"
) -> Kernel:
    """Maximise the marginal likelihood of a bounded sample of patches, over all outputs at once."""
    centres = np.unique(np.linspace(0, len(values) - 1, _FITTED_PATCHES).astype(int))
    patches = lattice.patches[centres]
    offsets, present, relative_noise = _patch_tensors(lattice, centres, patches, weights, torch.device("cpu"))
    targets = (values[patches] - values.mean(axis=0)) * (patches >= 0)[:, :, None]
    targets = torch.from_numpy(targets / max(np.sqrt((targets**2).sum() / present.sum().item()), 1e-12))
    both = present[:, :, None] * present[:, None, :]
    overlap = min(len(values) / present.sum().item(), 1.0)
    unit, prior = _unit_kernel(family).double(), torch.from_numpy(_PRIOR)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        logs = torch.tensor(values, requires_grad=True)
        lengthscale, signal, noise, sampling, level = logs.exp()
        noises = (noise + sampling * relative_noise) / signal
        covariance = _covariance(unit, offsets / lengthscale, present, noises)
        if family == "matern":
            covariance = covariance + both * level / signal
        fit, size = to_linear_operator(covariance).inv_quad_logdet(targets.double(), logdet=True)
        deviance = fit.sum() / signal + size.sum() + present.sum() * signal.log()
        total = overlap * deviance + _PRIOR_WEIGHT * (logs - prior).square().sum()
        return total.item(), torch.autograd.grad(total, logs)[0].numpy()

    # SciPy's optimiser has bounds, and torch's take seconds to import.
    with torch.enable_grad():
        best = minimize(
            loss, _PRIOR, jac=True, bounds=[(-7, 4)] * len(_PRIOR), options={"ftol": 1e-6, "maxiter": 30}
        )
    lengthscale, signal, noise, sampling, _ = np.exp(best.x).tolist()
    return Kernel(family, lengthscale, noise / signal, sampling / signal)


def gp_weights(
    lattice: Lattice,
    kernel: Kernel,
    weights: np.ndarray,
    points: np.ndarray,
    anchors: np.ndarray,
    *,
    hold_out_anchor: bool = False,
    device: torch.device | None = None,
    map_batches: Map = map,
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """The points x spots matrix that gives posterior means, and the share of variance left at each point.

    The mean is unknown and local (ordinary kriging), so each row sums to one and nothing comes from afar.
    """
    device = device or torch.device("cpu")
    unit = _unit_kernel(kernel.family).double().to(device)
    patches = _patches(lattice, hold_out_anchor)
    result, variance = np.empty((len(points), PATCH_SIZE), np.float32), np.empty(len(points), np.float32)

    def solve(batch: tuple[np.ndarray, np.ndarray, np.ndarray]) -> None:
        rows, centres, members = batch
        offsets, present, noise = _patch_tensors(lattice, centres, patches[centres], weights, device)
        scaled = offsets / kernel.lengthscale
        covariance = _covariance(unit, scaled, present, kernel.noise + kernel.sampling_noise * noise)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
        level = (inverse @ present[:, :, None])[:, :, 0]
        level = level / level.sum(dim=1, keepdim=True)
        places = (points[rows] - lattice.positions[anchors[rows]]) / (lattice.spacing * kernel.lengthscale)
        index = torch.as_tensor(members, device=device)
        cross = unit.forward(scaled[index], torch.as_tensor(places, device=device)[:, None])
        cross = cross * present[index, :, None]
        simple = (inverse[index] @ cross)[:, :, 0]
        result[rows] = (simple + (1 - simple.sum(dim=1, keepdim=True)) * level[index]).cpu().numpy()
        variance[rows] = (1 - (simple * cross[:, :, 0]).sum(dim=1)).clamp(0, 1).cpu().numpy()

    deque(map_batches(solve, _batches(anchors)), maxlen=0)
    return _as_matrix(result, patches[anchors], len(weights)), variance


def smoothing_weights(
    lattice: Lattice, weights: np.ndarray, points: np.ndarray, anchors: np.ndarray
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """As `gp_weights`, for a Gaussian kernel smoother one spacing wide."""
    patches = lattice.patches[anchors]
    squared = sum((lattice.positions[patches, axis] - points[:, axis, None]) ** 2 for axis in (0, 1))
    closeness = np.exp(-0.5 * np.minimum(squared / lattice.spacing**2, 100)) * (patches >= 0)
    result = closeness * weights[patches]
    matrix = _as_matrix(result / result.sum(axis=1, keepdims=True), patches, len(weights))
    return matrix, (1 / (1 + closeness.sum(axis=1))).astype(np.float32)


def _patches(lattice: Lattice, hold_out_anchor: bool) -> np.ndarray:
    patches = lattice.patches.copy()
    if hold_out_anchor:
        patches[patches[:, 1] >= 0, 0] = -1  # a spot with no neighbour has only itself to go by
    return patches


def _batches(anchors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rows of points, the spots that anchor them, and each point's place among those spots."""
    order = np.argsort(anchors, kind="stable")
    for start in range(0, len(order), _POINTS_PER_BATCH):
        rows = order[start : start + _POINTS_PER_BATCH]
        centres, members = np.unique(anchors[rows], return_inverse=True)
        yield rows, centres, members


def _as_matrix(values: np.ndarray, patches: np.ndarray, n_spots: int) -> sparse.csr_matrix:
    present = patches >= 0
    indptr = np.concatenate([[0], np.cumsum(present.sum(axis=1))])
    return sparse.csr_matrix(
        (values[present].astype(np.float32), patches[present], indptr), (len(values), n_spots)
    )
