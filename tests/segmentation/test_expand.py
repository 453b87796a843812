import numpy as np
import pytest
import shapely
from scipy import ndimage
from segmentation.slides import labels, painted, polygons, segmented, slide, stars
from skimage.segmentation import expand_labels, watershed

import nucleospot as ns
from nucleospot._core.polygons import transformed
from nucleospot._core.segmentation.expand import Expansion
from nucleospot._core.segmentation.outlines import join, trace
from nucleospot._core.segmentation.window import Window
from nucleospot._store.records import record_of


def grow(nuclei, distance=4.0, to_microns=None):
    return Expansion(nuclei, np.eye(3) if to_microns is None else to_microns, distance).grow(
        np.arange(len(nuclei))
    )


def touching_labels(rng):
    field = ndimage.gaussian_filter(rng.normal(size=(120, 120)), 2)
    return join(*trace(watershed(field, mask=field < 0.05), Window(0, 0, 120, 120)))[0]


def coinciding(rng):
    return shapely.buffer(shapely.points([[5, 5]] * 4 + [[6, 5], [5, 5]]), [3, 3, 3, 3, 1, 9])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("distance", [0, 4])
@pytest.mark.parametrize("make", [lambda rng: stars(rng, 150, 180), touching_labels, coinciding])
def test_cells_are_valid_apart_and_hold_their_nuclei(make, distance, seed):
    nuclei = make(np.random.default_rng(seed))
    cells = grow(nuclei, distance)
    assert shapely.is_valid(cells).all()
    assert (shapely.area(cells) > 0).all()
    assert shapely.area(cells).sum() == pytest.approx(shapely.union_all(cells).area, abs=1e-6)
    i, j = shapely.STRtree(nuclei).query(nuclei, "intersects")
    overlapping = i[(i != j) & (shapely.area(shapely.intersection(nuclei[i], nuclei[j])) > 0)]
    lost = np.delete(shapely.area(shapely.difference(nuclei, cells)), overlapping)
    assert (lost < 1e-6).all()


def test_batches_leave_no_seams():
    nuclei = np.concatenate(
        [stars(np.random.default_rng(0), 100, 120), touching_labels(np.random.default_rng(0))]
    )
    expansion = Expansion(nuclei, np.eye(3), 4.0)
    batched = np.concatenate([expansion.grow(rows) for rows in np.array_split(np.arange(len(nuclei)), 7)])
    assert shapely.area(shapely.symmetric_difference(batched, grow(nuclei))).max() < 1e-9


def test_the_distance_is_in_micrometres_whatever_the_pixels():
    to_microns = np.array([[0.3, 0.4, 9], [0.3, -0.2, 1], [0, 0, 1]])
    nucleus = transformed(np.array([shapely.Point(0, 0).buffer(3)]), np.linalg.inv(to_microns))
    cell = transformed(grow(nucleus, 5, to_microns), to_microns)[0]
    assert cell.hausdorff_distance(shapely.Point(0, 0).buffer(8)) < 0.15


def test_cells_agree_with_scikit_images_expansion():
    sdata = segmented(slide(painted()[0]))
    ns.im.expand_nuclei(sdata, distance=4)
    nuclei, cells = labels(sdata), labels(sdata, "cell_labels")
    assert (cells == expand_labels(nuclei, 8)).mean() > 0.94
    assert (cells == nuclei)[nuclei > 0].mean() > 0.999
    assert sdata["cell_boundaries"].index.equals(sdata["nucleus_boundaries"].index)
    assert shapely.box(0, 0, *cells.shape[::-1]).covers(polygons(sdata, "cell_boundaries")).all()
    assert record_of(sdata, "cell_labels").parents == [record_of(sdata, "nucleus_boundaries").fingerprint]


@pytest.mark.parametrize(
    ("distance", "message"), [(5, "segment_nuclei"), (-1, "0 to 100"), (np.nan, "0 to 100")]
)
def test_bad_calls_are_explained(distance, message):
    with pytest.raises(ns.NucleospotError, match=message):
        ns.im.expand_nuclei(slide(painted()[0]), distance=distance)
