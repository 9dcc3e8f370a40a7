"""The prompt, in three parts: what never changes in a run, what a promotion changes, and the history."""

import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from agent.events import Carried
from agent.llm.templates import Templates
from agent.options import LLMOptions
from agent.rewrites import rewrites_for
from agent.run_log import Attempt, RunLog
from bench.gate import Gate
from bench.result import mebibytes
from flatten.config.redaction import redact
from flatten.control.session import Session
from flatten.errors import FlatstepError
from flatten.kit import cuda_library, library
from flatten.store.rank_files import RankFiles, estimate_tokens, kit_name, rank_file_name

_PATCH_CHARACTERS = 60_000


class _Detail(NamedTuple):
    patches: int
    """How many of the last rejections come with their patches and their whole feedback."""
    lines: int
    """How many other attempts get a line."""
    profile: bool


# From the most detail to the least. The prompt gets the first that fits the model.
_DETAILS = (_Detail(3, 80, True), _Detail(1, 80, True), _Detail(0, 20, True), _Detail(0, 5, False))


class Prompt(NamedTuple):
    """A prompt in its parts, so that a provider can cache those that stay the same."""

    parts: tuple[str, ...]
    tokens: int
    """An estimate, on the high side."""
    output_tokens: int
    """The most that the reply may take."""

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass
class Prompter:
    """Fills the templates, and leaves out detail until the prompt fits the model."""

    session: Session
    gate: Gate
    earlier_attempts: list[Attempt]
    """The LLMs' attempts in earlier runs, the oldest first."""
    templates: Templates
    options: LLMOptions
    """With the model's `context_tokens`, if that is known."""
    profile_of: Callable[[RankFiles], str]
    left_behind: Callable[[RunLog], list[Carried]] = lambda _: []
    """The patches of earlier files that did not carry over."""

    def prompt(self, incumbent: RankFiles, log: RunLog) -> Prompt:
        context, output = self.options.context_tokens, self.options.max_output_tokens
        for cuts, parts in enumerate(self._ever_shorter(incumbent, log)):
            tokens = estimate_tokens("".join(parts))
            if context is None or tokens + min(output, context // 4) <= context:
                if cuts:
                    self.session.say(f"The prompt was cut to about {tokens:,} tokens, to fit a context of {context:,}")
                return Prompt(parts, tokens, min(output, context - tokens) if context else output)
        raise FlatstepError(
            f"The prompt is too large for the model: at its shortest it has about {tokens:,} tokens, and with room "
            f"for a reply that does not fit a context of {context:,}. Use another model, or correct --context-tokens."
        )

    def _ever_shorter(self, incumbent: RankFiles, log: RunLog) -> Iterator[tuple[str, ...]]:
        profile = self.profile_of(incumbent)
        for detail in _DETAILS:
            values = self._facts | {"file": incumbent.text, "profile": profile if detail.profile else None}
            values |= self._history(log, detail)
            names = ("rules", "file", "history")
            yield tuple(redact(self.templates.render(f"{name}.md.jinja", **values)) for name in names)

    def _history(self, log: RunLog, detail: _Detail) -> dict[str, Any]:
        rejected = [attempt for attempt in log.since_promotion() if not attempt.is_built_in]
        detailed = rejected[::-1][: detail.patches]
        patches = {each.number: log.patch(each.number) for each in detailed}
        attempts = log.attempts[-(detail.lines + len(detailed)) :]
        earlier = self.earlier_attempts[::-1][: max(detail.lines - len(attempts), detail.lines // 4)][::-1]
        return {
            "attempts": attempts,
            "left_out": len(log.attempts) - len(attempts),
            "patches": {number: patch if len(patch) <= _PATCH_CHARACTERS else "" for number, patch in patches.items()},
            "near_misses": [each.number for each in attempts if each.is_near_miss],
            "earlier_attempts": earlier,
            "left_behind": _within(self.left_behind(log)[: detail.lines], detail.patches * _PATCH_CHARACTERS // 3),
        }

    @cached_property
    def _facts(self) -> dict[str, Any]:
        stored, survey = self.session.stored, self.gate.survey
        return {
            "stored": stored,
            "manifest": self.gate.manifest,
            "conditions": survey.conditions,
            "caches": _caches(),
            "peak_tflops": survey.peak.tflops,
            "memory_budget": mebibytes(survey.memory_budget_bytes),
            "rule": self.gate.rule,
            "compiler": _compiler(),
            "compiler_flags": library.FLAGS,
            "cuda_flags": cuda_library.CUDA_FLAGS,
            "rewrites": rewrites_for(stored.target),
            "kit_name": kit_name(stored.name),
            "file_name": rank_file_name(stored.name, 0),
            "hints": self.options.hint,
        }


def _within(patches: list[Carried], characters: int) -> list[Carried]:
    """Only the first keep their diffs, since the later ones tend to build on those."""
    totals = accumulate(len(each.diff) for each in patches)
    pairs = zip(patches, totals, strict=True)
    return [each if total <= characters else each.model_copy(update={"diff": ""}) for each, total in pairs]


def _compiler() -> str | None:
    if not (command := library.find_compiler()):
        return None
    return subprocess.run([*command, "--version"], capture_output=True, text=True).stdout.split("\n")[0]


def _caches() -> list[str]:
    sizes = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    of_data = (size for size in sizes if size.with_name("type").read_text().strip() != "Instruction")
    return [f"L{size.with_name('level').read_text().strip()} {size.read_text().strip()}" for size in of_data]
