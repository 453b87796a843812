"""Find every nucleus of a slide, or take the user's own."""

from typing import TYPE_CHECKING

from nucleospot._slide.sections import Keys
from nucleospot.im._models import ModelLike
from nucleospot.im._segment_plan import SegmentationOptions, plan_segmentation

if TYPE_CHECKING:
    from spatialdata import SpatialData


def segment_nuclei(
    sdata: "SpatialData",
    *,
    model: ModelLike = SegmentationOptions.model,
    table_key: str | None = None,
    image_key: Keys = None,
    nuclei_key: Keys = None,
    microns_per_pixel: float | None = None,
    channel: str | int | None = None,
    prob_thresh: float | None = None,
    nms_thresh: float | None = None,
    model_microns_per_pixel: float | None = None,
    tile_size: int = SegmentationOptions.tile_size,
    device: str = "cpu",
    key_added: str | None = None,
    inplace: bool = True,
) -> "SpatialData | None":
    """Outline and measure every nucleus, with StarDist, tile by tile.

    Adds the shapes ``nucleus_boundaries``, with one column for each feature, and, where there is an image,
    the lazy labels ``nucleus_labels``. Without any nucleus it warns, and adds only empty labels.

    Parameters
    ----------
    sdata
        The slide.
    model
        ``"2D_versatile_he"`` or ``"2D_versatile_fluo"``, downloaded once; ``"bundled"``, which needs no
        download; a StarDist model folder; or a function from a float32 tile (y, x, channel), scaled to
        about 0 to 1, to integer labels (y, x).
    table_key, image_key
        The spots' table and the image, where several fit.
    nuclei_key
        Your own labels, polygons or circles, to use in place of a model. With several sections, a list.
    microns_per_pixel
        The width of a full-resolution pixel, if the store does not tell it.
    channel
        The name or position of the nuclear stain in a fluorescence image.
    prob_thresh, nms_thresh
        The least probability of a nucleus, and the most that two may overlap. By default the model's own.
    model_microns_per_pixel
        The pixel size that tiles are resampled to. By default the one that a named model was trained
        near, and the image's own for a folder or a function.
    tile_size
        In the model's pixels. It sets the memory that each thread needs, and not the result.
    device
        ``"cpu"``, or a torch device such as ``"cuda"``.
    key_added
        A prefix for the names of the elements.
    inplace
        If False, return the new elements in a SpatialData of their own.

    Examples
    --------
    >>> import numpy as np
    >>> import nucleospot as ns
    >>> from spatialdata import SpatialData
    >>> from spatialdata.models import Image2DModel
    >>> y, x = np.mgrid[:96, :96]
    >>> inside = np.hypot(y % 48 - 24, x % 48 - 24) < 8
    >>> pixels = np.where(inside[..., None], [70, 50, 130], [230, 180, 210]).astype(np.uint8)
    >>> sdata = SpatialData(images={"image": Image2DModel.parse(pixels.transpose(2, 0, 1), dims="cyx")})
    >>> ns.im.segment_nuclei(sdata, model="bundled", microns_per_pixel=0.5)
    >>> list(sdata["nucleus_boundaries"].index)
    [1, 2, 3, 4]
    """
    options = SegmentationOptions(
        model=model,
        table_key=table_key,
        image_key=image_key,
        nuclei_key=nuclei_key,
        microns_per_pixel=microns_per_pixel,
        channel=channel,
        prob_thresh=prob_thresh,
        nms_thresh=nms_thresh,
        model_microns_per_pixel=model_microns_per_pixel,
        tile_size=tile_size,
        device=device,
        key_added=key_added,
    )
    return plan_segmentation(sdata, options, inplace=inplace).execute()
