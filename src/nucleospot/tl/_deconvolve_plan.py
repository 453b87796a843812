"""Check a deconvolution, and then carry it out: one runner for all methods."""

import inspect
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from anndata import AnnData

from nucleospot import _keys
from nucleospot._core.seed import Seed, seed_of
from nucleospot._errors import NucleospotError, listing
from nucleospot._slide.counts import Counts, find_counts
from nucleospot._slide.genes import GeneMatch, match_genes
from nucleospot._slide.reference import Reference, ReferenceLike, load_reference
from nucleospot._slide.spots import Spots, find_spots
from nucleospot._store.records import Record, deliver_table, require_free
from nucleospot._tiling.threads import single_threaded
from nucleospot.tl._deconvolve_problem import SlideProblem
from nucleospot.tl._deconvolve_result import add_to_anndata, proportions_table, require_free_slots

if TYPE_CHECKING:
    from spatialdata import SpatialData

METHODS = ("adaptive", "spotiphy", "sonar")


@dataclass(frozen=True)
class DeconvolutionOptions:
    """The keywords of `deconvolve` that all methods share."""

    cell_type_key: str | None = None
    method: str = "adaptive"
    table_key: str | None = None
    layer: str | None = None
    reference_layer: str | None = None
    device: str = "cpu"
    key_added: str | None = None
    rng: Seed = 0


@dataclass(frozen=True)
class DeconvolutionPlan:
    """A deconvolution whose input has passed every check."""

    data: "AnnData | SpatialData"
    spots: Spots
    counts: Counts
    genes: GeneMatch
    reference: Reference
    record: Record
    key_added: str | None
    inplace: bool

    def execute(self) -> AnnData | None:
        """Compute the result, and add it to the data or return it."""
        table = self._table()
        if self.inplace and isinstance(self.data, AnnData):
            add_to_anndata(self.data, table, self.record, self.key_added)
            return None
        name = _keys.element_name(_keys.SPOT_PROPORTIONS, self.key_added)
        return deliver_table(self.data, name, table, self.record, self.inplace)

    def _table(self) -> AnnData:
        given = self.record.parameters
        problem = SlideProblem(
            self.spots, self.counts, self.genes, self.reference, given["rng"], given["device"]
        )
        if not problem.totals.any():
            raise NucleospotError(
                f"No spot has any counts in the {len(self.genes.names):,} genes that the reference shares. "
                "Check that layer (--layer) names the counts, and that the reference is of this tissue."
            )
        with single_threaded():
            solution = _method_module(given["method"]).deconvolve(problem, **given["options"])
        return proportions_table(solution, problem, self.spots, self.reference.types, self.genes.names)


def plan_deconvolution(
    data: "AnnData | SpatialData",
    reference: ReferenceLike,
    options: DeconvolutionOptions,
    method_options: dict[str, Any] | None = None,
    *,
    inplace: bool = True,
) -> DeconvolutionPlan:
    """Run the checks of :func:`deconvolve`, the quickest first, and compute nothing."""
    method_options = checked_options(options.method, str(options.device), method_options or {})
    seed, key_added = seed_of(options.rng), options.key_added
    if isinstance(data, AnnData) and options.table_key is not None:
        raise NucleospotError("table_key chooses a table of a SpatialData. Leave it out for an AnnData.")
    spots = find_spots(data, options.table_key)
    if inplace and isinstance(data, AnnData):
        require_free_slots(data, key_added)
    elif inplace:
        require_free(data, [_keys.element_name(_keys.SPOT_PROPORTIONS, key_added)])
    counts = find_counts(spots.table, layer=options.layer)
    loaded = load_reference(reference, options.cell_type_key, layer=options.reference_layer)
    genes = match_genes(counts.var, loaded.counts.var)
    with single_threaded():
        loaded.summarise(genes)
    parameters = {
        "method": options.method,
        "options": method_options,
        "table_key": spots.table_key,
        "layer": counts.slot,
        "cell_type_key": options.cell_type_key,
        "reference_layer": loaded.counts.slot,
        "n_shared_genes": len(genes.names),
        "n_genes": counts.shape[1],
        "device": str(options.device),
        "rng": seed,
    }
    inputs = {"spots": spots.fingerprint(), "counts": counts.fingerprint(), "reference": loaded.fingerprint()}
    record = Record("deconvolve", parameters, inputs)
    return DeconvolutionPlan(data, spots, counts, genes, loaded, record, key_added, inplace)


def _method_module(method: str) -> ModuleType:
    if method not in METHODS:
        raise NucleospotError(
            f"There is no method {method!r}. Set method (--method) to one of {listing(METHODS)}."
        )
    return import_module(f"nucleospot._core.deconvolution.{method}")


def checked_options(method: str, device: str, options: dict[str, Any]) -> dict[str, Any]:
    """The method's options, with the defaults of those not given."""
    module = _method_module(method)
    parameters = inspect.signature(module.deconvolve).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    if unknown := sorted(options.keys() - defaults.keys()):
        raise NucleospotError(
            f"deconvolve has no option {listing(unknown)} with method={method!r}. The method's own options "
            f"are: {listing(defaults, most=30)}."
        )
    options = defaults | options
    if hasattr(module, "check"):
        module.check(device, **options)
    return options
