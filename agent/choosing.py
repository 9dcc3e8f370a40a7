"""A run's choices, checked before anything slow starts."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.limits import Limits
from agent.llm import providers
from agent.llm.templates import Templates
from agent.options import LLMOptions
from agent.run_log import RunLog
from agent.usage import Tariff
from bench.options import GateOptions
from flatten.config.machines import Machines
from flatten.errors import FlatstepError, did_you_mean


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
        return Tariff(self.llm, self.llm_options.price)

    def completed_llm_options(self) -> LLMOptions:
        """With the defaults that depend on the model and the server."""
        options, provider = self.llm_options, self.llm.partition(":")[0]
        is_own_server = not (self.base_url or os.environ.get(f"{provider.upper()}_BASE_URL"))
        return options.updated(
            effort=options.effort or ("high" if is_own_server else "default"),
            context_tokens=options.context_tokens or self.tariff.context_tokens,
        )


def resumed_keywords(log: RunLog, changes: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `Optimizer` that go on with a run: its own, but for the `changes` that are not None."""
    choices, llm = log.choices, changes.get("llm") or log.choices.llm
    roots = [Path(changes["root"]).expanduser()] if changes.get("root") else [*log.folder.parents[1:2], Path()]
    if not (root := next((each for each in roots if (each / "targets").is_dir()), None)):
        raise FlatstepError(f"{roots[0]} has no targets/. Name the folder that the run worked on with --root.")
    keywords: dict[str, Any] = {"root": root, "name": log.started.name, "rewrites": choices.rewrites}
    keywords["carry"] = log.carrying is not None
    keywords |= choices.options.model_dump() | choices.llm_options.model_dump() | log.limits.model_dump()
    keywords |= {} if changes.get("nnodes") == 1 else choices.nodes.model_dump()
    if llm != choices.llm:  # they belong to the run's earlier model
        del keywords["price"], keywords["context_tokens"]
    if not changes.get("proposer"):
        keywords["llm"] = llm
        if llm.partition(":")[0].lower() == choices.llm.partition(":")[0]:
            keywords["base_url"] = choices.base_url  # another model of the same provider is on the same server
    return keywords | {key: value for key, value in changes.items() if value is not None}
