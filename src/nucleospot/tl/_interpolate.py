from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from nucleospot import _keys
from nucleospot._core.cells import gp
from nucleospot._core.cells.lattice import Lattice, typical_spacing
from nucleospot._core.device import resolve_device
from nucleospot._errors import NucleospotError, listing, require_one_of
from nucleospot._slide.layout import in_curve_order, on_one_plane
from nucleospot._slide.matrix import open_rows
from nucleospot._slide.spots import find_spots
from nucleospot._tiling.threads import map_threads, single_threaded

_FITTED_COLUMNS = 64
_MOST_VALUES = 2**30


def interpolate(
    measured: AnnData,
    targets: AnnData | np.ndarray,
    *,
    key: str | None = None,
    layer: str | None = None,
    cell_type_key: str | None = None,
    method: Literal["gp", "kernel"] = "gp",
    max_distance: float | None = None,
    device: str = "cpu",
) -> AnnData:
    """Carry values from measured points to other points, with the model that :func:`impute` uses for types.

    Parameters
    ----------
    measured
        Points with x and y in ``obsm["spatial"]``, such as the nuclei that Slide-tags captured.
    targets
        An AnnData with positions in the same units, or an array of x and y. With several sections, both
        need the same section column.
    key
        What to carry: a column of ``obs`` (labels become probabilities) or an entry of ``obsm``. By default,
        ``X`` or ``layer``, as it is.
    layer
        The layer to use in place of ``X``.
    cell_type_key
        A column of both tables. Each target then draws only on measured points with its own label.
    method
        A Gaussian process on each point's 32 nearest neighbours, or a kernel smoother.
    max_distance
        Targets farther than this from every measured point get NaN. By default 1.25 typical spacings.
    device
        Where the Gaussian processes are solved.

    Returns
    -------
    Targets x values. ``obs["uncertainty"]`` is the share of the spatial variance that stays unknown.

    Examples
    --------
    >>> grid = np.mgrid[:10, :10].reshape(2, -1).T.astype(float)
    >>> measured = AnnData(grid[:, :1].copy(), obsm={"spatial": grid})
    >>> interpolate(measured, np.array([[4.5, 4.0], [99.0, 0.0]])).X.round(1).ravel().tolist()
    [4.5, nan]
    """
    require_one_of("method", method, ["gp", "kernel"])
    resolve_device(device)
    targets = targets if isinstance(targets, AnnData) else _as_points(targets)
    values, var = _values(measured, key, layer)
    if targets.n_obs * len(var) > _MOST_VALUES:
        raise NucleospotError(
            f"{targets.n_obs:,} targets x {len(var):,} values is over the limit of {_MOST_VALUES:,}. "
            "Choose fewer genes."
        )
    sources, places = _plane(measured, targets)
    result = np.full((targets.n_obs, len(var)), np.nan, np.float32)
    uncertainty = np.full(targets.n_obs, np.nan, np.float32)
    usable = np.isfinite(sources[:, 0]) & np.isfinite(np.asarray(values.sum(axis=1)).ravel())
    source_labels, target_labels = (_labels(table, cell_type_key) for table in (measured, targets))
    for label in pd.unique(source_labels[usable & pd.notna(source_labels)]):
        rows = in_curve_order(sources, usable & (source_labels == label))
        lattice = Lattice(sources[rows], typical_spacing(sources[rows]) or 1.0, np.ones(len(rows), bool))
        wanted = np.flatnonzero(np.isfinite(places[:, 0]) & (target_labels == label))
        anchors = lattice.anchors(places[wanted], max_distance)
        wanted, anchors = wanted[anchors >= 0], anchors[anchors >= 0]
        result[wanted], uncertainty[wanted] = _predict(
            lattice, values[rows], places[wanted], anchors, method, device
        )
    if values.min() >= 0:
        np.maximum(result, 0, out=result)
    if key in measured.obs and len(var) > 1:
        result /= result.sum(axis=1, keepdims=True)
    obs = targets.obs.assign(**{_keys.UNCERTAINTY: uncertainty})
    return AnnData(result, obs, var, obsm={_keys.SPATIAL: np.array(targets.obsm[_keys.SPATIAL])})


def _as_points(positions: np.ndarray) -> AnnData:
    positions = np.asarray(positions, float)
    return AnnData(
        obs=pd.DataFrame(index=np.arange(len(positions)).astype(str)), obsm={_keys.SPATIAL: positions}
    )


def _values(measured: AnnData, key: str | None, layer: str | None) -> tuple[Any, pd.DataFrame]:
    if key is None:
        require_one_of("layer", layer or "X", ["X", *(name for name in measured.layers if name)])
        matrix = measured.layers.get(layer) if layer in measured.layers and layer else measured.X
        return open_rows(matrix).read(0, measured.n_obs).astype(np.float32), measured.var.copy()
    if key in measured.obsm:
        table = pd.DataFrame(measured.obsm[key])
    elif key not in measured.obs:
        raise NucleospotError(
            f"There is no {key!r}. Set key to one of {listing([*measured.obs, *measured.obsm])}."
        )
    elif pd.api.types.is_float_dtype(measured.obs[key]):
        table = measured.obs[[key]]
    else:
        table = pd.get_dummies(measured.obs[key], dtype=float)
        table[measured.obs[key].isna().to_numpy()] = np.nan
    return table.to_numpy(np.float32), pd.DataFrame(index=table.columns.astype(str).to_numpy(object))


def _plane(measured: AnnData, targets: AnnData) -> list[np.ndarray]:
    ours, theirs = find_spots(measured), find_spots(targets)
    if np.isnan(ours.positions).all() or np.isnan(theirs.positions).all():
        raise NucleospotError("Both the measured points and the targets need x and y in obsm['spatial'].")
    sections = np.zeros(measured.n_obs + targets.n_obs, int)
    if len(ours.sections.categories) > 1 or len(theirs.sections.categories) > 1:
        if not set(theirs.sections.categories) <= set(ours.sections.categories):
            raise NucleospotError(
                f"The measured points are in the sections {listing(ours.sections.categories)}, and the "
                f"targets in {listing(theirs.sections.categories)}. Give both the same obs['section'], or "
                "pass one section at a time."
            )
        sections = pd.Categorical([*ours.sections, *theirs.sections]).codes
    return np.split(
        on_one_plane(np.concatenate([ours.positions, theirs.positions]), sections), [measured.n_obs]
    )


def _labels(table: AnnData, key: str | None) -> np.ndarray:
    if key is None:
        return np.zeros(table.n_obs, object)
    if key not in table.obs:
        raise NucleospotError(f"Both tables need obs[{key!r}], but one has only {listing(table.obs)}.")
    return table.obs[key].to_numpy(object, na_value=None)


def _predict(
    lattice: Lattice, values: Any, points: np.ndarray, anchors: np.ndarray, method: str, device: str
) -> tuple[np.ndarray, np.ndarray]:
    equal = np.ones(values.shape[0])
    with single_threaded():
        if method == "kernel":
            weights, uncertainty = gp.smoothing_weights(lattice, equal, points, anchors)
        else:
            strongest = np.argsort(-np.asarray(abs(values).sum(axis=0)).ravel(), kind="stable")[
                :_FITTED_COLUMNS
            ]
            kernel = gp.fit_kernel(lattice, _dense(values[:, strongest]), equal)
            weights, uncertainty = gp.gp_weights(
                lattice,
                kernel,
                equal,
                points,
                anchors,
                device=resolve_device(device),
                map_batches=map_threads,
            )
    return _dense(weights @ values), uncertainty


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix
