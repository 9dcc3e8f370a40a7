"""Keep a user's values out of the files that git gets. A guard needs only to know whether they have changed."""

import re
from hashlib import sha256

_TEXT = re.compile(r"""b?['"]|\[['"]""")  # how the repr of a text starts, or that of a set's members
_FROM_A_KEY = re.compile(r"""\[[^]]*['"].*""", re.S)
_NUMBER = re.compile(r"-?\d[\d.e+-]*")


def concealed(text: str, path: str = "") -> str:
    """`text` describes a value. It gives way to a checksum if that is a text, or a number among a container's entries.

    flatstep can tell which attributes a step reads, but not which entries, so those may be anything.
    """
    if not (_TEXT.match(text) or (path.endswith("]") and _NUMBER.fullmatch(text))):
        return text
    return f"a value with the checksum {_checksum(text)}"


def concealed_path(path: str) -> str:
    """The same for the place of a value, from the first key in it that holds a text."""
    return _FROM_A_KEY.sub(lambda found: f" (an entry with the checksum {_checksum(found[0])})", path)


def _checksum(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:8]
