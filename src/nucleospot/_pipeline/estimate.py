"""A rough range for a run's time and memory, from sizes alone.

The rates are CPU seconds of one x86 server core. `benchmarks/inputs.py growth` holds them against runs.
"""

import numpy as np

from nucleospot import _keys
from nucleospot._pipeline.plan import Plan
from nucleospot._pipeline.summary import Lines
from nucleospot._slide.measures import neighbour_distances
from nucleospot._slide.transforms import raster_size, scale_of
from nucleospot._tiling.execute import active_client
from nucleospot._tiling.threads import local_threads

_START_SECONDS = np.array([5.0, 15.0])
_SECONDS_PER_SPOT_AND_TYPE = {"adaptive": (5e-7, 8e-6), "sonar": (1e-4, 2e-3), "spotiphy": (1e-3, 2e-2)}
_SECONDS_PER_MODEL_PIXEL = {"bundled": 0.3e-6}
_SECONDS_PER_OTHER_MODEL_PIXEL = 0.8e-6
_SECONDS_PER_IMAGE_PIXEL = 0.05e-6  # reading it, and writing both labels
_SECONDS_PER_CELL = np.array([6e-5, 6e-4])
_CELLS_PER_SQUARE_MICRON = np.array([1e-3, 7e-3])

_BASE_BYTES = np.array([0.5e9, 1.2e9])
_BYTES_PER_TILE_PIXEL = np.array([60, 250])
_BYTES_PER_CELL = np.array([2_500, 6_000])
_BYTES_PER_SPOT, _BYTES_PER_SPOT_AND_TYPE = 700, 40


def count_threads() -> int:
    if client := active_client():
        return max(sum(client.nthreads().values()), 1)
    return local_threads()


def describe(plan: Plan, n_threads: int) -> Lines:
    if not plan.to_write:
        return []
    seconds, memory = ranges(plan, n_threads)
    threads = f"{n_threads} thread{'s' * (n_threads > 1)}"
    return [
        ("Time", f"roughly {_duration(seconds[0])} to {_duration(seconds[1])} on {threads}"),
        ("", "The first run after installing takes longer, because it compiles."),
        ("Memory", f"roughly {memory[0] / 1e9:.1f} to {memory[1] / 1e9:.1f} GB"),
    ]


def ranges(plan: Plan, n_threads: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most seconds, and bytes. How much of the image is tissue is not known yet."""
    n_spots, n_types = plan.deconvolution.counts.shape[0], len(plan.deconvolution.reference.types)
    per_spot = n_types * np.array(_SECONDS_PER_SPOT_AND_TYPE[plan.options.method])
    parallel, serial = per_spot * n_spots * (not plan.has(plan.proportion_records)), _START_SECONDS
    memory = _BASE_BYTES + n_spots * (_BYTES_PER_SPOT + _BYTES_PER_SPOT_AND_TYPE * n_types)
    tile_pixels = 0.0
    for number, section in enumerate(plan.sections if plan.segmentation else []):
        area, n_pixels = _tissue(plan, number)
        own = plan.sdata[section.nuclei_key] if section.nuclei_key else None
        n_cells = (
            len(own) if own is not None and hasattr(own, "geom_type") else area * _CELLS_PER_SQUARE_MICRON
        )
        name = _keys.element_name(_keys.NUCLEUS_BOUNDARIES, plan.options.key_added, section.suffix)
        record = plan.nucleus_records[name]
        if microns := record.parameters.get("model_microns_per_pixel") if name in plan.to_write else None:
            rate = _SECONDS_PER_MODEL_PIXEL.get(str(plan.options.model), _SECONDS_PER_OTHER_MODEL_PIXEL)
            parallel = parallel + rate * area / microns**2
            tile_pixels = max(tile_pixels, min(area[1] / microns**2, n_threads * plan.options.tile_size**2))
        parallel = parallel + n_pixels * _SECONDS_PER_IMAGE_PIXEL * (name in plan.to_write)
        serial = serial + n_cells * (_SECONDS_PER_CELL + per_spot * plan.gathers_bins)
        memory = memory + n_cells * _BYTES_PER_CELL
    return serial + parallel / n_threads * (0.7, 1.5), memory + tile_pixels * _BYTES_PER_TILE_PIXEL


def _tissue(plan: Plan, number: int) -> tuple[np.ndarray, float]:
    """Square micrometres of tissue, from what the spots cover to the whole image; and the image's pixels."""
    section, spots = plan.sections[number], plan.deconvolution.spots
    positions = spots.positions[spots.sections == section.name] * section.microns_per_unit
    pitch = min(neighbour_distances(positions)[0], 4 * plan.diameters[number])
    covered = len(positions) * pitch**2
    if section.image_key is None:
        return np.array([covered, covered]), 0.0
    image = plan.sdata[section.image_key]
    n_pixels = raster_size(image).prod(dtype=float)
    whole = n_pixels * scale_of(section.to_microns(image)) ** 2
    return np.array([min(covered, whole), whole]), n_pixels


def _duration(seconds: float) -> str:
    size, unit = (1, "s") if seconds < 90 else (60, "min") if seconds < 5400 else (3600, "h")
    return f"{float(f'{seconds / size:.2g}'):g} {unit}"
