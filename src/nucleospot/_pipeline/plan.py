"""Everything that can be checked and decided before a long step."""

from dataclasses import dataclass, replace
from typing import Any

from spatialdata import SpatialData

from nucleospot import _keys
from nucleospot._core.seed import seed_of
from nucleospot._slide import measures
from nucleospot._slide.reference import ReferenceLike
from nucleospot._slide.sections import Section
from nucleospot._slide.spots import find_spots
from nucleospot._store.records import Record, fingerprint, record_of, require_free
from nucleospot.im._expand import DISTANCE, check_distance, expansion_records
from nucleospot.im._segment_plan import SegmentationOptions, SegmentationPlan, plan_segmentation
from nucleospot.im._sources import ImageTooCoarseError
from nucleospot.tl._deconvolve_plan import DeconvolutionOptions, DeconvolutionPlan, plan_deconvolution
from nucleospot.tl._gather_bins import LARGEST_BIN

RUN = "run"  # in the cell table's record: which run's options made it


@dataclass(frozen=True)
class Options(SegmentationOptions, DeconvolutionOptions):
    """The keywords of `run` that decide its result."""

    spot_diameter: float | None = None
    cell_expansion: float = DISTANCE

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Plan:
    sdata: SpatialData
    options: Options
    deconvolution: DeconvolutionPlan
    segmentation: SegmentationPlan | None
    skipped: str | None  # why there will be no cells
    sections: list[Section]
    diameters: list[float]

    def name(self, base: str) -> str:
        return _keys.element_name(base, self.options.key_added)

    @property
    def gathers_bins(self) -> bool:
        return bool(self.diameters) and max(self.diameters) <= LARGEST_BIN

    @property
    def nucleus_records(self) -> dict[str, Record]:
        return self.segmentation.records if self.segmentation else {}

    @property
    def outline_records(self) -> dict[str, Record]:
        options = self.options.cell_expansion, self.options.key_added
        return {
            name: record
            for nuclei in self.nucleus_records.values()
            for name, record in expansion_records(nuclei, *options).items()
        }

    @property
    def proportion_records(self) -> dict[str, Record]:
        return {self.name(_keys.SPOT_PROPORTIONS): self.deconvolution.record}

    def has(self, wanted: dict[str, Record]) -> bool:
        """Whether the object holds these very results already."""
        held = {name: record_of(self.sdata, name) for name in wanted}
        return all(
            record and _as_first_made(record).fingerprint == wanted[name].fingerprint
            for name, record in held.items()
        )

    def seal(self, cells: Record) -> str:
        """Ties a cell table to this plan. Any step that is repeated by hand breaks the tie."""
        wanted = self.nucleus_records | self.outline_records | self.proportion_records
        return fingerprint(
            [record.fingerprint for record in wanted.values()], self.diameters, cells.without(RUN).fingerprint
        )

    @property
    def has_cells(self) -> bool:
        cells, spots = (
            record_of(self.sdata, self.name(base)) for base in (_keys.CELL_TABLE, _keys.SPOT_PROPORTIONS)
        )
        if not (
            cells
            and spots
            and self.has(self.nucleus_records | self.outline_records | self.proportion_records)
        ):
            return False
        is_current = self.gathers_bins or spots.fingerprint in cells.parents
        return is_current and cells.parameters.get(RUN) == {"seal": self.seal(cells)}

    @property
    def to_write(self) -> list[str]:
        groups = (self.proportion_records, self.nucleus_records, self.outline_records)
        names = [name for group in groups if not self.has(group) for name in group]
        if self.segmentation and not self.has_cells:
            names += [self.name(_keys.CELL_TABLE), *([] if self.gathers_bins else self.proportion_records)]
        return list(dict.fromkeys(names))


def _as_first_made(record: Record) -> Record:
    return (
        replace(record.without("count_cells"), parents=[]) if "count_cells" in record.parameters else record
    )


def plan_run(sdata: SpatialData, reference: ReferenceLike, options: Options) -> Plan:
    """Quick checks come first, and the model's download last."""
    options = replace(options, rng=seed_of(options.rng))
    check_distance(options.cell_expansion)
    for name in ("spot_diameter", "microns_per_pixel"):
        measures.positive(getattr(options, name), name)
    spots = find_spots(sdata, options.table_key)
    sections, diameters = [], []
    if wants_cells := bool(sdata.images or options.image_key or options.nuclei_key):
        sections = options.sections(sdata)
        diameters = [
            measures.spot_diameter(
                sdata, spots, section.name, section.microns_per_unit, options.spot_diameter
            )
            for section in sections
        ]
    deconvolution = plan_deconvolution(sdata, reference, options)
    segmentation, skipped = None, None
    if wants_cells:
        try:
            segmentation = plan_segmentation(sdata, options)
        except ImageTooCoarseError as error:
            skipped = str(error)
    else:
        skipped = "The store has no image, and no nuclei were named with nuclei_key (--nuclei-key)."
    plan = Plan(sdata, options, deconvolution, segmentation, skipped, sections, diameters)
    require_free(sdata, plan.to_write)
    return plan
