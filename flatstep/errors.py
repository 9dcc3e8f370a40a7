"""The error that users are meant to read."""

import difflib
from collections.abc import Iterable, Sequence


class FlatstepError(Exception):
    """Bad input or a bad environment. Commands print the message alone and exit with 2."""


def some_of(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known word, with a leading space, or nothing if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
