"""The thin library: tensors in, tensors out. It can be copied into another project."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

BUILT_IN: dict[str, set[str]] = defaultdict(set)
"""The names of the algorithms and the G that are registered here, by kind."""
WATCHERS: list[Callable[[str, str, Any], None]] = []
"""Each is given the kind, the name and the definition of one that is registered from outside."""


def announce(kind: str, name: str, definition: Any) -> None:
    if (getattr(definition, "__module__", None) or "").startswith(f"{__name__}."):
        BUILT_IN[kind].add(name)
        return
    for watch in WATCHERS:
        watch(kind, name, definition)
