import numpy as np
import pytest
import shapely
from PIL import Image
from scipy import ndimage
from segmentation.slides import stars
from skimage.measure import label, regionprops

from nucleospot._core.segmentation import features
from nucleospot._core.segmentation.outlines import Outlines, draw, join, trace
from nucleospot._core.segmentation.resample import Pixels, resample, source_window
from nucleospot._core.segmentation.stain import (
    EOSIN,
    HAEMATOXYLIN,
    measure_stain,
)
from nucleospot._core.segmentation.suppress import ray_directions, suppress
from nucleospot._core.segmentation.tissue import Tissue, share_out
from nucleospot._core.segmentation.window import Window


def candidates(rng, n=1500):
    points = 40 + 2 * np.column_stack(np.divmod(rng.choice(100 * 100, n, replace=False), 100))
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False) + rng.uniform(0, 3, (n, 1))
    rays = 1 / np.hypot(
        np.cos(angles) / rng.uniform(6, 18, (n, 1)), np.sin(angles) / rng.uniform(4, 9, (n, 1))
    )
    return points, rays.astype("f4"), rng.permutation(n).astype("f4")


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.6])
def test_suppression_keeps_what_stardist_keeps(threshold):
    nms = pytest.importorskip("stardist.nms")
    points, rays, scores = candidates(np.random.default_rng(0))
    theirs = set(nms.non_maximum_suppression_sparse(rays, scores, points, nms_thresh=threshold)[3])
    ours = set(suppress(points, rays, scores, threshold))
    # StarDist also rounds the corners of each intersection, which tips a few close calls in so dense a heap.
    assert 2 * len(ours & theirs) / (len(ours) + len(theirs)) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_suppression_equals_a_plain_loop(seed):
    points, rays, scores = candidates(np.random.default_rng(seed), 600)
    corners = points[:, None, ::-1] + np.floor(rays[..., None] * ray_directions(32) + 1e-5)
    shapes, kept = shapely.make_valid(shapely.polygons(corners)), []
    for i in np.argsort(-scores):
        shared = shapely.area(shapely.intersection(shapes[i], shapes[kept]))
        if not (shared > 0.3 * np.minimum(shapes[i].area, shapely.area(shapes[kept])) + 1e-6).any():
            kept.append(i)
    assert suppress(points, rays, scores, 0.3).tolist() == sorted(kept)


def test_drawing_labels_the_pixels_whose_centres_are_inside():
    ring = shapely.Point(20.2, 30.1).buffer(12).difference(shapely.Point(20, 30).buffer(5))
    parts = shapely.union(shapely.box(50.2, 3.3, 60.4, 9.9), shapely.box(70.7, 2.1, 74.2, 30.3))
    shapes = np.array([ring, parts, *stars(np.random.default_rng(0), 30, 100)])
    window = Window(5, 10, 90, 95)
    drawn = draw(shapes, np.arange(1, len(shapes) + 1), window, (1.0, 1.0))
    y, x = np.mgrid[window.slices] + 0.5
    inside = np.array([shapely.contains_xy(shape, x, y) for shape in shapes])
    np.testing.assert_array_equal(drawn > 0, inside.any(axis=0))
    assert inside[drawn[drawn > 0] - 1, *np.nonzero(drawn)].all()


def test_a_polygon_smaller_than_a_pixel_is_still_drawn():
    drawn = draw(np.array([shapely.box(3.1, 2.1, 3.4, 2.4)]), np.array([7]), Window(0, 0, 5, 5), (1.0, 1.0))
    assert np.argwhere(drawn == 7).tolist() == [[2, 3]]


@pytest.mark.parametrize("seed", range(5))
def test_traced_labels_are_valid_and_cover_exactly_their_pixels(seed):
    rng = np.random.default_rng(seed)
    blobs = ndimage.binary_fill_holes(ndimage.gaussian_filter(rng.normal(size=(60, 70)), 1.2) > 0.1)
    truth, whole = label(blobs) * 3, Window(0, 0, 60, 70)
    pieces = [trace(truth[window.slices], window) for window in whole.split(25, 32)]
    shapes, values = join(*map(np.concatenate, zip(*pieces, strict=True)))
    assert shapely.is_valid(shapes).all()
    np.testing.assert_array_equal(draw(shapes, values, whole, (1.0, 1.0)), truth)


@pytest.mark.parametrize("shape", [(37, 45), (90, 110), (151, 200)])
def test_resampling_equals_pillows_and_does_not_depend_on_the_window(shape):
    values = np.random.default_rng(0).integers(256, size=(1, 90, 110), dtype=np.uint8)
    whole = resample(Pixels(values, Window(0, 0, 90, 110), (90, 110)), shape, Window.of(shape))
    pillow = np.asarray(Image.fromarray(values[0].astype("f4")).resize(shape[::-1], Image.BICUBIC))
    np.testing.assert_allclose(whole[4:-4, 4:-4, 0], pillow[4:-4, 4:-4], atol=1e-3)
    window = Window(11, 7, 30, 29)
    source = source_window((90, 110), shape, window)
    part = resample(Pixels(values[(..., *source.slices)], source, (90, 110)), shape, window)
    np.testing.assert_array_equal(part, whole[window.slices])


@pytest.mark.parametrize("seed", range(4))
def test_tiles_hold_each_pixel_of_tissue_once(seed):
    rng, shape = np.random.default_rng(seed), (1500, 1333)
    tissue, held = Tissue(rng.random((19, 17)) < 0.1 * (seed + 0.3), (18.4, 16.3)), np.zeros(shape, int)
    for tile in share_out(tissue.tiles(shape, 700), 1 + 3 * seed):
        assert max(tile.shape) <= 700
        held[tile.slices] += 1
    assert held.max() == 1
    assert held[tissue.holds(*np.ogrid[: shape[0], : shape[1]], shape)].all()
    assert not held.all()


def test_shape_features_agree_with_shapely_and_scikit_image():
    shapes = stars(np.random.default_rng(0), 8, 1, radii=(60, 90))
    shapes = shapely.transform(shapes, lambda xy: xy * (1.6, 1) + 200)
    measured = features.measure_shapes(shapes, np.diag([0.5, 0.5, 1]))
    np.testing.assert_allclose(measured[:, 0], shapely.area(shapes) / 4)
    np.testing.assert_allclose(
        measured[:, 2], shapely.area(shapes) / shapely.area(shapely.convex_hull(shapes))
    )
    for i, row in enumerate(measured):
        (region,) = regionprops(draw(shapes[[i]], np.array([1]), Window(0, 0, 400, 400), (1.0, 1.0)))
        assert row[1] == pytest.approx(1 - region.axis_minor_length / region.axis_major_length, abs=0.005)


def test_stain_features_recover_the_stains_that_were_mixed():
    radius = np.hypot(*(np.mgrid[:80, :80] + 0.5 - 40))
    haematoxylin, eosin = np.where(radius < 10, 1.2, 0.1), np.where(radius < 10, 0.2, 0.6)
    light = np.exp(-haematoxylin[..., None] * HAEMATOXYLIN - eosin[..., None] * EOSIN)
    outlines = Outlines.of(np.array([shapely.Point(40, 40).buffer(10, quad_segs=64)]))
    row = measure_stain(outlines, np.array([[40, 40]]), light.astype("f4"), False, Window(0, 0, 80, 80))[0]
    np.testing.assert_allclose(row, [1.2, 0, 0, 0, 0.1, 0, 0.2, 0.6], atol=1e-3)


def test_neighbourhood_features_of_a_lattice():
    x, y = np.mgrid[:100:10, :100:10].reshape(2, -1)
    shapes = features.measure_shapes(shapely.box(x, y, x + 6, y + 2), np.eye(3))
    row = dict(
        zip(features.feature_names(0), features.feature_table(shapes, np.empty((100, 0)), 0)[55], strict=True)
    )
    expected = {
        "nearest_distance": 10,
        "crowding": np.log10(8e6 / (200 * np.pi)),
        "alignment": 0.8,
        "neighbour_area": 12,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)
