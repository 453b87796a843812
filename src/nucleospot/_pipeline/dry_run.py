"""Say what a run would do, and all that stands in its way. Nothing is written or downloaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from anndata import AnnData
from spatialdata import SpatialData

from nucleospot import _keys
from nucleospot._core.seed import seed_of
from nucleospot._core.segmentation.download import SHA256, is_cached
from nucleospot._errors import NucleospotError
from nucleospot._pipeline import estimate, prepare, summary
from nucleospot._pipeline.plan import Options, Plan
from nucleospot._slide import measures
from nucleospot._slide.counts import Counts, find_counts
from nucleospot._slide.genes import match_genes
from nucleospot._slide.reference import Reference, ReferenceLike
from nucleospot._slide.sections import existing_keys
from nucleospot._slide.spots import Spots, find_spots
from nucleospot._store import journal
from nucleospot._store.location import StoreLike, shown
from nucleospot._store.reading import store_of
from nucleospot._store.records import record_of, require_free
from nucleospot._store.writing import require_writable
from nucleospot._tiling.execute import on_cluster
from nucleospot.im._expand import check_distance
from nucleospot.im._models import BUNDLED, HE_MODELS, MICRONS_PER_PIXEL
from nucleospot.im._segment_plan import SegmentationPlan, plan_segmentation
from nucleospot.im._sources import ImageTooCoarseError
from nucleospot.tl._deconvolve_plan import checked_options

Result = TypeVar("Result")


@dataclass
class _Checks:
    """The checks of a run, each tried whatever became of those that it does not need."""

    problems: list[str] = field(default_factory=list)
    found: summary.Lines = field(default_factory=list)

    def attempt(self, check: Callable[..., Result], *arguments: Any, **options: Any) -> Result | None:
        try:
            return check(*arguments, **options)
        except ImageTooCoarseError:  # a run goes on without cells
            return None
        except NucleospotError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))
            return None


def dry_run(
    store: StoreLike | SpatialData | AnnData,
    reference: ReferenceLike,
    options: dict[str, Any],
    *,
    overwrite: bool = False,
    scheduler: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    verbose: bool = True,
) -> SpatialData:
    """Print the plan and return the slide as it is, or raise one error that lists every problem."""
    checks, asked = _Checks(), prepare.known_options(options)
    settings = _without_download(asked)
    _check_options(checks, settings)
    n_threads = checks.attempt(_count_threads, scheduler)
    sdata = checks.attempt(prepare.open_slide, store, storage_options, recover=False)
    counts = None if sdata is None else _check_slide(checks, sdata, settings, asked)
    location = None if sdata is None else store_of(sdata)
    loaded = checks.attempt(prepare.open_reference, reference, settings, location, storage_options)
    if loaded is not None:
        _check_reference(checks, loaded, counts)
    has_both = sdata is not None and loaded is not None
    if has_both and (planned := checks.attempt(prepare.checked_plan, sdata, loaded, settings)):
        plan, before = planned
        if not _may_be_reused(plan, asked):
            checks.attempt(prepare.require_room, plan, before, overwrite)
        checks.found = _describe(plan, asked, n_threads or 1)
    if location and checks.problems:
        checks.attempt(require_writable, location)
    if verbose and checks.found:
        print(summary.as_text(checks.found))
    if checks.problems or sdata is None:
        numbered = "".join(f"\n{number}. {text}" for number, text in enumerate(checks.problems, start=1))
        n = len(checks.problems)
        raise NucleospotError(f"The dry run found {n} problem{'s' * (n > 1)}:{numbered}")
    if verbose:
        print("The dry run found no problem, and wrote nothing.")
    return sdata


def _needs_download(options: Options) -> bool:
    return isinstance(options.model, str) and options.model in SHA256 and not is_cached(options.model)


def _without_download(options: Options) -> Options:
    """The bundled model stands in, on the grid of the model that is not here yet."""
    if not _needs_download(options):
        return options
    microns = options.model_microns_per_pixel or MICRONS_PER_PIXEL[str(options.model)]
    return replace(options, model=BUNDLED, model_microns_per_pixel=microns)


def _may_be_reused(plan: Plan, asked: Options) -> bool:
    """Without a model's weights, nothing tells whether stored nuclei came from them."""
    records = [record_of(plan.sdata, name) for name in plan.nucleus_records]
    same_name = [record is not None and record.parameters.get("model") == asked.model for record in records]
    return _needs_download(asked) and any(same_name) and plan.has(plan.proportion_records)


def _count_threads(scheduler: str | None) -> int:
    with on_cluster(scheduler):
        return estimate.count_threads()


def _check_options(checks: _Checks, options: Options) -> None:
    checks.attempt(seed_of, options.rng)
    checks.attempt(check_distance, options.cell_expansion)
    checks.attempt(checked_options, options.method, options.device, {})
    checks.attempt(options.check_tile_size)
    checks.attempt(options.model_microns)
    for name in ("spot_diameter", "microns_per_pixel"):
        checks.attempt(measures.positive, getattr(options, name), name)
    if not options.nuclei_key:
        checks.attempt(options.segmenter, None)


def _check_slide(checks: _Checks, sdata: SpatialData, options: Options, asked: Options) -> Counts | None:
    checks.attempt(require_free, sdata, [_keys.element_name(_keys.SPOT_PROPORTIONS, options.key_added)])
    checks.attempt(existing_keys, options.image_key, list(sdata.images), "image_key")
    checks.attempt(existing_keys, options.nuclei_key, [*sdata.labels, *sdata.shapes], "nuclei_key")
    spots = checks.attempt(find_spots, sdata, options.table_key)
    if spots is None:
        return None
    if sdata.images or options.image_key or options.nuclei_key:
        _check_sections(checks, sdata, spots, options, asked)
    counts = checks.attempt(find_counts, spots.table, layer=options.layer)
    if counts is not None:
        checks.found.append(("Table", "{!r}: {:,} x {:,} genes".format(spots.table_key, *counts.shape)))
        checks.attempt(counts.fingerprint)  # which checks every value
    return counts


def _check_sections(
    checks: _Checks, sdata: SpatialData, spots: Spots, options: Options, asked: Options
) -> None:
    for section in checks.attempt(options.sections, sdata) or []:
        checks.found.append(("Section", f"{section.name!r}: {summary.describe_image(sdata, section)}"))
        scale = section.microns_per_unit
        checks.attempt(measures.spot_diameter, sdata, spots, section.name, scale, options.spot_diameter)
    planned = checks.attempt(plan_segmentation, sdata, options)
    if planned and _needs_download(asked):
        checks.attempt(_require_channels, planned, str(asked.model))


def _require_channels(planned: SegmentationPlan, model: str) -> None:
    """The stand-in takes grey as well as colour, and a published model only one of them."""
    needed = 3 if model in HE_MODELS else 1
    for record in planned.records.values():
        if "model" in record.parameters and len(record.parameters["channels"]) != needed:
            raise NucleospotError(
                f"The model {model!r} takes {needed} channel{'s' * (needed > 1)}, and would be given "
                f"{len(record.parameters['channels'])} of {record.parameters['image_key']!r}. Choose another "
                "model (--model) or channel (--channel)."
            )


def _check_reference(checks: _Checks, reference: Reference, counts: Counts | None) -> None:
    checks.found.append(("Reference", f"{len(reference.types)} types"))
    checks.attempt(reference.fingerprint)
    if counts is not None and (genes := checks.attempt(match_genes, counts.var, reference.counts.var)):
        checks.found.append(("Genes", genes.description))
        checks.attempt(reference.summarise, genes)


def _describe(plan: Plan, asked: Options, n_threads: int) -> summary.Lines:
    plan, location = replace(plan, options=replace(plan.options, model=asked.model)), store_of(plan.sdata)
    lines = summary.choices(plan)
    if _needs_download(asked) and any("model" in each.parameters for each in plan.nucleus_records.values()):
        reuse = " The stored cells may then prove current, and be reused." * _may_be_reused(plan, asked)
        lines.append(("", f"It would be downloaded first.{reuse}"))
    lines.append(("Store", shown(location) if location else "none: the results would be in memory only"))
    if location and journal.is_pending(location):
        lines.append(("", "An interrupted write would be finished first, which may leave less to do."))
    cells = [plan.name(_keys.CELL_TABLE)] if plan.segmentation else []
    written, wanted = plan.to_write, [*plan.proportion_records, *plan.nucleus_records, *plan.outline_records]
    groups = {
        "Would write": [name for name in written if name not in plan.sdata],
        "Replace": [name for name in written if name in plan.sdata],
        "Reuse": [name for name in [*wanted, *cells] if name not in written],
    }
    lines += [(label, ", ".join(names)) for label, names in groups.items() if names]
    return [*lines, *estimate.describe(plan, n_threads)]
