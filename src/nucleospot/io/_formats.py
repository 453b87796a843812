"""Write tables as CSV, Parquet and .h5ad."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
from anndata import AnnData

from nucleospot._slide.spots import ANNOTATION
from nucleospot._store.counts import write_counts
from nucleospot._store.staging import quiet_spatialdata
from nucleospot._store.tables import replace_counts
from nucleospot._tiling.threads import stream_blocks
from nucleospot.io._tables import plain_text

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t(ember)?)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?"
)
_FIGURES = r"[\d\s.,:/%$€£()+-]"
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@#'\uff1d\uff0b\uff0d\uff20]")
_VALUE = re.compile(
    rf"(?=.*\d){_FIGURES}*((e|t|[ap]m?|{_MONTH}){_FIGURES}*)?|\s*(true|false)\s*", re.IGNORECASE
)
_WHOLE = re.compile(r"0|[1-9][0-9]{0,10}")  # a spreadsheet shows and saves these unchanged


def as_spreadsheet_text(label: object) -> str:
    """Put an apostrophe before what a spreadsheet would compute, or turn into a date or another number.

    >>> [as_spreadsheet_text(label) for label in ["T cell", "12", "=1+1", "MARCH1", "007"]]
    ['T cell', '12', "'=1+1", "'MARCH1", "'007"]
    """
    text = str(label)
    is_changed = not _WHOLE.fullmatch(text) and (_FORMULA.match(text) or _VALUE.fullmatch(text))
    return f"'{text}" if is_changed else text


def write_csv(frame: pd.DataFrame, file: Path) -> None:
    import pyarrow as pa
    from pyarrow import csv as arrow_csv

    columns = {
        as_spreadsheet_text(name): column
        if pd.api.types.is_numeric_dtype(column)
        else column.map(as_spreadsheet_text, na_action="ignore").astype(object)
        for name, column in frame.items()
    }
    with file.open("wb") as stream:
        stream.write("\ufeff".encode())  # Excel takes a file without this mark for Latin-1
        arrow_csv.write_csv(pa.Table.from_pandas(pd.DataFrame(columns), preserve_index=False), stream)


def write_parquet(frame: pd.DataFrame, file: Path) -> None:
    frame.to_parquet(file, index=False)


def write_h5ad(table: AnnData, rows: np.ndarray, file: Path) -> None:
    """Write the chosen rows, holding one block of counts at a time."""
    rest = replace_counts(table, None)[rows].copy()
    rest.uns.pop(ANNOTATION, None)
    rest.obs, rest.var = plain_text(rest.obs), plain_text(rest.var)
    with quiet_spatialdata(), h5py.File(file, "w") as root:
        anndata.io.write_elem(root, "/", rest)
        blocks = _chosen(stream_blocks(table.X, "Writing the counts"), rows)
        write_counts(root, blocks, rest.shape, table.X.dtype)


def _chosen(blocks: Iterable[Any], rows: np.ndarray) -> Iterator[Any]:
    for block in blocks:
        chosen, rows = np.split(rows, [block.shape[0]])
        yield block if chosen.all() else block[chosen]
