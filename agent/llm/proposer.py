"""The proposer that asks a model."""

from collections.abc import Callable

from agent.events import Wasted
from agent.llm.prompt import Prompter
from agent.llm.providers.exchange import Request
from agent.llm.providers.retrying import AFTER_A_REFUSAL, Retrier
from agent.options import LLMOptions
from agent.proposal import Context, Proposal
from agent.run_log import RunLog
from agent.usage import Tariff, Usage
from flatten.config.redaction import redact
from flatten.errors import FlatstepError


class LLM:
    """Sends the prompt to a provider, and proposes its reply."""

    def __init__(
        self, retrier: Retrier, prompter: Prompter, options: LLMOptions, check_limits: Callable[[Usage], None]
    ) -> None:
        """`check_limits` gets the least that a request will use, and raises if it may not be made."""
        self._retrier, self._prompter, self._options, self._check_limits = retrier, prompter, options, check_limits
        self._name, self._tariff = retrier.name, Tariff(retrier.name, options.price)
        self._refusal: str | None = None

    def propose(self, context: Context) -> Proposal:
        """A refusal is proposed too, so that it is logged with its cost. The call after it raises."""
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise FlatstepError(redact(f"{self._name}: {refusal}\n{AFTER_A_REFUSAL}"))
        log, options = context.log, self._options
        prompt = self._prompter.prompt(context.incumbent, log)
        effort = None if options.effort == "default" else options.effort
        request = Request(prompt.parts, prompt.output_tokens, effort, options.llm_timeout)
        log.write(log.next_number, "prompt.md", request.text)
        context.status(f"Asking {self._name}, with a prompt of about {prompt.tokens:,} tokens")
        reply = self._retrier.ask(
            request,
            on_waste=lambda usage: log.append(Wasted(usage=self._priced(_with_unseen_reasoning(usage, log)))),
            check_limits=lambda: self._check_limits(Usage(input_tokens=prompt.tokens)),
        )
        self._refusal = reply.problem if reply.is_refused else None
        usage = reply.counted(request) if reply.is_whole else _with_unseen_reasoning(reply.counted(request), log)
        return Proposal(reply.text, self._name, problem=reply.problem, usage=self._priced(usage))

    def _priced(self, usage: Usage) -> Usage:
        return usage.model_copy(update={"cost": self._tariff.cost(usage)})


def _with_unseen_reasoning(usage: Usage, log: RunLog) -> Usage:
    """A stream that ends early does not say what it has used, so it is taken for the longest so far."""
    longest = max([usage.output_tokens, *(each.output_tokens for each in log.usages)])
    return usage.model_copy(update={"output_tokens": longest, "estimated": True})
