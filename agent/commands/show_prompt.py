"""The prompt that an LLM would get next. None is called, and no run is made or changed."""

from pathlib import Path
from typing import Any

from agent.attempts.history import History
from agent.choosing import Chosen
from agent.llm.facts import facts_of, survey_machine
from agent.llm.prompt import Prompt, Prompter
from agent.log.run_log import RunLog
from bench.gate import Gate, open_gate
from flatstep.files.stored import StoredWorkload
from flatten.control.launcher import Say, ignore
from flatten.control.session import Session


def next_prompt(
    stored: StoredWorkload, log: RunLog | None, flags: dict[str, Any], say: Say, status: Say = ignore
) -> Prompt:
    """For the optimized files as they are: the built-in rewrites do not run."""
    chosen = Chosen.from_flags(flags.pop("llm", None), flags.pop("base_url", None), flags, needs_key=False)
    with Session(stored, say, Gate.PRELOADS, status=status) as session:
        gate, history = open_gate(session, chosen.gate_options), History(stored, log.folder if log else None)
        options = chosen.completed_llm_options()
        facts = facts_of(stored, gate.manifest, gate.survey.conditions, gate.rule, survey_machine(gate))
        prompter = Prompter(
            facts, say, history.earlier_attempts, chosen.templates, options, gate.profile, history.left_behind
        )
        return prompter.prompts(session.read(stored.optimized), log or RunLog(Path()), options.replies)[0]
