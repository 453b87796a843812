"""Put the report together, and write it."""

import base64
import hashlib
from collections.abc import Mapping
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
from spatialdata import SpatialData
from upath import UPath

from nucleospot import __version__, _keys, get
from nucleospot._errors import NucleospotError, listing
from nucleospot._store.location import StoreLike, locate, options_for, storage_errors
from nucleospot._store.reading import read_store, store_of
from nucleospot._store.records import records_of
from nucleospot.io._files import new_file
from nucleospot.pl import _charts, _spots
from nucleospot.pl._report import facts, figures
from nucleospot.pl._scene import Scene, find_scenes

_MARK = b'<meta name="generator" content="nucleospot'
_MOST_PICTURED_SECTIONS = 8
_MOST_CHARTED_TYPES = 60


def report(
    store: StoreLike | SpatialData,
    out: StoreLike,
    *,
    key_added: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write one HTML file that shows a run's inputs, warnings and results, with a map to explore.

    It works offline, and holds no paths and no credentials. It does hold a picture of the tissue.

    Parameters
    ----------
    store
        A SpatialData with results, or the path or URL of its store.
    out
        The path or URL of the file. An earlier report there is replaced.
    key_added
        The prefix that the results were given.
    overwrite
        Replace a file that is not a report.
    storage_options
        For the file system of the store's URL, and of the report's if it is of the same kind.
    """
    source = store_of(store) if isinstance(store, SpatialData) else locate(store, storage_options)
    target = locate(out, options_for(out, source, storage_options))
    with new_file(target, overwrite=overwrite or _is_replaceable(target)) as file:
        sdata = store if isinstance(store, SpatialData) else read_store(locate(store, storage_options))
        with storage_errors(source or target, "Check that the store is whole, and can be read."):
            page = _render(_contents(sdata, key_added) | {"title": source.name if source else "A slide"})
        file.write_bytes(page.encode(errors="replace"))


def _is_replaceable(target: UPath) -> bool:
    """An earlier report or an empty file."""
    with storage_errors(target, "Check the folder or bucket, and your permission to read it."):
        if not target.is_file():
            return False
        with target.open("rb") as file:
            start = file.read(300)
    return _MARK in start or not start


def _contents(sdata: SpatialData, key_added: str | None) -> dict[str, Any]:
    records = facts.our_records(sdata, key_added)
    if not records:
        raise NucleospotError(
            "There are no results to report. Run 'nucleospot run' or ns.run() first, and give the "
            f"same key_added (--key-added) here. Results in the store: {listing(records_of(sdata))}."
        )
    warnings = facts.warnings_of(records)
    try:
        scenes = find_scenes(sdata, key_added)
    except NucleospotError as error:
        scenes = find_scenes(sdata, key_added, image=False)
        warnings.append(f"This report shows no image. {facts.without_places(str(error))}")
    has_shares = _keys.element_name(_keys.SPOT_PROPORTIONS, key_added) in records
    shares = get.proportions(sdata, key_added=key_added) if has_shares else None
    name = _keys.element_name(_keys.CELL_TABLE, key_added)
    cells = sdata[name] if name in records else None
    pictured = scenes[:_MOST_PICTURED_SECTIONS]
    fit = facts.fit(sdata, key_added) if has_shares else None
    return {
        "overview": facts.overview(scenes, records, cells),
        "warnings": warnings,
        "settings": {name: facts.settings(record) for name, record in records.items()},
        "types": facts.type_table(shares, cells),
        "map": figures.map_data(scenes, shares, cells),
        "samples": {scene.name: figures.segmentation_samples(scene) for scene in pictured if scene.nuclei},
        "unpictured": len(scenes) - len(pictured),
        "charts": _type_charts(scenes, shares.shape[1]) if shares is not None else {},
        "fit": fit,
        "fit_maps": {scene.name: _fit_map(scene) for scene in pictured if fit and len(scene.spots[0])},
    }


def _type_charts(scenes: list[Scene], n_types: int) -> dict[str, str]:
    if n_types > _MOST_CHARTED_TYPES:
        return {}
    sdata, key_added, side = scenes[0].data, scenes[0].key_added, 2.6 + 0.2 * max(n_types, 8)
    plots: dict[str, tuple[Any, tuple[float, float]]] = {
        "Marker genes": (
            partial(_charts.signatures, n_genes=max(min(60 // n_types, 5), 1)),
            (10, side - 0.6),
        ),
        "Co-localisation": (_charts.colocalization, (side + 1, side)),
    }
    if len(scenes) > 1:
        plots["Sections"] = (_charts.composition, (5 + 0.4 * len(scenes), 4.5))
    return {
        name: figures.figure(partial(plot, sdata, key_added=key_added), size)
        for name, (plot, size) in plots.items()
    }


def _fit_map(scene: Scene) -> str:
    options: Any = {"key_added": scene.key_added, "section": scene.name, "image": scene.image_key is not None}
    return figures.figure(partial(_spots.fit_quality, scene.data, **options), (5.8, 4.6), "jpeg")


def _render(contents: dict[str, Any]) -> str:
    template, style, script = (
        (files(__package__) / name).read_text("utf-8") for name in ("page.html", "page.css", "map.js")
    )
    # The page's policy lets this one script run, and lets nothing be fetched.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        contents, style=style, script=script, digest=digest, version=__version__
    )
