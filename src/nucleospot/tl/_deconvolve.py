from typing import TYPE_CHECKING, Any

from anndata import AnnData

from nucleospot._core.seed import Seed
from nucleospot._slide.reference import ReferenceLike
from nucleospot.tl._deconvolve_plan import DeconvolutionOptions, plan_deconvolution

if TYPE_CHECKING:
    from spatialdata import SpatialData


def deconvolve(
    data: "AnnData | SpatialData",
    reference: ReferenceLike,
    *,
    cell_type_key: str | None = None,
    method: str = DeconvolutionOptions.method,
    table_key: str | None = None,
    layer: str | None = None,
    reference_layer: str | None = None,
    device: str = "cpu",
    key_added: str | None = None,
    inplace: bool = True,
    rng: Seed = 0,
    **options: Any,
) -> AnnData | None:
    """Estimate each cell type's share of the cells, and of the RNA, in every spot.

    Parameters
    ----------
    data
        A SpatialData with a table of spots, or an AnnData of spots. Counts may be dense, sparse, backed
        or Dask, and are read one block of rows at a time.
    reference
        Labelled single cells (an AnnData, or the path of an ``.h5ad`` file or an AnnData zarr store), or
        a table of signatures (a DataFrame, or the path of a CSV or TSV file).
    cell_type_key
        The column of the reference's ``obs`` that holds the labels. A table of signatures needs none.
    method
        ``"adaptive"`` learns its settings from the slide. ``"spotiphy"`` and ``"sonar"`` follow their
        papers.
    table_key
        The table of spots, if a SpatialData has several that could be it.
    layer, reference_layer
        Where the raw counts are: ``"X"``, ``".raw"`` or a layer. By default, the one slot that holds counts.
    device
        The torch device for ``"spotiphy"``. The other methods always run on the CPU.
    key_added
        A prefix for the names of the results.
    inplace
        Whether to add the result to `data`, or return it.
    rng
        Seeds the choice of the spots and cells on which slide-wide parameters are fitted.
    **options
        The method's own options.

    Returns
    -------
    With ``inplace=False``, an AnnData of spots x types. Otherwise None: a SpatialData gains that table as
    ``spot_proportions``, and an AnnData gains ``obsm["proportions"]``. Read any of them with
    :func:`nucleospot.get.proportions`. A spot without counts keeps its row, which holds NaN.

    Examples
    --------
    >>> import nucleospot as ns
    >>> cells = ns.datasets.reference(n_types=3, n_genes=200, n_cells=300)
    >>> layout = ns.datasets.pattern(cells.obs["cell_type"].unique(), "homogeneous", shape=(6, 6))
    >>> spots = ns.datasets.simulate_spots(cells, layout)
    >>> ns.tl.deconvolve(spots, cells, cell_type_key="cell_type")
    >>> ns.get.proportions(spots).shape
    (36, 3)
    """
    common = DeconvolutionOptions(
        cell_type_key=cell_type_key,
        method=method,
        table_key=table_key,
        layer=layer,
        reference_layer=reference_layer,
        device=device,
        key_added=key_added,
        rng=rng,
    )
    return plan_deconvolution(data, reference, common, options, inplace=inplace).execute()
