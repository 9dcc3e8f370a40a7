"""Keep keys and tokens out of workers, logs and commits."""

import os
import re

_NAME = re.compile(r"((^|_)(KEYS?|PAT)|API_?KEYS?|TOKEN|SECRETS?|PASSWORD|PASSWD|CREDENTIALS?|CUSTOM_HEADERS)(_|$)")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*:[^/\s@]+|[^/\s:@]{20,})(?=@)")  # or a token as the user's name
# In a command or a URL: NAME=value, a header, or a key of the providers' own form.
_TYPED = re.compile(
    r"(?i:(\b\w*(?:api[-_]?key|token|secret|password)(?:=|: )|bearer |[?&]key=)(['\"]?))[\w.+/=-]{8,}|\bsk-[\w-]{8,}"
)
_SHORTEST = 8  # a shorter value, such as "1" or "true", is no key and would match ordinary text

REDACTED = "[redacted]"


def is_secret(variable: str) -> bool:
    is_named_so = _NAME.search(variable.upper().replace("NCCL_PAT_", ""))  # that is one of NCCL's algorithms
    return bool(is_named_so or _URL_PASSWORD.search(os.environ.get(variable, "")))


def redact(text: str) -> str:
    """`text` without the values of this process's secrets, and without passwords in URLs."""
    values = [value for name, value in os.environ.items() if _NAME.search(name.upper())]
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST:
            text = text.replace(value, REDACTED)
    return _URL_PASSWORD.sub(REDACTED, text)


def redact_typed(text: str) -> str:
    """The same for a command or an address, in which keys can be told by their form too. In code they cannot."""
    return _TYPED.sub(lambda found: f"{found[1] or ''}{found[2] or ''}{REDACTED}", redact(text))
