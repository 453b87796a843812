"""Open the slide and the reference, and check a run against what the store holds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from anndata import AnnData
from spatialdata import SpatialData

from nucleospot._errors import NucleospotError, listing
from nucleospot._pipeline.plan import Options, Plan, plan_run
from nucleospot._slide.reference import Reference, ReferenceLike, load_reference
from nucleospot._slide.spots import ANNOTATION
from nucleospot._store import journal
from nucleospot._store.location import StoreLike, locate, options_for, storage_errors
from nucleospot._store.reading import Stored, read_store, require_store, store_of, stored_elements
from nucleospot._store.records import records_of
from nucleospot._store.tables import replace_counts
from nucleospot._store.writing import (
    require_replaceable,
    require_writable,
    transaction,
)
from nucleospot.io._tables import mend_keys


def prepare(
    store: StoreLike | SpatialData | AnnData,
    reference: ReferenceLike,
    overwrite: bool,
    storage_options: Mapping[str, Any] | None,
    options: dict[str, Any],
) -> tuple[Plan, dict[str, Stored]]:
    """The checked plan, and what the store holds now."""
    settings = known_options(options)
    sdata = open_slide(store, storage_options, recover=True)
    loaded = open_reference(reference, settings, store_of(sdata), storage_options)
    plan, before = checked_plan(sdata, loaded, settings)
    require_room(plan, before, overwrite)
    return plan, before


def known_options(options: dict[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    if unknown := sorted(options.keys() - known):
        raise NucleospotError(f"run has no option {listing(unknown)}. It has {listing(known, most=30)}.")
    return Options(**options)


def open_reference(
    reference: ReferenceLike, settings: Options, location: Any, storage_options: Mapping[str, Any] | None
) -> Reference:
    with _reading(location):
        return load_reference(
            reference,
            settings.cell_type_key,
            layer=settings.reference_layer,
            storage_options=options_for(reference, location, storage_options),
        )


def checked_plan(
    sdata: SpatialData, reference: Reference, settings: Options
) -> tuple[Plan, dict[str, Stored]]:
    location = store_of(sdata)
    with _reading(location):
        before = stored_elements(location) if location else {}
        return plan_run(sdata, reference, settings), before


def require_room(plan: Plan, before: dict[str, Stored], overwrite: bool) -> None:
    held = {name: Stored("", record) for name, record in records_of(plan.sdata).items()}
    require_replaceable(held | before, plan.to_write, overwrite=overwrite)
    if (location := store_of(plan.sdata)) and plan.to_write:
        require_writable(location)


@contextmanager
def _reading(location: Any) -> Iterator[None]:
    with storage_errors(location or locate("."), "Check that the store and the reference can be read."):
        yield


def open_slide(
    store: StoreLike | SpatialData | AnnData, storage_options: Mapping[str, Any] | None, *, recover: bool
) -> SpatialData:
    if isinstance(store, SpatialData):
        return store
    if isinstance(store, AnnData):
        table = replace_counts(store, store.X)
        table.uns.pop(ANNOTATION, None)
        mend_keys(table)
        return SpatialData(tables={"table": table})
    location = locate(store, storage_options)
    require_store(location)
    if recover and journal.is_pending(location):
        with transaction(location):
            pass
    return read_store(location)
