"""The row that a run belongs to, and the words for it in a table or a plot."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.settings import WITHOUT_ADDITIONS, Value
from mbdg_repro.experiments.spec import RunSpec

IN_THE_LABEL = (
    "transformation",
    "constraint",
    "reading",
    "pretrained",
    "extrapolation",
    "keep_detail",
    "generator.colour_blind_start",
)
"""The settings that a row's notes put into words."""


@dataclass(frozen=True)
class Row:
    """Runs share a line of a table only if they share this."""

    algorithm: str
    title: str
    notes: tuple[str, ...] = ()
    """The form of the method, such as its G."""
    settings: tuple[str, ...] = ()
    """The others that were changed."""
    size: str = ""
    """The network and budget, which a later release's profile may set differently."""
    as_published: bool = True
    """Whether a published number under the algorithm's name is about this method."""
    shows_size: bool = False

    @classmethod
    def of(cls, algorithm: str, G: str | None = None) -> "Row":
        """The row of an algorithm with its default settings, and that G."""
        notes = () if G is None else (_about_g(G),)
        return cls(algorithm, title_of(algorithm), notes, as_published=G in (None, "learned"))

    @property
    def name(self) -> str:
        return f"{self.title} ({', '.join(self.notes)})" if self.notes else self.title

    @property
    def label(self) -> str:
        size = f" [{self.size or 'defaults'}]" if self.shows_size else ""
        return ", ".join([self.name, *self.settings]) + size


def title_of(algorithm: str) -> str:
    """An algorithm's title. This loads torch, which a record with its own title avoids."""
    from mbdg_repro.core.methods import ALGORITHMS

    return ALGORITHMS[algorithm].title if algorithm in ALGORITHMS else algorithm


def has_our_additions(spec: RunSpec) -> bool:
    """Whether it is a DDG with anything turned on that is not in the paper."""
    settings = spec.hyperparameters
    return "reading" in settings and any(
        settings.get(name, off) != off for name, off in WITHOUT_ADDITIONS.items()
    )


def has_our_initialisation(spec: RunSpec) -> bool:
    """Whether it trains with a G that started colour-blind, which MUNIT does not."""
    settings = spec.generator.hyperparameters if spec.generator else {}
    return bool(settings.get("colour_blind_start"))


def label(spec: RunSpec, title: str = "") -> str:
    """The name of a run's method, without its other settings."""
    return row_for(spec, title).name


def row_for(spec: RunSpec, title: str = "") -> Row:
    ours = has_our_additions(spec)
    said = {*IN_THE_LABEL, "validate_under"}
    if "reading" in spec.hyperparameters and not ours:
        said |= set(WITHOUT_ADDITIONS)
    said |= set(of_validation(spec))
    settings = [f"{name}={value}" for name, value in spec.changed.items() if name not in said]
    if ":" in (spec.transformation or ""):
        settings.append(f"transformation={spec.transformation}")
    size = f"{spec.backbone}, {spec.pixels} pixels, {spec.steps} steps, revision {spec.revision}"
    return Row(
        spec.algorithm,
        title or title_of(spec.algorithm),
        tuple(_notes(spec)),
        tuple(settings),
        ", ".join([size, *(f"{kind} code {digest}" for kind, digest in spec.code.items())]),
        spec.transformation in (None, "learned")
        and spec.hyperparameters.get("reading") != "partner"
        and not (ours or has_our_initialisation(spec) or spec.stored_features),
    )


def of_validation(spec: RunSpec) -> dict[str, Value]:
    """The changed settings of a G that the run is only validated under."""
    changed = {} if spec.generator else spec.changed
    return {name: value for name, value in changed.items() if name.startswith("generator.")}


def _about_g(name: str) -> str:
    if "known" in name.split("+"):
        return "known G: prior knowledge"
    return f"{name.partition(':')[0]} G"


def _notes(spec: RunSpec) -> list[str]:
    settings = spec.hyperparameters
    notes = [] if spec.transformation is None else [_about_g(spec.transformation)]
    if has_our_initialisation(spec):
        notes.append("our initialisation")
    if spec.g_may_know_the_target:
        notes.append("G may have seen the held-out domain")
    if settings.get("constraint") == "per-domain":
        notes.append("per-domain")
    if settings.get("reading") == "printed":
        notes.append("as printed")
    if has_our_additions(spec):
        notes.append("with our additions")
    elif settings.get("reading") == "partner":
        notes.append("partner reading")
    if "reading" in settings and spec.stored_features:
        notes.append("decoding features")
    if settings.get("pretrained"):
        notes.append("frozen generator")
    notes += [name for name in ("warp", "tint") if settings.get(name)]
    stretch = settings.get("extrapolation", 1)
    if stretch != 1:
        notes.append(f"swaps ×{stretch}")
    if settings.get("keep_detail"):
        notes.append("detail kept")
    return notes


def rows_called(names: Sequence[str], rows: Collection[Row]) -> list[Row]:
    """The rows in the order of `names`. A label gives its own row, and an algorithm all of its."""
    found = []
    for name in names:
        labelled = [row for row in rows if row.label == name]
        found += labelled or [row for row in rows if row.algorithm == name]
    return found


def one_row_called(name: str, rows: Collection[Row]) -> Row:
    """Among the rows of one algorithm, the name stands for that with the usual settings."""
    found = rows_called([name], rows)
    found = [row for row in found if not row.settings] or found
    if len(found) != 1:
        labels = "; ".join(row.label for row in found or rows)
        raise InputError(
            f"The baseline {name!r} names {len(found)} of a table's rows. Give one of these "
            f"labels, or choose another dataset: {labels}."
        )
    return found[0]
