"""Maps of the cells."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd
import shapely
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array

from nucleospot import _keys
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide.cells import nucleus_records
from nucleospot._slide.genes import similar_genes
from nucleospot._slide.palette import type_colours
from nucleospot._slide.spots import require_spatialdata
from nucleospot._slide.transforms import apply
from nucleospot.pl._colours import ORIGIN_COLOURS, Categories, Numbers, Palette, with_palette
from nucleospot.pl._maps import (
    MOST_SHAPES,
    Colouring,
    Panels,
    View,
    ViewOptions,
    draw_dots,
    draw_maps,
    in_view,
)
from nucleospot.pl._picture import Box, box_around
from nucleospot.pl._scene import Scene, cell_table
from nucleospot.pl._spots import as_list

if TYPE_CHECKING:
    from spatialdata import SpatialData

_CELL_MICRONS = 12.0
NUCLEUS_MICRONS = 6.0
_MARGIN_MICRONS = 25.0
_MOST_OUTLINED = 5_000  # with more in view, lines would hide the image
_MOST_CATEGORIES = 1_000
_LINE_COLOURS = {"nuclei": "#00e33d", "cells": "#ffd400"}


def cells(
    sdata: "SpatialData",
    color: str | Sequence[str] = _keys.CELL_TYPE,
    *,
    groups: object | Sequence[object] | None = None,
    palette: Palette = None,
    cmap: Any = "viridis",
    vmin: float | None = None,
    vmax: float | None = None,
    **view: Unpack[ViewOptions],
) -> Panels:
    """Map the cells over the image: as their outlines or, with over 30,000 in view, as dots.

    Parameters
    ----------
    sdata
        After :func:`~nucleospot.run`, or the steps up to :func:`~nucleospot.tl.assign_cell_types`.
    color
        Columns of the cell table's ``obs``, such as ``"origin"`` and ``"confidence"``, or genes. A gene shows
        the values of :func:`nucleospot.get.expression`, which are inferred.
    groups
        Show only these categories or, for numbers and genes, only cells of these types.
    palette
        Colours by category, a list of colours, or the name of a colour map.
    cmap, vmin, vmax
        The colours of numbers, and the values that get the first and the last.
    **view
        The :ref:`options of every map <map-options>`.
    """
    options = View(**view)
    table, names = cell_table(sdata, options.key_added), as_list(color)
    chosen = None if groups is None else as_list(groups)
    genes = _expression(sdata, table, [name for name in names if name not in table.obs], options.key_added)
    colourings: list[Colouring] = []
    shown = np.ones(table.n_obs, bool)
    for name in names:
        values = table.obs[name] if name in table.obs else genes[name]
        if values.dtype.kind not in "iuf":
            colourings.append(categories(table, name, palette, chosen))
            continue
        if chosen is not None:
            shown = categories(table, _keys.CELL_TYPE, None, chosen).codes >= 0
        usual = (0, 1) if name == _keys.CONFIDENCE else (None, None)
        low, high = usual[0] if vmin is None else vmin, usual[1] if vmax is None else vmax
        unit = "" if name in table.obs else "expected counts"
        colourings.append(Numbers.of(name, values.where(shown), cmap, low, high, unit))

    def draw(ax: Axes, scene: Scene, box: Box, colouring: Colouring) -> None:
        rows, points = scene.cells()
        visible = in_view(points, box, in_units(scene, _MARGIN_MICRONS))
        kept = visible & shown[rows] if isinstance(colouring, Numbers) else visible
        rows, points = rows[kept], points[kept]
        if visible.sum() > MOST_SHAPES:
            draw_dots(ax, box, points, in_units(scene, _CELL_MICRONS), colouring.rgba(rows))
            return
        grown = scene.shapes(_keys.CELL_BOUNDARIES)
        shapes = scene.shapes(_keys.NUCLEUS_BOUNDARIES) if grown is None else grown
        rings, owners = _rings(scene, shapes, table.obs[_keys.CELL_ID].iloc[rows])
        width = 0.3 if visible.sum() < 1_500 else 0
        rgba = colouring.rgba(rows[owners])
        edges = np.where([True, True, True, False], 1.0, rgba)
        ax.add_collection(PolyCollection(rings, fc=rgba, ec=edges, lw=width), autolim=False)

    return draw_maps(options, segmented_scenes(sdata, options), colourings, tissue_extent, draw)


def outlines(sdata: "SpatialData", *, palette: Palette = None, **view: Unpack[ViewOptions]) -> Panels:
    """Draw the outlines of nuclei and cells over the image. With over 5,000 in view, nuclei are dots.

    Parameters
    ----------
    sdata
        After :func:`~nucleospot.im.segment_nuclei`.
    palette
        Colours for ``"nuclei"`` and ``"cells"``. A mapping that names only one draws only that one.
    **view
        The :ref:`options of every map <map-options>`. Zoom in with ``crop_coord``.
    """
    options = View(**view)
    return draw_outlines(segmented_scenes(sdata, options), options, palette)


def draw_outlines(scenes: list[Scene], options: View, palette: Palette = None) -> Any:
    colours = with_palette(_LINE_COLOURS, palette)
    bases = {"nuclei": _keys.NUCLEUS_BOUNDARIES, "cells": _keys.CELL_BOUNDARIES}
    wanted = [kind for kind in bases if not isinstance(palette, dict) or kind in palette]
    drawn: dict[str, str] = {}  # filled before the legend is made

    def draw(ax: Axes, scene: Scene, box: Box, _: Categories) -> None:
        centres = scene.centres[in_view(scene.centres.to_numpy(), box, in_units(scene, _MARGIN_MICRONS))]
        if len(centres) > _MOST_OUTLINED:
            rgba = np.broadcast_to(to_rgba_array(colours["nuclei"]), (len(centres), 4))
            draw_dots(ax, box, centres.to_numpy(), in_units(scene, NUCLEUS_MICRONS), rgba)
            drawn["nuclei"] = colours["nuclei"]
            return
        for kind in wanted:
            if (shapes := scene.shapes(bases[kind])) is not None:
                width = float(np.clip(16 / np.sqrt(len(centres) + 1), 0.25, 1))
                rings = _rings(scene, shapes, centres.index)[0]
                ax.add_collection(PolyCollection(rings, fc="none", ec=colours[kind], lw=width), autolim=False)
                drawn[kind] = colours[kind]

    key = Categories("Outlines", np.empty(0, int), drawn)
    return draw_maps(options, scenes, [key], cell_extent, draw, image_alpha=1)


def segmented_scenes(sdata: "SpatialData", view: View) -> list[Scene]:
    require_spatialdata(sdata)
    scenes = view.scenes(sdata) if nucleus_records(sdata, view.key_added) else []
    if not any(scene.nuclei for scene in scenes):
        raise NucleospotError(
            "There are no nuclei to draw. Run ns.im.segment_nuclei() first, and pass the same key_added here."
        )
    return [scene for scene in scenes if scene.nuclei]


def in_units(scene: Scene, microns: float) -> float:
    return microns / (scene.microns_per_unit or 1)


def cell_extent(scene: Scene) -> Box:
    return box_around(scene.centres.to_numpy(), in_units(scene, _MARGIN_MICRONS))


def tissue_extent(scene: Scene) -> Box:
    """Every typed cell and nearly all others, so that a few specks on the glass do not shrink the map."""
    rows, points = scene.cells()
    if not len(rows):
        return cell_extent(scene)
    typed = (cell_table(scene.data, scene.key_added).obs[_keys.ORIGIN] != _keys.UNASSIGNED).to_numpy()[rows]
    usual = np.quantile(points, [0.005, 0.995], axis=0)
    return box_around(np.vstack([points[typed], usual]), in_units(scene, _MARGIN_MICRONS))


def categories(table: AnnData, name: str, palette: Palette = None, groups: Any = None) -> Categories:
    """A column in the colours that scanpy would give it, where it has stored some."""
    values = pd.Categorical(table.obs[name])
    present = [str(category) for category in values.categories]
    if len(present) > _MOST_CATEGORIES:
        raise NucleospotError(
            f"{name!r} has {len(present):,} categories, too many to colour. Choose another."
        )
    if name == _keys.ORIGIN:
        colours = ORIGIN_COLOURS | type_colours(set(present) - set(ORIGIN_COLOURS))
    else:
        known = table.uns[_keys.CELL_TYPES] if name == _keys.CELL_TYPE else ()
        colours = type_colours([*known, *present])
    if len(stored := table.uns.get(f"{name}_colors", ())) == len(present):
        colours |= dict(zip(present, stored, strict=True))
    return Categories.of(name, values, with_palette(colours, palette), groups)


def _expression(sdata: "SpatialData", table: AnnData, genes: list[str], key_added: str | None) -> Any:
    if missing := [name for name in genes if name not in table.var_names]:
        raise NucleospotError(
            f"{listing(missing)} is neither a column nor a gene of the cell table. Its columns are "
            f"{listing(table.obs.columns, most=30)}, and its genes look like "
            f"{similar_genes(missing[0], table.var_names)}."
        )
    if not genes:
        return {}
    from nucleospot.get._expression import expression

    return expression(sdata, list(dict.fromkeys(genes)), key_added=key_added)


def _rings(scene: Scene, shapes: Any, ids: Any) -> tuple[list[np.ndarray], np.ndarray]:
    """The outer ring of each part of these shapes, and the place in `ids` that it belongs to."""
    parts, owners = shapely.get_parts(np.asarray(shapes.geometry.reindex(ids).array), return_index=True)
    rings = shapely.get_exterior_ring(parts)
    points = apply(scene.to_units(shapes), shapely.get_coordinates(rings))
    return np.split(points, shapely.get_num_coordinates(rings).cumsum())[:-1], owners
