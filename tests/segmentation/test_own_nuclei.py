import numpy as np
import pandas as pd
import pytest
import shapely
from geopandas import GeoDataFrame
from segmentation.slides import labels, painted, polygons, segmented, slide
from spatialdata import SpatialData
from spatialdata.models import Labels2DModel, ShapesModel
from spatialdata.transformations import Scale

import nucleospot as ns
from nucleospot._slide.transforms import coordinate_systems
from nucleospot._store.records import record_of
from nucleospot._tiling import pyramid
from nucleospot.im._segment_plan import SegmentationOptions, plan_segmentation

PIXELS, CENTRES = painted()


@pytest.fixture(scope="module")
def found():
    return segmented(slide(PIXELS))


def shapes(geometry, index=None, **options):
    return ShapesModel.parse(GeoDataFrame(geometry=list(geometry), index=index), **options)


def own(element, pixels=PIXELS, **options):
    sdata = SpatialData() if pixels is None else slide(pixels)
    sdata["mine"] = element
    return segmented(sdata, nuclei_key="mine", model="never loaded", **options)


def test_polygons_keep_their_ids_and_get_the_features_that_a_model_would_give(found):
    names = [f"cell {i}" for i in range(len(polygons(found)))]
    halved = shapely.transform(polygons(found), lambda xy: xy / 2)
    sdata = own(shapes(halved, names, transformations={"global": Scale([2, 2], ("x", "y"))}), tile_size=100)
    columns = record_of(found, "nucleus_boundaries").parameters["features"]
    assert list(sdata["nucleus_boundaries"]["source_id"]) == names
    pd.testing.assert_frame_equal(
        sdata["nucleus_boundaries"][columns], found["nucleus_boundaries"][columns], atol=1e-4
    )
    np.testing.assert_array_equal(labels(sdata), labels(found))
    assert shapely.equals_exact(polygons(sdata, "mine"), halved, 0).all()


def test_labels_come_back_pixel_for_pixel_across_blocks(found, monkeypatch):
    monkeypatch.setattr(pyramid, "BLOCK", 97)
    given = labels(found).astype(np.int64) * 1_000_003
    sdata = own(Labels2DModel.parse(given, dims="yx"))
    source_ids = np.array([0, *map(int, sdata["nucleus_boundaries"]["source_id"])])
    np.testing.assert_array_equal(source_ids[labels(sdata)], given)
    stain = [s["nucleus_boundaries"]["stain_mean"] for s in (sdata, found)]
    np.testing.assert_allclose(*stain, atol=0.05)


def test_one_corrected_pixel_changes_the_fingerprint(found):
    def planned(given):
        sdata = SpatialData(labels={"mine": Labels2DModel.parse(given, dims="yx")})
        return (
            plan_segmentation(sdata, SegmentationOptions(nuclei_key="mine", microns_per_pixel=1))
            .records["nucleus_boundaries"]
            .fingerprint
        )

    corrected = labels(found).copy()
    corrected[333, 444] = 9
    assert planned(labels(found)) == planned(labels(found)) != planned(corrected)


def test_circles_without_an_image_have_no_features_and_no_labels():
    scale = {"global": Scale([3, 3], ("x", "y"))}
    sdata = own(ShapesModel.parse(CENTRES, geometry=0, radius=4, transformations=scale), None)
    ns.im.expand_nuclei(sdata)
    assert not sdata.labels
    assert record_of(sdata, "nucleus_boundaries").parameters["features"] == []
    assert sdata["nucleus_boundaries"]["source_id"].iloc[0] == "0"
    np.testing.assert_allclose(shapely.get_coordinates(shapely.centroid(polygons(sdata))), CENTRES)
    np.testing.assert_allclose(coordinate_systems(sdata["cell_boundaries"])["global"], np.diag([3, 3, 1]))


def test_circles_on_an_image_have_its_stain():
    nuclei = own(ShapesModel.parse(CENTRES, geometry=0, radius=5))["nucleus_boundaries"]
    assert (nuclei["stain_mean"] > nuclei["ring_stain"]).all()


def test_awkward_polygons_are_mended_or_named():
    bow_tie, line = (
        shapely.Polygon([(0, 0), (9, 9), (9, 0), (0, 9)]),
        shapely.Polygon([(0, 0), (1, 1), (2, 2)]),
    )
    with pytest.warns(ns.NucleospotWarning, match="no area.*'line'"):
        sdata = own(
            shapes([bow_tie, line, shapely.box(-50, -50, -40, -40)], ["tie", "line", "off the image"])
        )
    nuclei = sdata["nucleus_boundaries"]
    assert list(nuclei["source_id"]) == ["tie", "off the image"]
    assert nuclei.is_valid.all()
    np.testing.assert_allclose(nuclei["area"], [40.5 / 4, 25])
    assert np.isfinite(nuclei.select_dtypes("number")).all(axis=None)


def test_a_single_nucleus_has_finite_features():
    assert np.isfinite(
        own(shapes([shapely.box(5, 5, 15, 15)]))["nucleus_boundaries"].select_dtypes("number")
    ).all(axis=None)


def test_shapes_that_are_no_nuclei_are_refused():
    with pytest.raises(ns.NucleospotError, match=r"not polygons.*'1'"):
        own(shapes([shapely.box(0, 0, 5, 5), shapely.Polygon()]))


def test_stain_is_not_guessed_among_many_channels():
    with pytest.warns(ns.NucleospotWarning, match="--channel"):
        sdata = own(shapes([shapely.box(5, 5, 15, 15)]), np.zeros((40, 40, 5), np.uint8))
    assert "stain_mean" not in sdata["nucleus_boundaries"]
