"""Find the table of spots, and where each spot lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from anndata import AnnData

from nucleospot import _keys
from nucleospot._core.polygons import centroids
from nucleospot._errors import NucleospotError, listing, warn
from nucleospot._slide.measures import are_piled
from nucleospot._store.records import Record, fingerprint

if TYPE_CHECKING:
    from spatialdata import SpatialData

ANNOTATION = "spatialdata_attrs"
_SECTION_COLUMNS = ("library_id", "section", "sample", "sample_id", "orig.ident", "slide", "slice", "batch")
_ONLY_SECTION = "spots"
_OUR_TABLES = (_keys.SPOT_PROPORTIONS, _keys.CELL_TABLE, _keys.SPOT_TYPE_EXPRESSION)


@dataclass(frozen=True)
class Spots:
    """The user's table, with a position and a section for each of its rows."""

    table: AnnData
    table_key: str | None
    positions: np.ndarray  # x, y in the spots' own units; NaN where unknown
    sections: pd.Categorical

    @property
    def regions(self) -> list[str]:
        """The elements that the table annotates."""
        return _regions(self.table) if self.table_key else []

    def fingerprint(self) -> str:
        return fingerprint("\n".join(self.table.obs_names.tolist()), self.positions, self.sections.codes)

    def annotate(self, result: AnnData) -> AnnData:
        """Label a result that has one row for each spot."""
        result.obs.index = self.table.obs_names.copy()
        result.obs[_keys.SECTION] = self.sections
        result.obsm[_keys.SPATIAL] = self.positions.copy()
        if self.regions:
            instances = self.table.obs[self.table.uns[ANNOTATION]["instance_key"]]
            result.obs[_keys.REGION] = _region_of_rows(self.table)
            result.obs[_keys.SPOT_ID] = instances.array.copy()
            annotate(result, self.regions, _keys.SPOT_ID)
        return result


def annotate(table: AnnData, regions: list[str], instance_key: str) -> None:
    """Declare which elements a table's rows describe."""
    table.uns[ANNOTATION] = {
        "region": regions[0] if len(regions) == 1 else regions,
        "region_key": _keys.REGION,
        "instance_key": instance_key,
    }


def find_spots(data: "AnnData | SpatialData", table_key: str | None = None) -> Spots:
    if isinstance(data, AnnData):
        return _unlinked(data, None)
    require_spatialdata(data)
    table_key = _choose_table(data, table_key)
    table = data.tables[table_key]
    regions = _regions(table)
    if not regions:
        return _unlinked(table, table_key)
    sections = _region_of_rows(table)
    instances = pd.Index(table.obs[table.uns[ANNOTATION]["instance_key"]])
    positions = _own_positions(table)
    for region in regions:
        rows = np.flatnonzero(sections == region)
        if (centres := _centres(data, region)) is not None:
            positions[rows] = _look_up(centres, instances[rows], region)
    if len(regions) == 1 and are_piled(positions, (named := _own_sections(table)).codes):
        sections = named  # several sections were put into one element
    return Spots(table, table_key, positions, sections)


def _unlinked(table: AnnData, table_key: str | None) -> Spots:
    spots = Spots(table, table_key, _own_positions(table), _own_sections(table))
    if len(spots.sections.categories) == 1 and _keys.SPATIAL in table.obsm and not table.obs_names.is_unique:
        warn(
            "Barcodes repeat, but no column names the sections, so all spots are taken for one. If there are "
            "several, name them in obs['library_id'], or spots of different sections will be neighbours."
        )
    return spots


def require_spatialdata(data: object) -> None:
    if not hasattr(data, "gen_elements"):
        raise NucleospotError(
            f"Expected a SpatialData object, but got {type(data).__name__}. Open a store with ns.io.read(), "
            "or make one from an AnnData and an image with ns.io.from_arrays()."
        )


def users_tables(sdata: "SpatialData") -> list[str]:
    """The tables that are not results of ours, or copies of them."""
    return [name for name, table in sdata.tables.items() if not _is_result(table)]


def _is_result(table: AnnData) -> bool:
    text = table.uns.get(_keys.RECORD)
    return isinstance(text, str) and Record.from_json(text).element.endswith(_OUR_TABLES)


def _choose_table(sdata: "SpatialData", table_key: str | None) -> str:
    names = users_tables(sdata)
    if table_key is not None:
        if table_key not in names:
            raise NucleospotError(
                f"There is no table of spots named {table_key!r}. Set table_key (--table-key) to one of: "
                f"{listing(names)}."
            )
        return table_key
    if not names:
        raise NucleospotError("The store has no table of counts. Make a store with ns.io.from_arrays().")
    on_circles = [name for name in names if any(_circles(sdata, sdata.tables[name]))]
    fitting = on_circles or names
    if len(fitting) > 1:
        raise NucleospotError(
            f"Several tables could hold the spots: {listing(fitting)}. Choose one with table_key "
            "(--table-key)."
        )
    return fitting[0]


def _circles(sdata: "SpatialData", table: AnnData) -> Iterator[bool]:
    return (region in sdata.shapes and "radius" in sdata.shapes[region] for region in _regions(table))


def _regions(table: AnnData) -> list[str]:
    column = table.uns.get(ANNOTATION, {}).get("region_key")
    return sorted(str(region) for region in table.obs[column].unique()) if column in table.obs else []


def _region_of_rows(table: AnnData) -> pd.Categorical:
    names = table.obs[table.uns[ANNOTATION]["region_key"]].astype("category")
    return pd.Categorical(names.cat.rename_categories(str), categories=_regions(table))


def _own_positions(table: AnnData) -> np.ndarray:
    if _keys.SPATIAL not in table.obsm:
        return np.full((table.n_obs, 2), np.nan)
    given = table.obsm[_keys.SPATIAL]
    if isinstance(given, pd.DataFrame) and {"x", "y"} <= set(given.columns):
        given = given[["x", "y"]]
    try:
        positions = np.array(given, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise NucleospotError(
            f"obsm['spatial'] does not hold numbers ({error}). It needs x and y as columns."
        ) from error
    if positions.ndim != 2 or positions.shape[1] < 2:
        raise NucleospotError(
            f"obsm['spatial'] has the shape {positions.shape}. It needs x and y as columns."
        )
    positions = np.ascontiguousarray(positions[:, :2])
    positions[~np.isfinite(positions).all(axis=1)] = np.nan
    return positions


def _own_sections(table: AnnData) -> pd.Categorical:
    declared = table.uns.get(ANNOTATION, {}).get("region_key")
    for column in (declared, *_SECTION_COLUMNS):
        if column in table.obs and 1 < table.obs[column].nunique() <= table.n_obs / 2:
            return pd.Categorical([str(value) for value in table.obs[column]])
    return pd.Categorical.from_codes(np.zeros(table.n_obs, np.int8), [_ONLY_SECTION])


def _centres(sdata: "SpatialData", region: str) -> pd.DataFrame | None:
    if region in sdata.points:
        return sdata.points[region][["x", "y"]].compute()
    if region in sdata.shapes:
        return pd.DataFrame(centroids(sdata.shapes[region]), index=sdata.shapes[region].index)
    return None


def _look_up(centres: pd.DataFrame, instances: pd.Index, region: str) -> np.ndarray:
    if not centres.index.is_unique:
        repeated = centres.index[centres.index.duplicated()].unique()
        raise NucleospotError(f"{region!r} repeats the ids {listing(repeated)}. Give each spot its own id.")
    if len(instances) and not instances.isin(centres.index).any():
        raise NucleospotError(
            f"The table's ids, such as {instances[:3].tolist()}, are not those of {region!r}, such as "
            f"{centres.index[:3].tolist()}. Give the table's instance_key the values of that element's index."
        )
    return centres.reindex(instances).to_numpy(dtype=np.float64)
