"""Generated images, in the layouts of folders and of WILDS."""

import csv

import numpy as np
from PIL import Image

DOMAINS, CLASSES = ("day", "dusk", "night"), ("cat", "dog")


def picture(seed, shade=128, size=(12, 10)):
    """Noise around a shade of grey."""
    noise = np.random.default_rng(seed).integers(-20, 20, (size[1], size[0], 3))
    return Image.fromarray((shade + noise).astype(np.uint8))


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_folder(root, domains=DOMAINS, classes=CLASSES, count=5):
    """DOMAIN/CLASS/N.png. A class is a shade, so it can be learned."""
    for d, domain in enumerate(domains):
        for c, name in enumerate(classes):
            for n in range(count):
                shade = 30 + 190 * c // max(1, len(classes) - 1)
                save(picture([d, c, n], shade), root / domain / name / f"{n}.png")
    return root


def write_csv(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def patch_path(patient, node, x, y):
    stem = f"patient_{int(patient):03d}_node_{node}"
    return f"patches/{stem}/patch_{stem}_x_{x}_y_{y}.png"


def write_camelyon17(root):
    """Ten patches a hospital, of which the last two have split 1."""
    rows = [
        [10 * center + n, f"{center + 4:03d}", 1, n, 7, n % 2, 10 * center, center, int(n >= 8)]
        for center in range(5)
        for n in range(10)
    ]
    folder = root / "camelyon17_v1.0"
    header = ["", "patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    write_csv(folder / "metadata.csv", header, rows)
    for row in rows:
        save(picture(row[0], 60 + 120 * row[5], (96, 96)), folder / patch_path(*row[1:5]))
    return folder


FMOW = [
    ("seq", "zoo", "FRA", "2010-01-01T00:00:00Z"),
    ("train", "zoo", "FRA", "2011-05-01T10:00:00Z"),
    ("train", "airport", "KEN", "2012-12-31T23:59:59.999Z"),
    ("val", "airport", "NAM", "2012-03-01T10:00:00Z"),
    ("test", "zoo", "FRA", "2012-03-01T10:00:00Z"),
    ("train", "barn", "FRA", "2013-01-01T00:00:00Z"),
    ("val", "zoo", "FRA", "2013-01-01T00:00:00.5Z"),
    ("val", "airport", "KEN", "2015-12-31T10:00:00Z"),
    ("val", "zoo", "FRA", "2016-01-01T10:00:00Z"),
    ("test", "zoo", "FRA", "2016-01-01T00:00:00Z"),
    ("test", "airport", "NAM", "2017-06-01T10:00:00.123Z"),
    ("test", "zoo", "XXX", "2017-06-01T10:00:00Z"),
]


def write_fmow(root):
    """Image N has the one shade 10·N, so a test can tell which row it came from."""
    folder = root / "fmow_v1.1"
    write_csv(folder / "rgb_metadata.csv", ["split", "category", "country_code", "timestamp"], FMOW)
    regions = [("FRA", "Europe"), ("KEN", "Africa"), ("NAM", "Africa"), ("ATA", "")]
    write_csv(folder / "country_code_mapping.csv", ["alpha-3", "region"], regions)
    for row in range(1, len(FMOW)):
        save(Image.new("RGB", (8, 8), (10 * row,) * 3), folder / f"images/rgb_img_{row}.png")
    return folder
