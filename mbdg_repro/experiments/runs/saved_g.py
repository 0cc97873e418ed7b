"""A G from a file in a run: its name, what it has seen, and the copy that the run keeps."""

from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.networks.classifiers import probe_images
from mbdg_repro.core.seeding import seeded
from mbdg_repro.core.transformations.base import Transformation
from mbdg_repro.core.transformations.files import is_a_path, load_transformation
from mbdg_repro.core.transformations.learned import Restyling
from mbdg_repro.core.transformations.registry import FILE
from mbdg_repro.core.transformations.saving import checksum
from mbdg_repro.experiments.datasets.benchmark import Benchmark
from mbdg_repro.experiments.datasets.table import tidy
from mbdg_repro.experiments.spec import RunSpec
from mbdg_repro.experiments.store.access import CACHE, store_folder
from mbdg_repro.experiments.store.folder import G_FILE, RunFolder
from mbdg_repro.experiments.store.housekeeping import TRANSFORMATIONS_FOLDER
from mbdg_repro.experiments.system import PathLike


def is_saved(G: object) -> bool:
    return isinstance(G, Transformation) or is_a_path(G)


def name_and_file(G: Transformation | PathLike) -> tuple[str, str]:
    """A G's name, from its content, and its file. An object is saved, for workers to read."""
    if not isinstance(G, Transformation):
        file = Path(G).expanduser().resolve()
        return _name_of(file), str(file)
    file = store_folder(CACHE, TRANSFORMATIONS_FOLDER) / checksum(G)[:16] / G_FILE
    G.save(file)
    return _name_of(file), str(file)


def saved_g(spec: RunSpec, folder: RunFolder) -> Transformation:
    """The run's G, from its own copy or from where it was when the run was planned."""
    return load_transformation(_file_of(spec, folder))


def keep_a_copy(spec: RunSpec, folder: RunFolder) -> None:
    """Put the run's saved G into its folder, unless a whole copy is there."""
    if spec.transformation_file and _file_of(spec, folder) != folder.transformation_file:
        saved_g(spec, folder).save(folder.transformation_file)


def pixels_of_saved_g(spec: RunSpec) -> list[int]:
    """The size at which each of its learned links works."""
    file = _file_of(spec, RunFolder.of(spec.key))
    G = _read(file, file.stat().st_mtime_ns)
    return [link.pixels for link in G.modules() if isinstance(link, Restyling)]


def _file_of(spec: RunSpec, folder: RunFolder) -> Path:
    for file in (folder.transformation_file, Path(str(spec.transformation_file))):
        with suppress(InputError):  # A damaged copy gives way to the original.
            if file.is_file() and _name_of(file) == spec.name_of_g:
                return file
    raise InputError(
        f"{spec.transformation_file} has changed or moved since {spec.key} was planned. Restore "
        "it, or plan the run again."
    )


def may_know_the_target(spec: RunSpec, data: Benchmark) -> bool:
    """Whether its file leaves that open. A G that does know it, or does not fit, is refused."""
    if spec.transformation_file is None:
        return False
    file = Path(spec.transformation_file)
    G = _read(file, file.stat().st_mtime_ns)
    with seeded("probe"):
        G.sample(probe_images(data.channels, spec.pixels))
    sources = data.sources(spec.held_out)
    seen = [tidy(name) for link in _links(G) for name in link.seen or ()]
    leaked = [name for name in seen if name in data.domains and name not in sources]
    if leaked:
        raise InputError(
            f"This G has seen the held-out domain {leaked[0]}, so it would flatter the score. "
            "Learn one without that domain."
        )
    return G.seen is None or not all(_is_clear(link, spec, data) for link in _links(G))


def origin_of(spec: RunSpec) -> str:
    """A name for the very images that this run learns its G from."""
    return f"{spec.fingerprint}, trial {spec.trial}"


def _is_clear(link: Transformation, spec: RunSpec, data: Benchmark) -> bool:
    """Whether G cannot have seen the target. In other data, a name may mean other images."""
    if not link.origin:
        return set(map(tidy, link.seen or ())) <= set(data.domains)
    if not link.origin.startswith(data.fingerprint):
        return False
    if data.families[0] != "images" and link.origin != origin_of(spec):
        raise InputError(
            "This G was learned in another trial, which deals the digits to other domains. So it "
            f"has seen some that trial {spec.trial} holds out. Take the G of that same trial."
        )
    return True


def _links(G: Transformation) -> list[Transformation]:
    return [link for link in G.modules() if isinstance(link, Transformation)]


def _name_of(file: Path) -> str:
    return _name_at(file, file.stat().st_mtime_ns if file.is_file() else 0)


@cache
def _name_at(file: Path, changed_at: int) -> str:
    return f"{FILE}{checksum(_read(file, changed_at))[:12]}"


@lru_cache(maxsize=1)
def _read(file: Path, changed_at: int) -> Transformation:
    """A sweep plans hundreds of runs with one G."""
    return load_transformation(file)
