"""The prompt, in three parts: what never changes in a run, what a promotion changes, and the history."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

from agent.choices.options import LLMOptions
from agent.choices.usage import Usage
from agent.llm.abridging import abridged
from agent.llm.templates import Templates
from agent.llm.trials import trials_left
from agent.log.events import Carried, Judged, Tried
from agent.log.run_log import Attempt, RunLog
from bench.result import Profile
from flatstep.errors import FlatstepError
from flatstep.files.rank_files import RankFiles, estimate_tokens
from flatten.store.redaction import redact

_PATCH_CHARACTERS = 60_000


class _Detail(NamedTuple):
    patches: int
    """How many of the last rejections come with their patches and their whole feedback."""
    lines: int
    """How many other attempts get a line."""
    profile: bool


# From the most detail to the least. The prompt gets the first that fits the model.
_DETAILS = (_Detail(3, 80, True), _Detail(1, 80, True), _Detail(0, 20, True), _Detail(0, 5, False))
_ABRIDGED = _Detail(0, 5, True)  # after those, beside ever less of the rank file


class Prompt(NamedTuple):
    """A prompt in its parts, so that a provider can cache those that stay the same."""

    parts: tuple[str, ...]
    tokens: int
    """An estimate, on the high side."""
    output_tokens: int
    """The most that the reply may take."""
    offers_trial: bool

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def least_usage(self) -> Usage:
        return Usage(input_tokens=self.tokens)

    @property
    def most_usage(self) -> Usage:
        written = {"cache_write_tokens": self.tokens, "long_cache_write_tokens": self.tokens}
        return Usage.model_validate({"input_tokens": self.tokens, "output_tokens": self.output_tokens, **written})


@dataclass
class Prompter:
    """Fills the templates, and leaves out detail until the prompt fits the model."""

    facts: dict[str, Any]
    """From `facts_of`."""
    say: Callable[[str], None]
    earlier_attempts: list[Attempt]
    """The LLMs' attempts in earlier runs, the oldest first."""
    templates: Templates
    options: LLMOptions
    """With the model's `context_tokens`, if that is known."""
    profile_of: Callable[[RankFiles], Profile | None]
    left_behind: Callable[[RunLog], list[Carried]] = lambda _: []
    """The patches of earlier files that did not carry over."""

    def prompt(self, incumbent: RankFiles, log: RunLog) -> Prompt:
        return self.prompts(incumbent, log, 1)[0]

    def prompts(self, incumbent: RankFiles, log: RunLog, count: int, ahead: Sequence[bool] = ()) -> list[Prompt]:
        """For requests that go out together, each of which is asked for another idea.

        `ahead` says for each request that is under way whether it was offered a trial.
        """
        left = trials_left(log, self.options.trials) - sum(ahead)
        requests = [
            {"request": len(ahead) + number + 1, "requests": len(ahead) + count, "trials_left": max(left - number, 0)}
            for number in range(count)
        ]
        context, output = self.options.context_tokens, self.options.max_output_tokens
        for cuts, prompts in enumerate(self._ever_shorter(incumbent, log, requests)):
            tokens = max(estimate_tokens("".join(parts)) for parts in prompts)
            if context is None or tokens + min(output, context // 4) <= context:
                if cuts:
                    self.say(f"The prompt was cut to about {tokens:,} tokens, to fit a context of {context:,}")
                output = min(output, context - tokens) if context else output
                return [Prompt(parts, tokens, output, number < left) for number, parts in enumerate(prompts)]
        raise FlatstepError(
            f"The prompt is too large for the model: at its shortest it has about {tokens:,} tokens, and with room "
            f"for a reply that does not fit a context of {context:,}. Use another model, or correct --context-tokens."
        )

    def _ever_shorter(
        self, incumbent: RankFiles, log: RunLog, requests: list[dict[str, int]]
    ) -> Iterator[list[tuple[str, ...]]]:
        profile = self.profile_of(incumbent)
        shorter = abridged(incumbent.text, profile.line_seconds if profile else {})
        for detail, file in chain(zip(_DETAILS, repeat(incumbent.text)), zip(repeat(_ABRIDGED), shorter)):
            values = self.facts | {"file": file, "is_abridged": detail is _ABRIDGED}
            values["profile"] = profile.text if profile and detail.profile else None
            values |= self._history(log, detail) | {"hints": self.options.hint, "has_trials": self.options.trials > 0}
            shared = (self._render("rules", values), self._render("file", values))
            yield [(*shared, self._render("history", values | each)) for each in requests]

    def _render(self, name: str, values: dict[str, Any]) -> str:
        return redact(self.templates.render(f"{name}.md.jinja", **values))

    def _history(self, log: RunLog, detail: _Detail) -> dict[str, Any]:
        rejected = [attempt for attempt in log.since_promotion() if not attempt.is_built_in]
        detailed = rejected[::-1][: detail.patches]
        patches = {each.number: log.patch(each.number) for each in detailed}
        attempts = log.attempts[-(detail.lines + len(detailed)) :]
        earlier = self.earlier_attempts[::-1][: max(detail.lines - len(attempts), detail.lines // 4)][::-1]
        recent = log.trials[-max(2 * detail.patches, 1) :]
        return {
            "attempts": attempts,
            "left_out": len(log.attempts) - len(attempts),
            "patches": {number: patch if len(patch) <= _PATCH_CHARACTERS else "" for number, patch in patches.items()},
            "near_misses": [each.number for each in attempts if each.is_near_miss],
            "waiting": [each.idea for each in (log.unjudged, *log.waiting) if each],
            "trials": [_shown(log, each, each in recent) for each in log.trials[-detail.lines :]],
            "earlier_attempts": earlier,
            "left_behind": _within(self.left_behind(log)[: detail.lines], detail.patches * _PATCH_CHARACTERS // 3),
        }


def _shown(log: RunLog, trial: Tried, is_recent: bool) -> dict[str, Any]:
    """A recent trial comes with its output and its snippet. Of those since the last attempt, two have their patches."""
    folder, later = log.trial_folder(trial.trial), log.events[log.events.index(trial) + 1 :]
    is_spent = any(isinstance(each, Judged) for each in later)
    is_shown = is_recent and not is_spent and sum(isinstance(each, Tried) and bool(each.digest) for each in later) < 2
    patch = folder.read("patch.diff") if is_shown else ""
    return {
        "event": trial,
        "is_recent": is_recent,
        "snippet": folder.read("snippet.py")[:_PATCH_CHARACTERS] if is_recent else "",
        "patch": patch if len(patch) <= _PATCH_CHARACTERS else "",
    }


def _within(patches: list[Carried], characters: int) -> list[Carried]:
    """Only the first keep their diffs, since the later ones tend to build on those."""
    totals = accumulate(len(each.diff) for each in patches)
    pairs = zip(patches, totals, strict=True)
    return [each if total <= characters else each.model_copy(update={"diff": ""}) for each, total in pairs]
