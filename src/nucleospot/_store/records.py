"""The record that marks an element as ours, and says how it was made."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from nucleospot import __version__, _keys
from nucleospot._errors import NucleospotError, listing

if TYPE_CHECKING:
    from anndata import AnnData
    from spatialdata import SpatialData


@dataclass(frozen=True)
class Record:
    """How a result was made. It is stored as JSON text, so labels in it never become zarr keys."""

    step: str
    parameters: dict[str, Any]
    inputs: dict[str, str]  # the fingerprint of each input
    parents: list[str] = field(default_factory=list)  # fingerprints of the records that it builds on
    warnings: list[str] = field(default_factory=list)  # of the whole run, up to this result
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    element: str = ""  # a copy that the user keeps under another name is theirs
    version: str = __version__
    format_version: int = _keys.FORMAT_VERSION

    @property
    def fingerprint(self) -> str:
        """Equal for two results of the same step, options and inputs."""
        return fingerprint(self.step, self.parameters, self.inputs, self.parents, self.version)

    def extended(self, step: str, **parameters: Any) -> "Record":
        """The record of this result once a later step has added to it."""
        return replace(self.renewed(), parameters={**self.parameters, step: parameters})

    def without(self, step: str) -> "Record":
        return replace(self, parameters={key: value for key, value in self.parameters.items() if key != step})

    def renewed(self) -> "Record":
        """The same record for an element that has changed, and so must be written again."""
        return replace(self, run=uuid.uuid4().hex)

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=_plain)

    @classmethod
    def from_json(cls, text: str) -> "Record":
        fields = json.loads(text)
        if fields["format_version"] > _keys.FORMAT_VERSION:
            raise NucleospotError(
                f"{fields['element']!r} was written by nucleospot {fields['version']} in format "
                f"{fields['format_version']}, and this release reads up to format {_keys.FORMAT_VERSION}. "
                "Upgrade nucleospot."
            )
        return cls(**fields)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def fingerprint(*parts: Any) -> str:
    """A short digest of numeric arrays and of anything that JSON can hold."""
    digest = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(json.dumps(part, default=_plain, sort_keys=True).encode())
    return digest.hexdigest()


def _metadata(element: Any) -> Any:
    return element.uns if hasattr(element, "obsm") else element.attrs


def stamp(element: Any, name: str, record: Record) -> None:
    _metadata(element)[_keys.RECORD] = replace(record, element=name).to_json()


def record_of(sdata: "SpatialData", name: str) -> Record | None:
    """The record of one of our elements; None if the element is absent or the user's."""
    if name not in sdata:
        return None
    return parse_record(_metadata(sdata[name]).get(_keys.RECORD) or _labels_record(sdata, name), name)


def records_of(sdata: "SpatialData") -> dict[str, Record]:
    """Each of our elements in the object, by name."""
    return {name: record for _, name, _ in sdata.gen_elements() if (record := record_of(sdata, name))}


def parse_record(text: object, name: str) -> Record | None:
    record = Record.from_json(text) if isinstance(text, str) else None
    return record if record and record.element == name else None


def _labels_record(sdata: "SpatialData", name: str) -> object:
    """spatialdata's reader drops the attrs of labels, so look in the group that backs them."""
    if name not in sdata.labels or sdata.path is None:
        return None
    import zarr
    from spatialdata import get_dask_backing_files

    folder = (Path(sdata.path) / "labels" / name).resolve()
    if not any(Path(file).resolve().is_relative_to(folder) for file in get_dask_backing_files(sdata[name])):
        return None
    return zarr.open_group(folder, mode="r").attrs.get(_keys.RECORD)


def refuse_taken(names: list[str]) -> None:
    if names:
        raise NucleospotError(
            f"The store already has elements that nucleospot did not make: {listing(names)}. They are never "
            "replaced. Give the results a prefix with key_added (--key-added)."
        )


def require_free(sdata: "SpatialData", names: Iterable[str]) -> None:
    """Refuse, before computing, names that are not allowed or that the user's own elements hold."""
    # Stores travel to file systems that ignore letter case.
    held = {name.lower(): name for _, name, _ in sdata.gen_elements()}
    names = list(names)
    for name in names:
        if name.startswith(("__", ".")) or not all(letter.isalnum() or letter in "_-." for letter in name):
            raise NucleospotError(
                f"{name!r} cannot name an element. Start key_added (--key-added) with a letter, and use only "
                "letters, digits, '_', '-' and '.'."
            )
    clashes = [(name, held[name.lower()]) for name in names if name.lower() in held]
    refuse_taken([holder for name, holder in clashes if holder != name or not record_of(sdata, holder)])


def add_element(sdata: "SpatialData", name: str, element: Any, record: Record) -> None:
    """Put a result into the object in memory. Only an earlier result of ours gives way."""
    require_free(sdata, [name])
    stamp(element, name, record)
    sdata[name] = element


def deliver_table(
    sdata: "SpatialData", name: str, table: "AnnData", record: Record, inplace: bool
) -> "AnnData | None":
    """Add a table to the object, or return it."""
    if inplace:
        add_element(sdata, name, table, record)
        return None
    stamp(table, name, record)
    return table
