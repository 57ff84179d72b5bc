"""Refuses a mistyped name, and suggests the nearest."""

from collections.abc import Collection
from difflib import get_close_matches


def require(what: str, given: str | None, choices: Collection[str]) -> None:
    """Raise `ValueError` unless ``given`` is one of the ``choices``, or None."""
    if given is None or given in choices:
        return
    nearest = get_close_matches(str(given), choices, n=8, cutoff=0)
    advice = f"The nearest: {', '.join(map(repr, nearest))}." if nearest else "It has none."
    raise ValueError(f"This run has no {what} {given!r}. {advice}")
