"""The proposer that asks a model."""

from pathlib import Path

import jinja2

from agent.edits import idea_of
from agent.proposal import Context, Proposal
from agent.providers import Provider
from agent.rewrites import rewrites_for
from bench.gate import Gate
from bench.result import mebibytes
from flatten.kit import library
from flatten.rank_files import kit_name, rank_file_name
from flatten.redaction import redact
from flatten.session import Session

# By path and not by import: a user's project may well have a `prompts` of its own.
PROMPTS = Path(__file__).resolve().parents[1] / "prompts"

_ATTEMPTS_LISTED = 60
_PATCHES_SHOWN = 3
_PATCH_CHARACTERS = 30_000


class LLM:
    def __init__(self, name: str, provider: Provider, session: Session, gate: Gate) -> None:
        self._name, self._provider, self._session, self._gate = name, provider, session, gate
        loader = jinja2.FileSystemLoader(PROMPTS)
        self._templates = jinja2.Environment(
            loader=loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
        )
        self._profiles: dict[str, str] = {}

    def propose(self, context: Context) -> Proposal:
        prompt = self._prompt(context)
        context.log.write(context.log.next_number, "prompt.md", prompt)
        context.status(f"Asking {redact(self._name)}, with a prompt of {len(prompt) / 1000:.0f} kB")
        reply = self._provider.complete(prompt)
        return Proposal(reply.text, self._name, idea_of(reply.text), *reply[1:])

    def _prompt(self, context: Context) -> str:
        incumbent, log, stored = context.incumbent, context.log, self._session.stored
        if incumbent.digest not in self._profiles:
            context.status("Profiling the incumbent")
            self._profiles = {incumbent.digest: self._gate.profile(incumbent)}
        recent = [attempt for attempt in log.since_promotion() if not attempt.is_rewrite][-_PATCHES_SHOWN:]
        patches = {each.number: log.read(each.number, "patch.diff") for each in recent if each.digest}
        return self._templates.get_template("attempt.md.jinja").render(
            instructions=(PROMPTS / "INSTRUCTIONS.md").read_text("utf-8"),
            stored=stored,
            manifest=self._session.manifest(stored.optimized),
            conditions=self._gate.survey.conditions,
            memory_budget=mebibytes(self._gate.survey.memory_budget_bytes),
            rule=self._gate.rule,
            compiler_flags=library.FLAGS if library.find_compiler() else None,
            rewrites=rewrites_for(stored.target),
            kit_name=kit_name(stored.name),
            file_name=rank_file_name(stored.name, 0),
            file=incumbent.text,
            profile=self._profiles[incumbent.digest],
            attempts=log.attempts[-_ATTEMPTS_LISTED:],
            detailed=[attempt.number for attempt in recent],
            patches={number: patch for number, patch in patches.items() if len(patch) <= _PATCH_CHARACTERS},
        )
