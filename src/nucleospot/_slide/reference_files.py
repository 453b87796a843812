"""Open a reference file, local or by URL, and read no more of it than its labels and genes."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import pandas as pd

from nucleospot._errors import NucleospotError, listing
from nucleospot._slide.counts import RAW
from nucleospot._slide.labels import require_column
from nucleospot._slide.signature_table import read_signature_table
from nucleospot._store.location import RANDOM_ACCESS, shown

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
_FORMS = "an .h5ad file, an AnnData zarr folder, or a signature table as CSV or TSV"


def open_reference(url: str, storage_options: Mapping[str, Any] | None = None) -> Any:
    """A signature table as a DataFrame, or the root group of an AnnData file."""
    import fsspec
    import h5py
    import zarr

    path = shown(url)
    name = url.partition("?")[0].rstrip("/").lower()
    try:
        system, place = fsspec.url_to_fs(url, **(storage_options or {}))
        local = "file" in system.protocol
        if not name.endswith(".zarr") or local:  # a web server need not list its folders
            _require_present(system, place, path, local)
        if name.removesuffix(".gz").endswith(_TABLE_SUFFIXES):
            with system.open(place, "rt", compression="infer", encoding="utf-8-sig") as file:
                return read_signature_table(file, path)
        if name.endswith(".zarr") or (not name.endswith(".h5ad") and system.isdir(place)):
            return zarr.open_group(
                place if local else url,
                mode="r",
                storage_options=None if local else dict(storage_options or {}),
            )
        return h5py.File(place if local else system.open(place, "rb", **RANDOM_ACCESS), "r")
    except NucleospotError:
        raise
    except UnicodeDecodeError as error:
        raise NucleospotError(f"The reference {path!r} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except (OSError, ValueError, ImportError, EOFError) as error:
        raise NucleospotError(
            f"The reference {path!r} cannot be read ({shown(error)}). It must be {_FORMS}."
        ) from error


def _require_present(system: Any, place: str, path: str, local: bool) -> None:
    if system.exists(place):
        return
    folder = str(PurePosixPath(place).parent)
    beside = ""
    if local and system.isdir(folder):
        names = sorted(PurePosixPath(each).name for each in system.ls(folder, detail=False))
        beside = f" Its folder holds {listing(names)}."
    raise NucleospotError(f"The reference {path!r} does not exist.{beside} Check the path (--reference).")


def open_cells(root: Any, cell_type_key: str | None) -> tuple[Any, dict[str, tuple[Any, pd.DataFrame]]]:
    """The cells' labels, and each slot's unread matrix and genes."""
    from anndata.io import read_elem, sparse_dataset

    def matrix(stored: Any) -> Any:
        return stored if hasattr(stored, "dtype") else sparse_dataset(stored)

    if "obs" not in root or "column-order" not in root["obs"].attrs:
        raise NucleospotError(f"The reference is not an AnnData of format 0.7 or later. It must be {_FORMS}.")
    obs, var = root["obs"], read_elem(root["var"])
    key = require_column(cell_type_key, obs.attrs["column-order"])
    # Before format 0.8, a column's categories were stored apart from it.
    labels = read_elem(obs)[key] if "__categories" in obs else read_elem(obs[key])
    slots = {"X": (matrix(root["X"]), var)} if "X" in root else {}
    if "layers" in root:
        slots |= {name: (matrix(root["layers"][name]), var) for name in sorted(root["layers"])}
    if "raw" in root and not hasattr(root["raw"], "dtype"):
        slots[RAW] = (matrix(root["raw"]["X"]), read_elem(root["raw"]["var"]))
    return labels, slots
