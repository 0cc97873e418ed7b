"""The version of stored files, and reading what was stored in formats 1 and 2.

In format 1, a spec named its generators in fields of their own, and stored features were runs
that a classifier needed. In both, a record named files, and what is now private lay beside it:
`RunFolder` moves that when it first opens such a run in its own store.
"""

import re
from typing import Any

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.settings import GENERATOR
from mbdg_repro.experiments.spec import VALIDATION_GENERATOR, RunSpec

FORMAT = 3
"""The version of every stored file. docs/store.md describes it."""
FEATURES = "features"
EXAMPLES = re.compile(r", such as .*(?=\. (If the others matter|`mbdg-repro inspect`))", re.DOTALL)
"""The part of a caution that named files."""


class LaterFormatError(InputError):
    """A stored file that a later release wrote."""


def require_known_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise LaterFormatError(
            f"{what} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade mbdg-repro to open it."
        )


def migrate_record(fields: dict[str, Any]) -> dict[str, Any]:
    version = fields["format"]
    if version > 2 or not isinstance(fields.get("spec"), dict):
        return fields
    cautions = [EXAMPLES.sub("", text) for text in fields.get("cautions", ())]
    changes = {
        "format": FORMAT,
        "cautions": cautions,
        "spec": migrate_spec(fields["spec"], version),
    }
    if version == 1:
        changes["architecture"] = _architecture(fields.get("architecture"))
    return fields | changes


def migrate_spec(fields: dict[str, Any], version: int) -> dict[str, Any]:
    if version > 1:
        return fields
    spec = _with_one_form_of_needs(fields)
    needs = {role: run for role, run in spec["needs"].items() if run["algorithm"] != FEATURES}
    if len(needs) == len(spec["needs"]):
        return spec
    return spec | {"needs": needs, "stored_as": _unchecked(spec).key}


def _with_one_form_of_needs(fields: dict[str, Any]) -> dict[str, Any]:
    spec = dict(fields)
    spec.pop("plugin", None)
    needs = {role: spec.pop(role, None) for role in (GENERATOR, VALIDATION_GENERATOR)}
    needs |= spec.get("needs", {})
    spec["needs"] = {role: migrate_spec(run, 1) for role, run in needs.items() if run}
    return spec


def _unchecked(spec: dict[str, Any]) -> RunSpec:
    """Runs of features hold out no domain, which today's check for leaks would refuse."""
    needs = {role: RunSpec.model_validate(run) for role, run in spec["needs"].items()}
    return RunSpec.model_validate(spec | {"needs": {}}).model_copy(update={"needs": needs})


def _architecture(stored: dict[str, Any] | None) -> dict[str, Any] | None:
    """Every model of transformers was read by its last hidden state, in RGB."""
    if stored is None:
        return None
    config = stored.get("transformers", {})
    registers = (config.get("vision_config") or config).get("num_register_tokens", 0)
    return {"options": {}, "pooled": False, "other_tokens": registers, "order": [0, 1, 2]} | stored
