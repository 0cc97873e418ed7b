"""One image file → 8-bit RGB, whatever its format, mode and orientation."""

import warnings
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from mbdg_repro.errors import InputError

MOST_PIXELS = 100_000_000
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
White = int | Literal["own"] | None
"""The value that is white in an image of more than 8 bits, or each image's own brightest."""

# Pillow warns from 89 megapixels on. The limit here is MOST_PIXELS, and it is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(InputError):
    """The message is the reason alone. The caller knows the path."""


def open_image(path: Path) -> Image.Image:
    """Only its header is read."""
    Image.init()
    return Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])


def read_image(path: Path, white: White = None) -> Image.Image:
    """Upright, with 16 bits scaled to 8, and with transparent parts shown on white.

    If it had more than 8 bits, `info["peak"]` is its brightest value as a share of white.
    """
    too_large = UnreadableImageError(f"over the limit of {MOST_PIXELS // 10**6} megapixels")
    try:
        with open_image(path) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            cut = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
            deep = cut or image.mode.startswith(("I", "F"))
            if cut and white not in (None, DEEP_WHITE):
                raise UnreadableImageError("only the top 8 bits of 16-bit colour can be read")
            image.load()
            rgb = as_rgb(ImageOps.exif_transpose(image), white)
            rgb.info = {"peak": float(np.asarray(rgb).max() / 255)} if deep else {}
            return rgb
    except (UnreadableImageError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        empty = path.stat().st_size == 0
        reason = "the file is empty" if empty else "not an image in a format that can be read"
        raise UnreadableImageError(reason) from None
    except Exception as error:  # Decoders report damage with many kinds of exception.
        reason = getattr(error, "strerror", None) or f"damaged or truncated: {error}"
        raise UnreadableImageError(reason) from None


def as_rgb(image: Image.Image, white: White = None) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values, usual = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else DEEP_WHITE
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
