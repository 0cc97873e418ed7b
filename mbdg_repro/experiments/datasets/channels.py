"""What an image's channels mean: transparency, further bands, and its ICC colour profile.

A TIFF's alpha band counts as such a measurement if most of what it shows is not opaque.
"""

import io
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLESPERPIXEL, ImageFileDirectory_v2

WITH_ALPHA = ("RGBA", "LA")
BIG_TIFF = 43
MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
"""Pillow's, for the colour space of a profile."""
ROUNDING = 2
"""In shades of 255. The many profiles that call themselves sRGB differ by about this much."""


def bands_stored_in(image: Image.Image) -> int:
    """How many bands a TIFF has, of which Pillow may read fewer. Other formats give 0."""
    return getattr(image, "tag_v2", {}).get(SAMPLESPERPIXEL, 0)


def has_a_band_for_alpha(image: Image.Image, file_format: str | None) -> bool:
    """Programs tag a TIFF's fourth band as alpha unasked. A real one shows most of what it does."""
    if file_format != "TIFF" or image.mode not in WITH_ALPHA:
        return False
    _, *partly, opaque = image.getchannel("A").histogram()
    return sum(partly) > opaque


def is_translucent(image: Image.Image) -> bool:
    """Whether most pixels are neither opaque nor clear."""
    if image.mode not in WITH_ALPHA:
        return False
    clear, *partly, opaque = image.getchannel("A").histogram()
    return sum(partly) > clear + opaque


def why_unreadable(path: Path) -> str | None:
    """The reason that Pillow does not open a TIFF, if its tags can be read."""
    try:
        with path.open("rb") as file:
            header = file.read(8)
            tags = ImageFileDirectory_v2(header + file.read(8 * (BIG_TIFF in header[2:4])))
            file.seek(tags.next or 0)
            tags.load(file)
        count, bits = tags.get(SAMPLESPERPIXEL, 1), max(tags[BITSPERSAMPLE])
    except Exception:  # Pillow rejects other files with many kinds of exception.
        return None
    return (
        f"a TIFF with {count} {'bands' if count > 1 else 'band'} of {bits} bits, in a form that "
        "cannot be read: save it as 8-bit RGB, or as one band of 16 bits"
    )


def in_srgb(rgb: Image.Image, original: Image.Image, profile: bytes | None) -> Image.Image:
    """`rgb` itself if there is no profile, or it is sRGB, broken, or for another kind of image.

    Args:
        original: the image that `rgb` was converted from.
    """
    transform = _transform(profile) if isinstance(profile, bytes) else None
    if transform is None or transform.input_mode != _space_of(original):
        return rgb
    source = original if original.mode == "CMYK" else rgb.convert(transform.input_mode)
    return transform.apply(source)


def _space_of(image: Image.Image) -> str:
    if image.mode == "CMYK":
        return image.mode
    return "RGB" if image.mode == "P" else Image.getmodebase(image.mode)


@lru_cache(maxsize=32)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    steps = np.arange(0, 256, 15, dtype=np.uint8)
    colours = np.stack(np.meshgrid(steps, steps, steps), axis=-1).reshape(1, -1, 3)
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = MODES[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        chart = Image.fromarray(colours).convert(mode)
        change = np.asarray(transform.apply(chart), int) - np.asarray(chart.convert("RGB"), int)
    except Exception:  # Damage surfaces as almost any exception. A viewer ignores such a profile.
        return None
    return transform if np.abs(change).max() > ROUNDING else None
