"""One image file → 8-bit sRGB, whatever its format, mode, profile and orientation.

An image of over 100 megapixels is read at an eighth of its width and height. The named benchmarks
ignore colour profiles and read truncated files, as DomainBed does.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION
from pydantic import PositiveInt

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.settings import Settings
from mbdg_repro.experiments.datasets import channels

MOST_PIXELS = 250_000_000
LARGE, SHRINKING = 100_000_000, 8
"""An image of more pixels is read at an eighth of its size, and while no other such one is."""
_ONE_LARGE_IMAGE = threading.Lock()
FORMATS = (*("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000"), "DIB", "TGA")
"""Named, because Pillow would hand some other formats to external programs."""
SUFFIXES = frozenset(
    f".{suffix}"
    for kind in (
        "jpg jpeg jpe jfif jfi jif pjpeg pjp mpo jp2 j2k j2c jpc jpf jpx",
        "png apng webp tif tiff bmp dib gif ppm pgm pbm pnm tga avif heic heif",
    )
    for suffix in kind.split()
)
"""HEIC cannot be read. It is here so that such photos are reported, and not passed over."""
DEEP_WHITE = 65535
DARK = 1 / 8
"""An image of 16 bits whose brightest pixel is under this share of white is all but black."""
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What makes an image upright, by its EXIF orientation."""
White = int | Literal["own"] | None
"""The value that is white in an image of more than 8 bits, or each image's own brightest."""
NOTES = {
    "pages": (
        "Files with several pages or frames, of which only the first is read",
        "If the others matter, save each file as one RGB image.",
    ),
    "bands": (
        "Files with further bands, such as infrared, which are not read",
        "If those matter, save the three that matter most as an RGB image.",
    ),
    "translucent": (
        "Files that are partly transparent nearly everywhere, and are shown on white",
        "If their last band is no transparency, save them without it.",
    ),
}
"""What may have been lost in reading a file, and the remedy."""

# Pillow warns from its limit on, and refuses twice that. Ours is MOST_PIXELS, and it is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS // 2)


class Scale(Settings):
    white: PositiveInt | Literal["own"] | None


class UnreadableImageError(InputError):
    """The message is the reason alone. The caller knows the path."""


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    """Upright, in sRGB, with 16 bits scaled to 8, and with transparent parts shown on white."""
    stored: Image.Image
    """The same before its colour profile was applied, or `image` itself if that changed nothing."""
    pixels: int
    """How many the file has."""
    peak: float | None
    """If the file has more than 8 bits: its brightest value as a share of white."""
    notes: tuple[str, ...]
    """Keys of `NOTES`."""


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image, and read only its header."""
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    # Given a path, Pillow maps the file, and scrambles a TIFF that is stored on its side.
    with path.open("rb") as file, Image.open(file, formats=formats) as image:
        yield image


@contextmanager
def truncated_images(allowed: bool) -> Iterator[None]:
    """Pillow has one switch for the whole process, which other code may have set."""
    before = ImageFile.LOAD_TRUNCATED_IMAGES
    ImageFile.LOAD_TRUNCATED_IMAGES = allowed
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = before


def read_image(path: Path, white: White = None, uses_profile: bool = True) -> Decoded:
    too_large = UnreadableImageError(f"over the limit of {MOST_PIXELS // 10**6} megapixels")
    try:
        with open_image(path) as image:
            pixels = image.width * image.height
            if pixels > MOST_PIXELS:
                raise too_large
            with _ONE_LARGE_IMAGE if pixels > LARGE else nullcontext():
                return _decode(image, white, uses_profile)
    except (UnreadableImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        if path.stat().st_size == 0:
            raise UnreadableImageError("the file is empty") from None
        reason = channels.why_unreadable(path) or "not an image in a format that can be read"
        raise UnreadableImageError(reason) from None
    except Exception as error:  # Decoders report damage with many kinds of exception.
        reason = getattr(error, "strerror", None) or f"damaged or truncated: {error}"
        raise UnreadableImageError(reason) from None


def _decode(image: Image.Image, white: White, uses_profile: bool) -> Decoded:
    deep_colour = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
    if deep_colour and white not in (None, DEEP_WHITE):
        raise UnreadableImageError("only the top 8 bits of 16-bit colour can be read")
    notes = []
    # A phone's photo may carry a preview or a depth map as a second frame.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        notes.append("pages")
    zero_is_white = getattr(image, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0
    profile = image.info.get("icc_profile") if uses_profile else None
    pixels = image.width * image.height

    picture = _upright(_loaded(image), image)
    if channels.has_a_band_for_alpha(picture, image.format):
        picture = picture.convert(picture.mode.removesuffix("A"))
    if channels.bands_stored_in(image) > len(picture.getbands()):
        notes.append("bands")
    elif channels.is_translucent(picture):
        notes.append("translucent")

    rgb = as_rgb(picture, white)
    peak = None
    if deep_colour or _is_deep(image):
        peak = float(np.asarray(rgb).max() / 255)
        if zero_is_white:  # Pillow inverts only the images of up to 8 bits.
            rgb = ImageOps.invert(rgb)
    return Decoded(channels.in_srgb(rgb, picture, profile), rgb, pixels, peak, tuple(notes))


def _loaded(image: Image.Image) -> Image.Image:
    """A large one is shrunk. A JPEG is then never held at its full size."""
    if image.width * image.height > LARGE:
        image.draft(None, _shrunk(image))
    image.load()
    if image.width * image.height > LARGE:
        return image.resize(_shrunk(image), Image.Resampling.NEAREST)
    return image


def _shrunk(image: Image.Image) -> tuple[int, int]:
    return max(1, image.width // SHRINKING), max(1, image.height // SHRINKING)


def _upright(image: Image.Image, opened: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails if one is broken."""
    try:
        turn = TURNS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The pixels are whole, and a viewer would show them as they are.
        turn = None
    return image if turn is None else image.transpose(turn)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def as_rgb(image: Image.Image, white: White = None) -> Image.Image:
    if _is_deep(image):
        values = np.asarray(image, dtype=np.float32)
        usual = 1 if image.mode == "F" else DEEP_WHITE
        top = (float(values.max()) or 1) if white == "own" else white or usual
        if not (values.min() >= 0 and values.max() <= top < np.inf):
            raise UnreadableImageError(f"values lie outside 0 to {top}, so white is unknown")
        image = Image.fromarray((values * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_square(image: Image.Image, pixels: int) -> NDArray[np.uint8]:
    """(3, pixels, pixels). As in DomainBed, the aspect ratio is not kept."""
    square = image.resize((pixels, pixels), Image.Resampling.BILINEAR)
    return np.ascontiguousarray(np.asarray(square).transpose(2, 0, 1))
