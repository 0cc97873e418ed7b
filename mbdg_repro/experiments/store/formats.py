"""The version of stored files."""

from mbdg_repro.core.errors import InputError

FORMAT = 3
"""The version of every stored file. docs/store.md describes it."""


class LaterFormatError(InputError):
    """A stored file that a later release wrote."""


def require_known_format(version: int, what: object) -> None:
    if version > FORMAT:
        raise LaterFormatError(
            f"{what} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade mbdg-repro to open it."
        )
