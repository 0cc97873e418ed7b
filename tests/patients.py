"""A small dataset whose patients' numbers and files' names must not travel with a run."""

import torch
from image_sets import CLASSES, DOMAINS, picture, save, write_csv

STRAY = "day/cat/SURNAME_1971.dcm"
PAGES = "day/cat/patient_4710000/SURNAME_1980.tif"


def write_patients(root):
    """DOMAIN/CLASS/patient_N/IMAGE. Each domain numbers its patients anew."""
    for d, domain in enumerate(DOMAINS):
        for c, name in enumerate(CLASSES):
            for n in range(8):
                patient = f"patient_{4710000 + 10 * c + n % 4}"
                save(picture([d, c, n], 30 + 190 * c), root / domain / name / patient / f"{n}.png")
    save(picture(77, 30), root / PAGES, save_all=True, append_images=[picture(78)])
    (root / STRAY).write_text("not a picture")
    return root


def gives_away(folder):
    """The names of the files below it that hold a file's name, a picture or digests."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    found = {file.name for file in files if b"SURNAME" in file.read_bytes()}
    for file in files:
        values = torch.load(file).values() if file.suffix == ".pt" else ()
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if any(not tensor.is_floating_point() and tensor.numel() > 2 for tensor in tensors):
            found.add(file.name)
    return found


def write_later_visits(root, domains=DOMAINS, names_domains=True):
    """The manifest of one new image of each patient."""
    rows = []
    for d, domain in enumerate(domains):
        for c, name in enumerate(CLASSES):
            for n in range(4):
                path = f"{domain}-{name}-{n}.png"
                save(picture([9, d, c, n], 30 + 190 * c), root / path)
                patient = f"patient_{4710000 + 10 * c + n}"
                rows.append([path, name, patient, domain if names_domains else ""])
    write_csv(root / "later.csv", ["path", "label", "patient", "domain"], rows)
    return root / "later.csv"
