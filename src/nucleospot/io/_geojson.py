"""Write typed outlines in the form that QuPath 0.4 and later import."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from anndata import AnnData
from spatialdata import SpatialData

from nucleospot import _keys
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide.cells import nucleus_records, outline_regions
from nucleospot._slide.palette import type_colours
from nucleospot._store.records import record_of
from nucleospot._tiling.progress import progress

_CELLS_AT_ONCE = 10_000
_DECIMALS = 2


def write_geojson(
    sdata: SpatialData, table: AnnData, rows: np.ndarray, key_added: str | None, file: Path
) -> None:
    obs = table.obs[rows]
    nuclei, outlines = _elements(sdata, obs, key_added)
    colours = type_colours(table.uns[_keys.CELL_TYPES])
    colours = type_colours(obs[_keys.CELL_TYPE].unique()) | colours  # the user may have renamed types
    with file.open("w", encoding="utf-8") as stream:
        stream.write('{"type":"FeatureCollection","features":[\n')
        for start in progress("Writing outlines", iterable=range(0, len(obs), _CELLS_AT_ONCE)):
            features = _features(sdata, obs.iloc[start : start + _CELLS_AT_ONCE], nuclei, outlines, colours)
            stream.write(",\n" * bool(start) + ",\n".join(features))
        stream.write("\n]}\n")


def _elements(sdata: SpatialData, obs: pd.DataFrame, key_added: str | None) -> tuple[str, str]:
    """The names of the section's nuclei and of its widest outlines."""
    sections = obs[_keys.SECTION].unique()
    if len(sections) != 1:
        raise NucleospotError(
            "A GeoJSON file holds the outlines on one image. Set section (--section) to one of "
            f"{listing(sections)}."
        )
    cells = record_of(sdata, _keys.element_name(_keys.CELL_TABLE, key_added))
    for name, record in nucleus_records(sdata, key_added).items():
        if record.parameters["section"] == sections[0] and cells and record.fingerprint in cells.parents:
            names = name, outline_regions(sdata, key_added)[sections[0]]
            if all(obs[_keys.CELL_ID].isin(sdata[each].index).all() for each in names):
                return names
    raise NucleospotError("The outlines that the cell table was made from are gone. Repeat the run.")


def _features(
    sdata: SpatialData, obs: pd.DataFrame, nuclei: str, outlines: str, colours: dict[str, str]
) -> Iterator[str]:
    ids, is_grown = obs[_keys.CELL_ID], outlines != nuclei
    shapes = [f'"geometry":{text}' for text in _geometries(sdata[outlines], ids)]
    if is_grown:
        pairs = zip(shapes, _geometries(sdata[nuclei], ids), strict=True)
        shapes = [f'{shape},"nucleusGeometry":{text}' for shape, text in pairs]
    columns = (
        obs[name].tolist() for name in (_keys.CELL_ID, _keys.CELL_TYPE, _keys.CONFIDENCE, _keys.ORIGIN)
    )
    for shape, cell, label, confidence, origin in zip(shapes, *columns, strict=True):
        properties = {
            "objectType": "cell" if is_grown else "detection",
            "classification": {"name": str(label), "color": list(bytes.fromhex(colours[str(label)][1:]))},
            "measurements": {
                _keys.CELL_ID: cell,
                _keys.CONFIDENCE: round(confidence, 4),
                _keys.MEASURED: int(origin == _keys.MEASURED),
            },
        }
        yield f'{{"type":"Feature",{shape},"properties":{json.dumps(properties)}}}'


def _geometries(shapes: pd.DataFrame, ids: pd.Series) -> np.ndarray:
    exact = shapes.geometry.loc[ids.to_numpy()].to_numpy()
    short = shapely.transform(exact, lambda points: points.round(_DECIMALS))
    return shapely.to_geojson(np.where(shapely.is_valid(short), short, exact))  # rounding can cross edges
