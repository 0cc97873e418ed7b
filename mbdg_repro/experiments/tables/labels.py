"""The words for a run in a table or a plot."""

from mbdg_repro.experiments.spec import WITHOUT_ADDITIONS, RunSpec

IN_THE_LABEL = (
    "transformation",
    "constraint",
    "reading",
    "pretrained",
    "extrapolation",
    "keep_detail",
)
"""The settings that `label` puts into words."""


def title_of(algorithm: str) -> str:
    """It loads torch, which a record with a title of its own spares a table."""
    from mbdg_repro.core.methods import ALGORITHMS

    return ALGORITHMS[algorithm].title if algorithm in ALGORITHMS else algorithm


def has_our_additions(spec: RunSpec) -> bool:
    """Whether it is a DDG with anything turned on that is not in the paper."""
    settings = spec.hyperparameters
    return "reading" in settings and any(
        settings.get(n, v) != v for n, v in WITHOUT_ADDITIONS.items()
    )


def label(spec: RunSpec, title: str = "") -> str:
    """The name of a run's row in a table, and of its line in a plot."""
    settings = spec.hyperparameters
    notes = []
    if spec.transformation is not None:
        name = spec.transformation.split(":")[0]
        notes.append("known G: prior knowledge" if spec.uses_prior_knowledge else f"{name} G")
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
    stretch = settings.get("extrapolation", 1)
    if stretch != 1:
        notes.append(f"swaps ×{stretch}")
    if settings.get("keep_detail"):
        notes.append("detail kept")
    title = title or title_of(spec.algorithm)
    return f"{title} ({', '.join(notes)})" if notes else title
