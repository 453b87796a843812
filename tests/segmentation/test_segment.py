import pickle

import cloudpickle
import dask
import numpy as np
import pandas as pd
import pytest
import shapely
import spatialdata
import tifffile
from anndata import AnnData
from scipy import ndimage
from segmentation.slides import MICRONS, centre_f1, labels, painted, polygons, segmented, slide
from spatialdata.models import Image2DModel, ShapesModel, TableModel
from spatialdata.transformations import Affine, Identity

import nucleospot as ns
from nucleospot._slide.transforms import coordinate_systems
from nucleospot._store.records import record_of
from nucleospot._tiling.pyramid import LazyWindow
from nucleospot.im._segment_plan import SegmentationOptions, plan_segmentation
from nucleospot.im._sources import ImageTooCoarseError

PIXELS, CENTRES = painted()


@pytest.fixture(scope="module")
def whole():
    return segmented(slide(PIXELS))


def dark_blobs(tile):
    return ndimage.label(ndimage.binary_opening(ndimage.binary_fill_holes(tile[..., 0] < 0.6), iterations=2))[
        0
    ]


def assert_same_nuclei(a, b):
    pd.testing.assert_frame_equal(
        a["nucleus_boundaries"].to_wkb(), b["nucleus_boundaries"].to_wkb(), check_exact=True
    )


def test_the_bundled_model_finds_painted_nuclei(whole):
    nuclei = whole["nucleus_boundaries"]
    assert centre_f1(polygons(whole), CENTRES) > 0.97
    assert nuclei.is_valid.all()
    assert list(nuclei.index) == list(range(1, len(nuclei) + 1))
    assert nuclei["area"].median() == pytest.approx(np.pi * 3.9 * 2.9, rel=0.2)
    assert np.isfinite(nuclei[record_of(whole, "nucleus_boundaries").parameters["features"]]).all(axis=None)


@pytest.mark.parametrize("options", [{}, {"prob_thresh": 0.15}, {"model": dark_blobs}])
def test_tiles_threads_and_chunks_change_nothing(options):
    crowded = painted(spacing=8.5)[0]
    with dask.config.set(num_workers=1):
        untiled = segmented(slide(crowded), **options)
    with dask.config.set(num_workers=3):
        tiled = segmented(slide(crowded, chunks=(1, 90, 70)), tile_size=130, **options)
    assert len(polygons(untiled)) > 100
    assert_same_nuclei(tiled, untiled)


def test_tasks_survive_the_trip_to_another_process(whole):
    def elsewhere(graph, keys, **options):
        graph = graph.__dask_graph__() if hasattr(graph, "__dask_graph__") else graph
        return dask.get(pickle.loads(cloudpickle.dumps(dict(graph))), keys)

    with dask.config.set(scheduler=elsewhere):
        sdata = segmented(slide(PIXELS))
        drawn = labels(sdata)
    assert_same_nuclei(sdata, whole)
    np.testing.assert_array_equal(drawn, labels(whole))


def test_labels_and_polygons_agree_at_every_level_across_chunks():
    pixels = painted(160, 2700)[0]
    sdata = segmented(slide(pixels, scale_factors=[2, 3]))
    assert set(np.unique(labels(sdata))) == {0, *sdata["nucleus_boundaries"].index}
    for level in range(3):
        drawn = labels(sdata, level=level)
        assert drawn.shape == sdata["image"][f"scale{level}"]["image"].shape[1:]
        y, x = (np.indices(drawn.shape) + 0.5) * np.divide(pixels.shape[:2], drawn.shape)[:, None, None]
        assert shapely.intersects_xy(polygons(sdata)[drawn[drawn > 0] - 1], x[drawn > 0], y[drawn > 0]).all()
        np.testing.assert_array_equal(
            drawn > 0, shapely.intersects_xy(shapely.union_all(polygons(sdata)), x, y)
        )


def test_results_lie_on_the_image_under_any_transform_and_survive_a_write(whole, tmp_path):
    matrix = np.array([[1.2, 1.6, 30], [1.6, -1.2, -7], [0, 0, 1]])  # turns, flips, scales and shifts
    transformations = {"global": Affine(matrix, ("x", "y"), ("x", "y")), "pixels": Identity()}
    slide(PIXELS, transformations=transformations).write(tmp_path / "slide.zarr")
    ns.io.write(segmented(ns.io.read(tmp_path / "slide.zarr")))
    stored = spatialdata.read_zarr(tmp_path / "slide.zarr")
    assert_same_nuclei(stored, whole)
    np.testing.assert_array_equal(labels(stored), labels(whole))
    for name in ("nucleus_boundaries", "nucleus_labels"):
        np.testing.assert_allclose(coordinate_systems(stored[name])["global"], matrix)
        np.testing.assert_allclose(coordinate_systems(stored[name])["pixels"], np.eye(3))


def test_a_fine_scan_is_read_from_a_coarser_level(monkeypatch):
    pixels, centres = painted(1200, 1200, microns=0.1)
    sdata, shapes, read = slide(pixels, scale_factors=[2, 2, 2]), [], LazyWindow.read
    plan = plan_segmentation(sdata, SegmentationOptions(model="bundled", microns_per_pixel=0.1))
    monkeypatch.setattr(LazyWindow, "read", lambda self: (shapes.append(self.shape), read(self))[1])
    plan.execute()
    assert max(shapes) == (300, 300)
    assert centre_f1(polygons(sdata), centres) > 0.95


@pytest.mark.parametrize(
    "convert",
    [
        lambda pixels: pixels.astype(np.uint16) * 257,
        lambda pixels: pixels / 255,
        lambda pixels: pixels.mean(axis=2).astype(np.uint8),
        lambda pixels: np.pad(pixels, [(0, 500), (0, 0), (0, 0)]),
    ],
    ids=["16 bit", "float", "grey", "black margin"],
)
def test_other_forms_of_a_scan(convert):
    assert centre_f1(polygons(segmented(slide(convert(PIXELS)))), CENTRES) > 0.93


def fluorescence():
    noise = np.random.default_rng(0).normal(300, 8, (*PIXELS.shape[:2], 3))
    noise[..., 1] += 20 * np.clip(200.0 - PIXELS[..., 0], 0, None)
    return slide(noise.astype(np.uint16), c_coords=["CD3", "DAPI", "CD8"])


@pytest.mark.parametrize("channel", ["DAPI", 1, "1"])
def test_a_chosen_fluorescence_channel(channel):
    sdata = segmented(fluorescence(), channel=channel)
    nuclei = sdata["nucleus_boundaries"]
    assert centre_f1(polygons(sdata), CENTRES) > 0.95
    assert "eosin_mean" not in nuclei
    assert nuclei["stain_mean"].median() > 5 * nuclei["ring_stain"].median()


@pytest.mark.parametrize(
    ("level", "noise", "n"), [(240, 0, 3), (225, 4, 3), (255, 0, 3), (0, 0, 3), (0, 0, 1), (30, 5, 1)]
)
def test_a_blank_image_has_no_nuclei(level, noise, n):
    pixels = np.random.default_rng(0).normal(level, noise, (300, 300, n)).clip(0, 255).astype(np.uint8)
    with pytest.warns(ns.NucleospotWarning, match="no nuclei"):
        sdata = segmented(slide(pixels))
    assert "nucleus_boundaries" not in sdata
    assert not labels(sdata).any()


def test_a_real_scan_has_nuclei_in_its_tissue_and_none_on_its_glass(shared_data):
    pixels = tifffile.imread(shared_data / "he_cmu_skin" / "CMU-1-Small-Region.svs")
    drawn = labels(segmented(slide(pixels)))
    glass = ndimage.minimum_filter(ndimage.uniform_filter(pixels[..., 1], 5), 41) > 200
    assert glass.mean() > 0.4
    assert drawn.max() > 1000
    assert not drawn[glass].any()
    with pytest.warns(ns.NucleospotWarning, match="no nuclei"):
        segmented(slide(pixels[1400:2400, :500]))


def test_sections_get_their_own_elements_and_ids():
    images, shapes = {}, {}
    for name, pixels in (("a", PIXELS), ("b", PIXELS[:200])):
        images[f"image_{name}"] = Image2DModel.parse(
            pixels.transpose(2, 0, 1), dims="cyx", transformations={name: Identity()}
        )
        shapes[name] = ShapesModel.parse(
            np.array([[50.0, 50]]), geometry=0, radius=20, transformations={name: Identity()}
        )
    obs = pd.DataFrame({"region": pd.Categorical(["a", "b"]), "id": [0, 0]}, index=["x", "y"])
    table = TableModel.parse(
        AnnData(np.ones((2, 2)), obs), region=["a", "b"], region_key="region", instance_key="id"
    )
    sdata = segmented(
        spatialdata.SpatialData(images=images, shapes=shapes, tables={"table": table}), key_added="ns"
    )
    ns.im.expand_nuclei(sdata, key_added="ns")
    ids = [sdata[f"ns_cell_boundaries_{name}"].index for name in "ab"]
    assert [*ids[0], *ids[1]] == list(range(1, len(ids[0]) + len(ids[1]) + 1))
    assert set(np.unique(labels(sdata, "ns_nucleus_labels_b"))) == {0, *ids[1]}


def test_not_inplace_leaves_the_slide_alone(whole):
    sdata = slide(PIXELS)
    result = ns.im.segment_nuclei(sdata, model="bundled", microns_per_pixel=MICRONS, inplace=False)
    assert [name for _, name, _ in sdata.gen_elements()] == ["image"]
    assert_same_nuclei(result, whole)


def test_the_record_changes_with_what_changes_the_result(whole):
    def planned(pixels=PIXELS, **options):
        plan = plan_segmentation(
            slide(pixels),
            SegmentationOptions(**{"model": "bundled", "microns_per_pixel": MICRONS, **options}),
        )
        return plan.records["nucleus_boundaries"].fingerprint

    assert planned() == planned(tile_size=100) == record_of(whole, "nucleus_labels").fingerprint
    assert (
        len({planned(), planned(PIXELS[::-1]), planned(prob_thresh=0.61), planned(microns_per_pixel=0.6)})
        == 4
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "versatile"}, "no model 'versatile'.*'bundled'"),
        ({"channel": "DAPI"}, "no channel 'DAPI'"),
        ({"prob_thresh": 1.5}, "prob_thresh.*between 0 and 1"),
        ({"tile_size": 0}, "tile_size"),
        ({"model_microns_per_pixel": 1e-4}, "model_microns_per_pixel"),
        ({"device": "cuda:99"}, "no device"),
        ({"model": lambda tile: tile}, "integer labels"),
        ({"model": dark_blobs, "nms_thresh": 0.3}, "apply to StarDist"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ns.NucleospotError, match=message):
        segmented(slide(PIXELS), **options)


def test_a_preview_is_refused_with_both_pixel_sizes():
    with pytest.raises(ImageTooCoarseError, match=r"4\.5 µm.*2 µm"):
        plan_segmentation(slide(PIXELS), SegmentationOptions(model="bundled", microns_per_pixel=4.5))


def test_fluorescence_is_not_read_as_he():
    with pytest.raises(ns.NucleospotError, match=r"'DAPI'.*--channel"):
        segmented(fluorescence())
    blue = np.clip(2 * (170.0 - PIXELS[..., :1]), 0, 255) * [0, 0, 1] + 3
    with pytest.raises(ns.NucleospotError, match=r"dark ground.*--channel"):
        segmented(slide(blue.astype(np.uint8), c_coords=list("rgb")))


def test_the_users_element_keeps_its_name():
    sdata = slide(PIXELS)
    sdata["nucleus_boundaries"] = ShapesModel.parse(np.array([[1.0, 1]]), geometry=0, radius=1)
    with pytest.raises(ns.NucleospotError, match="key_added"):
        plan_segmentation(sdata, SegmentationOptions(model="bundled", microns_per_pixel=MICRONS))
