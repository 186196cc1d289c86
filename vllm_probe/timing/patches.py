"""Reversible replacement of attributes, on classes, modules and instances alike."""

from collections.abc import Callable
from typing import Any

Wrap = Callable[[Any], Any]
_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, wrap: Wrap) -> None:
        """Replace `owner.name` with `wrap(owner.name)`, unless this table already has."""
        if any(owner is patched and name == known for patched, known, _ in self._undo):
            return
        replacement = wrap(getattr(owner, name))
        before = vars(owner).get(name, _INHERITED)
        setattr(owner, name, replacement)
        self._undo.append((owner, name, before))

    def undo(self) -> None:
        while self._undo:
            owner, name, before = self._undo.pop()
            if before is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
