import struct
import zlib

import numpy as np
import pytest
from image_sets import picture, save
from PIL import Image

from mbdg_repro.data.decoding import UnreadableImageError, read_image

RGB = picture(0)
GREY = RGB.convert("L")
DEEP = 257 * np.asarray(GREY).astype(np.uint16)


@pytest.mark.parametrize(
    ("image", "name", "options", "expected"),
    [
        (RGB, "a.BMP", {}, RGB),
        (RGB, "a.webp", {"lossless": True}, RGB),
        (RGB, "a.tiff", {}, RGB),
        (RGB, "misnamed.JPG", {"format": "PNG"}, RGB),
        (RGB.convert("RGBA"), "a.png", {}, RGB),
        (RGB.convert("CMYK"), "a.tif", {}, RGB),
        (RGB.quantize(256), "a.png", {}, RGB),
        (GREY, "a.png", {}, GREY),
        (GREY.convert("LA"), "a.png", {}, GREY),
        (Image.fromarray(DEEP), "a.png", {}, GREY),
        (Image.fromarray(DEEP.astype(">u2")), "a.tif", {}, GREY),
        (Image.fromarray(np.asarray(GREY, np.float32) / 255), "a.tif", {}, GREY),
        (Image.new("RGBA", (2, 2)), "a.png", {}, Image.new("RGB", (2, 2), "white")),
    ],
)
def test_formats_and_modes_give_the_same_pixels(tmp_path, image, name, options, expected):
    read = read_image(save(image, tmp_path / name, **options))
    np.testing.assert_array_equal(read, expected.convert("RGB"))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_orientation_is_applied_once(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = Image.fromarray(np.rot90(RGB))
    np.testing.assert_array_equal(read_image(save(on_its_side, tmp_path / name, exif=exif)), RGB)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp"])
def test_a_truncated_image_is_unreadable(tmp_path, name):
    path = save(picture(0, size=(99, 99)), tmp_path / name)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [10_001, 50_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    content = bytearray(save(RGB, tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UnreadableImageError, match="100 megapixels"):
        read_image(tmp_path / "a.png")
