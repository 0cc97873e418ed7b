"""One image file → 8-bit RGB, whatever its format, mode and orientation."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from mbdg_repro.errors import InputError

MOST_PIXELS = 100_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
"""Named, because Pillow would hand some other formats to external programs."""
SUFFIXES = frozenset(
    f".{suffix}"
    for kind in ("jpg jpeg jpe jfif jp2", "png webp tif tiff bmp gif ppm pgm", "avif heic heif")
    for suffix in kind.split()
)
"""HEIC cannot be read. It is here so that such photos are reported, and not passed over."""

# Pillow warns from 89 megapixels on. The limit here is MOST_PIXELS, and it is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(InputError):
    """The message is the reason alone. The caller knows the path."""


def read_image(path: Path) -> Image.Image:
    """Upright, with 16 bits scaled to 8, and with transparent parts shown on white."""
    too_large = UnreadableImageError(f"over the limit of {MOST_PIXELS // 10**6} megapixels")
    Image.init()
    try:
        with Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            image.load()
            return as_rgb(ImageOps.exif_transpose(image))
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


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values, white = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise UnreadableImageError(f"values lie outside 0 to {white}, so white is unknown")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def to_square(image: Image.Image, pixels: int) -> NDArray[np.uint8]:
    """(3, pixels, pixels). As in DomainBed, the aspect ratio is not kept."""
    square = image.resize((pixels, pixels), Image.Resampling.BILINEAR)
    return np.ascontiguousarray(np.asarray(square).transpose(2, 0, 1))
