"""Who answers a prompt: `anthropic:MODEL`, `openai:MODEL` or `command:CMD`. Each is a module with `connect`."""

import os
import re
from importlib import import_module

from agent.llm.providers.exchange import Provider
from flatstep.errors import FlatstepError, did_you_mean

NONE = "none"

_ADDRESS = re.compile(r"https?://([^/\s]*@)?([\w.-]+|\[[\w:]+\])(:\d{1,5})?([/?]\S*)?")
_KEYS = {"anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "openai": ("OPENAI_API_KEY",)}
_DEFAULT_MODELS = {"anthropic": "claude-opus-5-6", "openai": "gpt-6.2-sol"}
_MODULES = {"anthropic": "anthropic_api", "openai": "openai_api", "command": "command"}


def choose_llm(llm: str | None, base_url: str | None, needs_key: bool = True) -> tuple[str, str]:
    """The full name of the LLM to use, and how it came to be chosen."""
    if llm is None:
        found = [(kind, key) for kind, keys in _KEYS.items() for key in keys if os.environ.get(key)]
        if base_url:
            raise FlatstepError("--base-url needs --llm too, such as openai:MODEL, to say what the server speaks.")
        if not found:
            return NONE, "no API key is set, so only the built-in rewrites run"
        return f"{found[0][0]}:{_DEFAULT_MODELS[found[0][0]]}", f"{found[0][1]} is set"
    kind, _, rest = llm.strip().partition(":")
    kind, rest = kind.lower(), rest.strip()
    if kind not in (*_MODULES, NONE) or (kind == NONE and rest):
        raise FlatstepError(
            f"Unknown --llm {llm!r}.{did_you_mean(kind, _MODULES)} "
            "Give anthropic:MODEL, openai:MODEL, command:CMD or none."
        )
    if base_url and (kind not in _KEYS or not _ADDRESS.fullmatch(base_url)):
        raise FlatstepError("--base-url takes an http:// or https:// address, and goes with anthropic: or openai:.")
    if kind == NONE:
        return NONE, "only the built-in rewrites run"
    if needs_key and kind in _KEYS and not base_url and not any(map(os.environ.get, _KEYS[kind])):
        raise FlatstepError(f"--llm {llm} needs {_KEYS[kind][0]} in the environment. --llm none needs no key.")
    return f"{kind}:{rest or _DEFAULT_MODELS.get(kind, '')}", f"at {base_url}" if base_url else "as asked"


def connect(llm: str, base_url: str | None) -> Provider:
    """`llm` comes from `choose_llm`. Only the chosen provider's SDK is imported."""
    kind, _, rest = llm.partition(":")
    provider: Provider = import_module(f"agent.llm.providers.{_MODULES[kind]}").connect(rest, base_url)
    return provider
