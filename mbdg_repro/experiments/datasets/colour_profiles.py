"""An image's colours as a viewer shows them, by the ICC profile that its file carries."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
"""Pillow's, for the colour space of a profile."""
ROUNDING = 2
"""In shades of 255. The many profiles that call themselves sRGB differ by about this much."""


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
