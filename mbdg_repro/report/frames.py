"""Records as tidy data frames."""

from collections.abc import Sequence

import pandas as pd

from mbdg_repro.record import Record
from mbdg_repro.spec import RunSpec

TITLES = {
    "erm": "ERM",
    "irm": "IRM",
    "groupdro": "GroupDRO",
    "mixup": "Mixup",
    "mldg": "MLDG",
    "coral": "CORAL",
    "mmd": "MMD",
    "dann": "DANN",
    "cdann": "CDANN",
    "mtl": "MTL",
    "sagnet": "SagNet",
    "arm": "ARM",
    "vrex": "VREx",
    "rsc": "RSC",
    "augmix": "AugMix",
    "mbdg": "MBDG",
    "mbda": "MBDA",
    "mbdg-da": "MBDG-DA",
    "mbdg-reg": "MBDG-Reg",
    "munit": "MUNIT",
    "ddg": "DDG",
    "ddg-aug": "DDG-Aug",
}
PRIOR_KNOWLEDGE = "known G: prior knowledge"


def label(spec: RunSpec) -> str:
    """The name of a run's row in a table, and of its line in a plot."""
    notes = []
    if spec.transformation is not None:
        name = spec.transformation.split(":")[0]
        notes.append(PRIOR_KNOWLEDGE if spec.uses_prior_knowledge else f"{name} G")
    if spec.hyperparameters.get("constraint") == "per-domain":
        notes.append("per-domain")
    if spec.hyperparameters.get("reading") == "printed":
        notes.append("printed")
    if spec.hyperparameters.get("pretrained"):
        notes.append("frozen generator")
    if (stretch := spec.hyperparameters.get("extrapolation", 1)) != 1:
        notes.append(f"swaps ×{stretch}")
    if spec.hyperparameters.get("keep_detail"):
        notes.append("detail kept")
    title = TITLES.get(spec.algorithm, spec.algorithm)
    return f"{title} ({', '.join(notes)})" if notes else title


def scores(records: Sequence[Record]) -> pd.DataFrame:
    """One row for each run, evaluation and held-out domain. Accuracies are in percent."""
    return pd.DataFrame(
        _identity(record)
        | {
            "domain": domain,
            "step": evaluation.step,
            "last": evaluation.step == record.step,
            "accuracy": 100 * accuracy,
            "validation": 100 * pd.Series(evaluation.validation).reindex(list(record.seen)).mean(),
        }
        for record in records
        for evaluation in record.evaluations
        for domain, accuracy in evaluation.target.items()
    )


def curves(records: Sequence[Record]) -> pd.DataFrame:
    """One row for each run and logged step, with a column for each term."""
    frames = [pd.DataFrame(record.curves).assign(**_identity(record)) for record in records]
    return pd.concat(frames, ignore_index=True)


def _identity(record: Record) -> dict[str, object]:
    spec = record.spec
    return {
        "run": spec.key,
        "dataset": spec.dataset,
        "profile": spec.profile,
        "algorithm": spec.algorithm,
        "label": label(spec),
        "trial": spec.trial,
    }
