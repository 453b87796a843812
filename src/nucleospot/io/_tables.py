"""Make the names and the text of a table fit for storing."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from anndata import AnnData
from spatialdata import sanitize_table
from spatialdata._core.validation import validate_table_attr_keys

from nucleospot._errors import warn


def mend_keys(table: AnnData) -> None:
    """Rename, in a copy of ours, the columns and other keys that a SpatialData refuses."""

    def keys() -> set[str]:
        slots = ("obs", "var", "obsm", "varm", "obsp", "varp", "layers", "uns")
        return {f"{slot}[{key!r}]" for slot in slots for key in getattr(table, slot)}

    table.obs.columns, table.var.columns = table.obs.columns.map(str), table.var.columns.map(str)
    try:
        validate_table_attr_keys(table)
    except ValueError:
        before = keys()
        sanitize_table(table)
        warn(
            f"A SpatialData cannot hold the names {', '.join(sorted(before - keys()))}. Its copy of the "
            f"table has {', '.join(sorted(keys() - before))} instead."
        )


def plain_text(frame: pd.DataFrame) -> pd.DataFrame:
    """anndata 0.12 reads the string type of files from later releases, but refuses to write it."""

    def plain(values: Any) -> Any:
        if isinstance(values.dtype, pd.CategoricalDtype):
            return values.cat.rename_categories(plain(values.cat.categories))
        return (
            values.astype(object)
            if isinstance(values.dtype, pd.StringDtype) and not values.hasnans
            else values
        )

    columns = {name: plain(column).array for name, column in frame.items()}
    return pd.DataFrame(columns, index=plain(frame.index))


def unused(name: str, names: Iterable[object]) -> str:
    """The user's own columns, such as an anatomical "region", keep their values."""
    taken = {str(column).lower() for column in names}
    while name in taken:
        name = f"spot_{name}"
    return name
