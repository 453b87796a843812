"""Check a segmentation, and then carry it out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nucleospot import _keys
from nucleospot._core.segmentation import features
from nucleospot._errors import require_within, warn
from nucleospot._slide.measures import positive
from nucleospot._slide.sections import Keys, Section, find_sections
from nucleospot._store.records import Record, fingerprint, require_free
from nucleospot.im._elements import boundaries_element, deliver, labels_element
from nucleospot.im._models import ModelLike, Segmenter, load_segmenter
from nucleospot.im._sources import ModelSource, Nuclei, OwnSource, require_fine_image

if TYPE_CHECKING:
    from spatialdata import SpatialData

_TILE_SIZES = (64, 8192)
_MODEL_MICRONS = (0.05, 4.0)


@dataclass(frozen=True)
class SegmentationOptions:
    """The keywords of `segment_nuclei`."""

    model: ModelLike = "2D_versatile_he"
    table_key: str | None = None
    image_key: Keys = None
    nuclei_key: Keys = None
    microns_per_pixel: float | None = None
    channel: str | int | None = None
    prob_thresh: float | None = None
    nms_thresh: float | None = None
    model_microns_per_pixel: float | None = None
    tile_size: int = 2048
    device: str = "cpu"
    key_added: str | None = None

    def check_tile_size(self) -> None:
        require_within("tile_size", self.tile_size, _TILE_SIZES)

    def model_microns(self) -> float | None:
        if microns := positive(self.model_microns_per_pixel, "model_microns_per_pixel"):
            require_within("model_microns_per_pixel", microns, _MODEL_MICRONS)
        return microns

    def sections(self, sdata: "SpatialData") -> list[Section]:
        return find_sections(
            sdata,
            table_key=self.table_key,
            image_key=self.image_key,
            nuclei_key=self.nuclei_key,
            microns_per_pixel=self.microns_per_pixel,
        )

    def segmenter(self, microns: float | None) -> Segmenter:
        thresholds = {"prob_thresh": self.prob_thresh, "nms_thresh": self.nms_thresh}
        return load_segmenter(self.model, **thresholds, microns=microns, device=self.device)


@dataclass(frozen=True)
class _Job:
    """One section's part of a plan."""

    source: ModelSource | OwnSource
    frame: Any  # the element whose coordinates the polygons are in
    boundaries: str
    labels: str | None
    record: Record

    def elements(self, nuclei: Nuclei | None, first_id: int) -> dict[str, Any]:
        polygons = nuclei.polygons if nuclei else np.empty(0, object)
        ids = np.arange(first_id, first_id + len(polygons))
        elements = {self.labels: labels_element(polygons, ids, self.frame)} if self.labels else {}
        if nuclei is None:
            warn(f"There are no nuclei in the section {self.record.parameters['section']!r}.")
            return elements
        return {
            self.boundaries: boundaries_element(polygons, self._columns(nuclei, ids), like=self.frame),
            **elements,
        }

    def _columns(self, nuclei: Nuclei, ids: np.ndarray) -> pd.DataFrame:
        columns = pd.DataFrame(index=ids)
        if names := self.source.feature_names:
            shapes = features.measure_shapes(
                nuclei.polygons, np.array(self.record.parameters[_keys.TO_MICRONS])
            )
            table = features.feature_table(shapes, nuclei.stain, self.source.n_channels)
            columns = pd.DataFrame(table, ids, names, copy=False)
        if nuclei.source_ids is not None:
            columns[_keys.SOURCE_ID] = nuclei.source_ids
        return columns


@dataclass(frozen=True)
class SegmentationPlan:
    """A segmentation whose checks have all passed."""

    sdata: "SpatialData"
    jobs: list[_Job]
    tile_size: int
    inplace: bool

    @property
    def records(self) -> dict[str, Record]:
        """The record that each element will carry, by its name."""
        return {name: job.record for job in self.jobs for name in (job.boundaries, job.labels) if name}

    def execute(self) -> "SpatialData | None":
        elements: dict[str, Any] = {}
        first_id = 1
        for job in self.jobs:
            elements |= job.elements(job.source.nuclei(self.tile_size), first_id)
            first_id += len(elements.get(job.boundaries, ()))
        return deliver(self.sdata, elements, self.records, inplace=self.inplace)


def plan_segmentation(
    sdata: "SpatialData", options: SegmentationOptions, *, inplace: bool = True
) -> SegmentationPlan:
    """Run every check of `segment_nuclei`, and fetch its model, without segmenting."""
    options.check_tile_size()
    microns, key_added, channel = options.model_microns(), options.key_added, options.channel
    sections = options.sections(sdata)
    if inplace:
        require_free(sdata, [name for section in sections for name in _names(section, key_added) if name])
    unsegmented = [section for section in sections if section.nuclei_key is None]
    for section in unsegmented:
        require_fine_image(sdata, section)
    if unsegmented:
        segmenter = options.segmenter(microns)
    jobs: list[_Job] = []
    for section in sections:
        source: ModelSource | OwnSource
        if section.nuclei_key:
            source = OwnSource.plan(sdata, section, channel)
        else:
            source = ModelSource.plan(sdata[section.image_key], section, segmenter, channel)
        frame = sdata[section.image_key or section.nuclei_key]
        jobs.append(_Job(source, frame, *_names(section, key_added), _record(section, source, frame, jobs)))
    return SegmentationPlan(sdata, jobs, int(options.tile_size), inplace)


def _names(section: Section, key_added: str | None) -> tuple[str, str | None]:
    labels = (
        _keys.element_name(_keys.NUCLEUS_LABELS, key_added, section.suffix) if section.image_key else None
    )
    return _keys.element_name(_keys.NUCLEUS_BOUNDARIES, key_added, section.suffix), labels


def _record(section: Section, source: ModelSource | OwnSource, frame: Any, earlier: list[_Job]) -> Record:
    parameters = {
        **section.as_parameters(),
        **source.parameters,
        _keys.TO_MICRONS: section.to_microns(frame).tolist(),
        _keys.FEATURES: source.feature_names,
    }
    # Ids run on from the sections before.
    before = {"earlier sections": fingerprint([job.record.fingerprint for job in earlier])} if earlier else {}
    return Record("segment_nuclei", parameters, source.inputs | before)
