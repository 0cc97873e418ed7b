import io
import struct
import zlib

import numpy as np
import pytest
from helpers import small, train
from image_sets import picture, save, write_folder
from PIL import Image, ImageCms, ImageFile

import mbdg_repro
from mbdg_repro import InputError
from mbdg_repro.applied.images.inspection import inspect
from mbdg_repro.experiments.datasets import decoding
from mbdg_repro.experiments.datasets.decoding import UnreadableImageError, read_image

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
    read = read_image(save(image, tmp_path / name, **options)).image
    np.testing.assert_array_equal(read, expected.convert("RGB"))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_orientation_is_applied_once(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = Image.fromarray(np.rot90(RGB))
    np.testing.assert_array_equal(
        read_image(save(on_its_side, tmp_path / name, exif=exif)).image, RGB
    )


STORED_AS = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).T,
    8: lambda pixels: np.rot90(pixels, -1),
}


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("pixels", [np.asarray(GREY), DEEP], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {}), ("a.tif", {}), ("a.tif", {"compression": "tiff_lzw"})]
)
def test_every_orientation_comes_out_upright(tmp_path, orientation, pixels, name, options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = Image.fromarray(np.ascontiguousarray(STORED_AS[orientation](pixels)))
    file = save(stored, tmp_path / name, exif=exif, **options)
    np.testing.assert_array_equal(read_image(file).image, GREY.convert("RGB"))


@pytest.mark.parametrize("pixels", [np.asarray(GREY), DEEP], ids=["8 bits", "16 bits"])
def test_a_tiff_in_which_zero_is_white(tmp_path, pixels):
    file = save(Image.fromarray(~pixels), tmp_path / "a.tif")
    zero_is_black, zero_is_white = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
    file.write_bytes(file.read_bytes().replace(zero_is_black, zero_is_white))
    np.testing.assert_array_equal(read_image(file).image, GREY.convert("RGB"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp"])
@pytest.mark.parametrize("block", [b"nonsense", b"II*\0\xff\xff\xff\x7f", b"MM"])
def test_a_broken_exif_block_does_not_damage_the_pixels(tmp_path, name, block):
    expected = read_image(save(RGB, tmp_path / name)).image
    file = save(RGB, tmp_path / name, exif=b"Exif\0\0" + block)
    np.testing.assert_array_equal(read_image(file).image, expected)


def test_only_the_named_benchmarks_read_a_truncated_jpeg(data_folder, monkeypatch):
    root = write_folder(data_folder / "VLCS", ["Caltech101", "LabelMe"])
    file = save(picture(0, size=(99, 99)), root / "LabelMe/cat/cut.jpg")
    file.write_bytes(file.read_bytes()[:-500])
    assert not mbdg_repro.load("vlcs").skipped
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # As importing DomainBed does.
    assert list(mbdg_repro.load(root).skipped) == ["LabelMe/cat/cut.jpg"]


@pytest.mark.parametrize("name", ["a.tif", "a.gif"])
def test_further_pages_are_reported_wherever_the_file_is_read(folder, caplog, name):
    file = save(RGB, folder / "day/cat" / name, save_all=True, append_images=[picture(1)])
    run = mbdg_repro.fit(folder, "erm", profile="smoke")
    caplog.clear()
    run.predict(file)
    report = inspect(mbdg_repro.load(folder))
    for text in (report["warnings"][0], run.warnings[0], caplog.text):
        assert "only the first is read: 1" in text
    assert report["noted"] == {"pages": [f"day/cat/{name}"]} and name in caplog.text


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp"])
def test_a_truncated_image_is_unreadable(tmp_path, name):
    path = save(picture(0, size=(99, 99)), tmp_path / name)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UnreadableImageError, match="truncated"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [15_812, 50_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    content = bytearray(save(RGB, tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">2I", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(UnreadableImageError, match="250 megapixels"):
        read_image(tmp_path / "a.png")


def linear_profile():
    """sRGB's primaries, with values that are proportional to light."""
    content = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    at = content.index(b"para")
    content[at : at + 14] = b"curv" + struct.pack(">2IH", 0, 1, 256)
    return bytes(content)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_a_colour_profile_is_applied(tmp_path, name):
    light = np.asarray(RGB) / 255
    file = save(RGB, tmp_path / name, icc_profile=linear_profile(), lossless=True)
    expected = 255 * (1.055 * light ** (1 / 2.4) - 0.055)
    np.testing.assert_allclose(read_image(file).image, expected, atol=1.5)


@pytest.mark.parametrize(
    ("image", "profile"),
    [
        (RGB, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()),
        (RGB, b"nonsense"),
        (GREY, linear_profile()),
    ],
    ids=["sRGB", "broken", "for colour images"],
)
def test_a_profile_that_says_nothing_changes_no_pixel(tmp_path, image, profile):
    file = save(image, tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_array_equal(read_image(file).image, image.convert("RGB"))


def test_a_profile_renames_only_own_data_and_hides_no_training_image(data_folder):
    root = write_folder(data_folder / "VLCS", ["Caltech101", "LabelMe"])
    named = mbdg_repro.load("vlcs").fingerprint
    run = mbdg_repro.fit(root, "erm", profile="smoke", settings={"validation_share": 0})
    for file in root.glob("*/*/*.png"):
        save(Image.open(io.BytesIO(file.read_bytes())), file, icc_profile=linear_profile())
    assert mbdg_repro.load("vlcs").fingerprint == named
    assert mbdg_repro.load(root).fingerprint != run.record.spec.fingerprint
    assert run.evaluate(root).empty


def with_fourth(band):
    return Image.fromarray(np.dstack([RGB, np.asarray(band, np.uint8)]))


def test_infrared_is_no_transparency_in_a_tiff(tmp_path):
    infrared = np.asarray(GREY).copy()
    infrared[:6], infrared[6, :3] = 0, 255  # Beyond the survey's edge, and a bright roof.
    decoded = read_image(save(with_fourth(infrared), tmp_path / "a.tif"))
    np.testing.assert_array_equal(decoded.image, RGB)
    assert decoded.notes == ("bands",)
    assert read_image(save(with_fourth(GREY), tmp_path / "a.png")).notes == ("translucent",)


def test_a_tiffs_real_transparency_is_shown_on_white(tmp_path):
    opaque = np.arange(120).reshape(10, 12) < 30
    decoded = read_image(save(with_fourth(255 * opaque), tmp_path / "a.tif"))
    np.testing.assert_array_equal(decoded.image, np.where(opaque[..., None], RGB, 255))
    assert not decoded.notes


def test_a_tiff_that_cannot_be_read_is_described(tmp_path):
    file = save(RGB, tmp_path / "a.tif")
    in_colour, grey = (struct.pack("<HHII", 262, 3, 1, value) for value in (2, 1))
    content = file.read_bytes().replace(in_colour, grey)
    file.write_bytes(content.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 16, 16, 16)))
    with pytest.raises(UnreadableImageError, match="3 bands of 16 bits"):
        read_image(file)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_large_image_is_read_upright_at_an_eighth(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoding, "LARGE", 10_000)
    exif = Image.Exif()
    exif[0x0112] = 6
    decoded = read_image(save(Image.new("RGB", (160, 80), "olive"), tmp_path / name, exif=exif))
    assert (decoded.image.size, decoded.pixels) == ((10, 20), 160 * 80)
    np.testing.assert_allclose(decoded.image.getpixel((5, 5)), (128, 128, 0), atol=2)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_photo_of_200_megapixels_is_read(tmp_path):
    file = save(Image.new("L", (16_320, 12_240), 99), tmp_path / "a.jpg")
    assert read_image(file).image.size == (2040, 1530)


def test_twelve_bits_in_sixteen_are_refused_until_white_is_given(folder, tmp_path):
    for path in folder.rglob("*.png"):
        save(grey := Image.open(path).convert("L"), path)
        deep = (np.asarray(grey) * (4095 / 255)).round().astype(np.uint16)
        save(Image.fromarray(deep), tmp_path / "deep" / path.relative_to(folder))
    with pytest.raises(InputError, match=r"16-bit images of day, dusk, night .*--white 4095"):
        small(mbdg_repro.load(tmp_path / "deep"), "erm")
    data = mbdg_repro.load(tmp_path / "deep", white=4095)
    assert data.fingerprint == mbdg_repro.load(folder).fingerprint
    run = mbdg_repro.open_run(train(small(data, "erm"), data).path)
    plain = train(small(data, "erm", trial=0), data).predict(folder)
    assert run.predict(tmp_path / "deep")["probability"].equals(plain["probability"])
    own = mbdg_repro.load(tmp_path / "deep", white="own").domain("day", 0, 12).train.images()
    assert own.amax(dim=(1, 2, 3)).min() > 0.9


def test_no_damage_to_a_colour_profile_rejects_the_image(tmp_path):
    whole = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for place in range(0, len(whole), 4):
        profile = whole[:place] + b"\xff\xfe\xfd\xfc" + whole[place + 4 :]
        Image.new("RGB", (4, 4), "grey").save(tmp_path / "photo.jpg", icc_profile=profile)
        assert read_image(tmp_path / "photo.jpg").image.size == (4, 4)
