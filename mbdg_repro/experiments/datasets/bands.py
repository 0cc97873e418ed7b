"""The bands of a file that are no red, green and blue, such as an aerial photograph's infrared.

A TIFF's alpha band counts as such a measurement if most of what it shows is not opaque.
"""

from pathlib import Path

from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLESPERPIXEL, ImageFileDirectory_v2

WITH_ALPHA = ("RGBA", "LA")
BIG_TIFF = 43


def stored_in(image: Image.Image) -> int:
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
    """Of a TIFF that Pillow does not open, if its tags can be read."""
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
