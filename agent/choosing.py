"""A run's choices, checked before anything slow starts."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.choices.limits import Limits
from agent.choices.options import LLMOptions
from agent.choices.usage import Tariff, Usage
from agent.llm import providers
from agent.llm.providers.exchange import Provider
from agent.llm.templates import Templates
from agent.log.events import Choices
from agent.log.own_runs import is_own
from agent.log.run_log import RunLog
from bench.options import GateOptions
from flatstep.errors import FlatstepError, did_you_mean
from flatstep.files.machines import Machines
from flatten.store.redaction import REDACTED, redact_typed


@dataclass
class Chosen:
    """All that a run was asked for: the LLM, the gate's options, the limits and the templates."""

    llm: str
    reason: str
    """How the LLM came to be chosen."""
    base_url: str | None
    llm_options: LLMOptions
    gate_options: GateOptions
    limits: Limits
    templates: Templates

    @classmethod
    def from_flags(cls, llm: str | None, base_url: str | None, flags: dict[str, Any], needs_key: bool) -> "Chosen":
        llm_options, gate_options, limits = (
            LLMOptions().taking(flags),
            GateOptions().taking(flags),
            Limits().taking(flags),
        )
        if unknown := next(iter(flags), None):
            known = [*LLMOptions.model_fields, *GateOptions.model_fields, *Limits.model_fields, *Machines.model_fields]
            raise FlatstepError(f"Unknown keyword {unknown}.{did_you_mean(unknown, known)}")
        llm, reason = providers.choose_llm(llm, base_url, needs_key)
        return cls(llm, reason, base_url, llm_options, gate_options, limits, Templates(llm_options.prompts))

    @property
    def tariff(self) -> Tariff:
        return Tariff(self.llm, self.llm_options.price, self._is_own_server)

    @property
    def _is_own_server(self) -> bool:
        """Whether it is the provider's."""
        return not (self.base_url or os.environ.get(f"{self.llm.partition(':')[0].upper()}_BASE_URL"))

    def connect(self) -> Provider:
        """Says now if a cap on the cost lacks a price."""
        provider = providers.connect(self.llm, self.base_url)
        if self.limits.max_cost is not None:
            self.tariff.required_cost(Usage())
        return provider

    def logged(self) -> dict[str, Any]:
        """Its fields of `Choices`."""
        names = {"llm": redact_typed(self.llm), "base_url": self.base_url and redact_typed(self.base_url)}
        return names | {"options": self.gate_options, "llm_options": self.llm_options, "limits": self.limits}

    def completed_llm_options(self) -> LLMOptions:
        """With the defaults that depend on the model and the server."""
        options = self.llm_options
        return options.updated(
            effort=options.effort or ("high" if self._is_own_server else "default"),
            context_tokens=options.context_tokens or self.tariff.context_tokens,
        )


def resumed_keywords(log: RunLog, changes: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `Optimizer` that go on with a run: its own, but for the `changes` that are not None."""
    choices = log.choices
    roots = [Path(changes["root"]).expanduser()] if changes.get("root") else [*log.folder.parents[1:2], Path()]
    if not (root := next((each for each in roots if (each / "targets").is_dir()), None)):
        raise FlatstepError(f"{roots[0]} has no targets/. Name the folder that the run worked on with --root.")
    keywords: dict[str, Any] = {"root": root, "name": log.started.name, "rewrites": choices.rewrites}
    keywords["carry"] = log.carrying is not None
    keywords |= {} if changes.get("nnodes") == 1 else choices.nodes.model_dump()
    return keywords | _changed(log, choices, changes)


def asking_keywords(log: RunLog, changes: dict[str, Any]) -> dict[str, Any]:
    """The same for `flatstep ask`. Its LLM is the last that the run had, since a visit to the card has none."""
    with_llm = (each for each in reversed(log.events) if isinstance(each, Choices) and each.llm != providers.NONE)
    choices = next(with_llm, log.choices)
    keywords = _changed(log, choices, changes)
    if choices.llm == providers.NONE and not changes.get("llm"):  # then the key that is set chooses
        del keywords["llm"]
    return require_no_redaction(keywords)


def require_no_redaction(keywords: dict[str, Any]) -> dict[str, Any]:
    if REDACTED in f"{keywords.get('llm')} {keywords.get('base_url')}":
        raise FlatstepError("The run's --llm or --base-url held a secret, which is not stored. Give both again.")
    return keywords


def _changed(log: RunLog, choices: Choices, changes: dict[str, Any]) -> dict[str, Any]:
    """The run's gate options and limits, the LLM of `choices`, and the `changes` on top."""
    llm = changes.get("llm") or choices.llm
    keywords = log.choices.options.model_dump() | choices.llm_options.model_dump() | log.limits.model_dump()
    if llm != choices.llm:  # they belong to the run's earlier model
        del keywords["price"], keywords["context_tokens"]
    if changes.get("llm") == providers.NONE and keywords["prompts"] and not keywords["prompts"].is_dir():
        del keywords["prompts"]  # it is on the machine that did the asking
    if changes.get("proposer"):
        keywords.pop("replies", None)
    else:
        keywords["llm"] = llm
        if llm.partition(":")[0].lower() == choices.llm.partition(":")[0]:
            keywords["base_url"] = choices.base_url  # another model of the same provider is on the same server
    given = {key: value for key, value in changes.items() if value is not None}
    risky = {"llm": choices.llm.startswith("command:"), "base_url": True, "prompts": True}
    taken = [key for key, is_risky in risky.items() if is_risky and keywords.get(key) and key not in given]
    if taken and not is_own(log, choices):
        flag = f"--{taken[0].replace('_', '-')}"
        raise FlatstepError(
            f"{log.folder} was made elsewhere, or has moved. Its {flag} could run a program or get your key, so read "
            f"it and give it again: {flag} {shlex.quote(str(keywords[taken[0]]))}"
        )
    return keywords | given
