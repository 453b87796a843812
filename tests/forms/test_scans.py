import pickle
import struct
import zlib

import cloudpickle
import numpy as np
import pytest
import tifffile
from forms import tiny
from PIL import Image
from skimage.transform import downscale_local_mean

import nucleospot as ns
from nucleospot._tiling.multiscale import levels_of

RGB = np.random.default_rng(0).integers(0, 256, (1100, 501, 3), np.uint8)
GREY, DEEP = RGB[:, :, :1], RGB.astype(np.uint16) * 257
RGBA = np.dstack([RGB, np.full_like(GREY, 255)])
RGBA[:20] = 0
ON_WHITE = np.where(RGBA[:, :, 3:] == 0, 255, RGB).astype(np.uint8)
PLANES = RGB.transpose(2, 0, 1)
PALETTE = np.random.default_rng(1).integers(0, 256, (3, 256), np.uint16)
SPOTS = tiny.spots()


def image_of(source):
    return levels_of(ns.io.from_arrays(SPOTS, source, **tiny.MEASURES)["image"])


def tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


def picture(pixels, mode=None, **options):
    return lambda path: Image.fromarray(pixels).convert(mode).save(path, **options)


def with_thumbnail_first(path):
    with tifffile.TiffWriter(path) as file:
        file.write(RGB[:50, :40])
        file.write(RGB, tile=(256, 256), subifds=1)
        file.write(RGB[::2, ::2], tile=(256, 256), subfiletype=1)


FILES = {
    "one strip.tif": (tiff(RGB), RGB),
    "big-endian.tif": (tiff(DEEP - 1, byteorder=">"), DEEP - 1),
    "strips.TIFF": (tiff(RGB, compression="lzw", rowsperstrip=70), RGB),
    "tiles.btf": (tiff(RGB, tile=(240, 240), bigtiff=True), RGB),
    "planes.tif": (tiff(PLANES, photometric="rgb", planarconfig="separate"), RGB),
    "transparent.tif": (tiff(RGBA), ON_WHITE),
    "inverted.tif": (tiff(~GREY[:, :, 0], photometric="miniswhite"), GREY),
    "palette.tif": (tiff(GREY[:, :, 0], colormap=PALETTE << 8), PALETTE.T[GREY[:, :, 0]].astype(np.uint8)),
    "pyramid.ome.tif": (with_thumbnail_first, RGB),
    "transparent.png": (picture(RGBA, compress_level=0), ON_WHITE),
    "grey.png": (picture(GREY[:, :, 0], "LA", compress_level=0), GREY),
    "deep.png": (picture(DEEP[:, :, 0], compress_level=0), DEEP[:, :, :1]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_pixels(name, tmp_path):
    write, expected = FILES[name]
    write(tmp_path / name)
    found = image_of(tmp_path / name)[0]
    assert found.dtype == expected.dtype
    np.testing.assert_array_equal(found, expected.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("name", "write"), [("a.jpg", picture(RGB)), ("a.tif", tiff(RGB, compression="jpeg"))]
)
def test_jpeg_is_decoded_as_pillow_decodes_it(name, write, tmp_path):
    write(tmp_path / name)
    with Image.open(tmp_path / name) as expected:
        difference = image_of(tmp_path / name)[0].to_numpy().transpose(1, 2, 0) - np.asarray(expected, int)
    assert np.abs(difference).mean() < 1


@pytest.mark.parametrize(
    ("given", "expected"),
    [(RGBA, ON_WHITE), (RGBA / 255, ON_WHITE / 255), (GREY[:, :, 0], GREY), (RGB[:, :, [0, 1, 2, 0]],) * 2],
)
def test_arrays(given, expected):
    np.testing.assert_array_equal(image_of(given)[0], expected.transpose(2, 0, 1))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_each_level_is_the_mean_of_the_one_before(dtype):
    levels = image_of(np.tile(DEEP, (2, 1, 1))[:2049].astype(dtype))
    assert [level.shape for level in levels] == [(3, 2049, 501), (3, 1024, 250)]
    np.testing.assert_allclose(
        levels[1], downscale_local_mean(levels[0].to_numpy()[:, :-1, :-1], (1, 2, 2)), atol=0.5
    )


@pytest.mark.parametrize("name", ["one strip.tif", "tiles.btf", "grey.png"])
def test_a_scan_can_travel_to_a_worker(name, tmp_path):
    write, expected = FILES[name]
    write(tmp_path / name)
    sent = pickle.loads(cloudpickle.dumps(image_of(tmp_path / name)[0].data))
    np.testing.assert_array_equal(sent, expected.transpose(2, 0, 1))


def test_stains_keep_their_names(tmp_path):
    names = ["FITC", "DAPI", "Cy5"]
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    tifffile.imwrite(tmp_path / "a.ome.tif", PLANES, photometric="minisblack", metadata=metadata)
    found = image_of(tmp_path / "a.ome.tif")[0]
    assert found.c.to_numpy().tolist() == names
    np.testing.assert_array_equal(found, PLANES)


def test_a_scanner_file(shared_data):
    path = shared_data / "he_cmu_skin/CMU-1-Small-Region.svs"
    np.testing.assert_array_equal(image_of(path)[0], tifffile.imread(path).transpose(2, 0, 1))


def cut_short(write):
    def spoil(path):
        write(path)
        path.write_bytes(path.read_bytes()[:100_000])

    return spoil


def huge_png(path):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 10**5, 10**5, 8, 2, 0, 0, 0), b"IDAT"]
    packed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(packed))


def huge_tiff(path):
    tifffile.imwrite(path, RGB, tile=(256, 256), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength"):
            file.pages[0].tags[tag].overwrite(10**6, dtype=4)


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.tif", cut_short(tiff(RGB)), "cut short"),
        ("a.jpg", cut_short(picture(RGB)), "truncated"),
        ("a.czi", lambda path: path.write_text("ZISRAW"), "not an image"),
        ("a.tif", tiff(PLANES, imagej=True, metadata={"axes": "ZYX"}), "one plane"),
        ("a.tif", tiff(RGBA, photometric="separated"), "neither RGB nor grey"),
        ("a.png", huge_png, "limit is 2,000,000,000"),
        ("a.tif", huge_tiff, "limit is 50,000,000,000"),
        ("a.tif", lambda path: path.with_name("b.tif").touch(), "no image at .*'b.tif'"),
    ],
)
def test_a_file_that_cannot_serve(name, write, message, tmp_path):
    write(tmp_path / name)
    with pytest.raises(ns.NucleospotError, match=message):
        image_of(tmp_path / name)


@pytest.mark.parametrize(
    ("image", "message"),
    [(PLANES, "channels last"), (RGB[:100, :100], "do not lie on"), (object(), "path or an array")],
)
def test_an_array_that_cannot_serve(image, message):
    with pytest.raises(ns.NucleospotError, match=message):
        image_of(image)
