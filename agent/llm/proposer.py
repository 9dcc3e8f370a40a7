"""The proposer that asks a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from agent.choices.limits import Exhausted
from agent.choices.usage import Usage
from agent.llm.batch import Batch
from agent.llm.describing import logged_fields
from agent.llm.prompt import Prompt, Prompter
from agent.llm.providers.exchange import Request
from agent.llm.providers.retrying import Retrier
from agent.log.events import Received, Wasted
from agent.log.run_log import RunLog
from agent.proposing.budget import Guard
from agent.proposing.inbox import Inbox
from agent.proposing.proposal import Context, Proposal
from flatstep.errors import FlatstepError
from flatten.store.redaction import redact


class LLM:
    """Sends the prompt to a provider, and proposes its reply."""

    def __init__(self, retrier: Retrier, prompter: Prompter, guard: Guard) -> None:
        self._retrier, self._prompter, self._guard = retrier, prompter, guard
        self._name, self._options = retrier.name, prompter.options
        self._failure: BaseException | None = None

    def propose(self, context: Context) -> Proposal | Received:
        """A refusal is proposed too, so that it is logged with its cost. The call after it raises."""
        self.raise_failure()
        log = context.log
        if self._options.replies > 1:
            self.ask_ahead(context)
            return log.waiting[0]
        prompt = self._prompter.prompt(context.incumbent, log)
        log.write(log.next_number, "prompt.md", prompt.text)
        context.status(f"Asking {self._name}, with a prompt of about {prompt.tokens:,} tokens")
        return self._ask(self._request(prompt), log, partial(self._guard.check_request, prompt.least_usage))

    def ask_ahead(self, context: Context) -> None:
        """Ask for as many replies at once as the option says and the limits allow. They wait in the run's inbox.

        If some requests fail and others do not, the failure is kept for `raise_failure`.
        """
        log, inbox, batch = context.log, Inbox(context.log), Batch()
        prompts = self._prompts(context)
        numbered = dict(enumerate(prompts, max(log.received, default=0) + 1))
        running = set(numbered)

        def ask(number: int, prompt: Prompt) -> None:
            def check_limits() -> None:
                self._guard.check_request(prompt.least_usage, requests=len(running))

            request = replace(self._request(prompt), cancellation=batch.cancellation)
            try:
                proposal = self._ask(request, log, check_limits, batch.turn)
                received = Received(reply=number, promotions=log.promotions, **logged_fields(proposal))
                with batch.turn():
                    running.discard(number)
                    inbox.receive(received, proposal.reply)
            finally:
                running.discard(number)

        with ExitStack() as rooms:
            for number, prompt in numbered.items():
                rooms.enter_context(inbox.expecting(number, prompt.text))
            context.status(f"Asking {self._name} {len(prompts)} times at once, with about {prompts[0].tokens:,} tokens")
            failures = batch.run([partial(ask, *each) for each in numbered.items()])
        errors = [each for each in failures if not isinstance(each, Exhausted)]
        is_in_vain = len(failures) == len(prompts)
        for error in errors[1:] if is_in_vain else errors:
            self._retrier.say(f"One of {len(prompts)} requests failed. {error}")
        if is_in_vain:
            raise (errors or failures)[0]
        self._failure = self._failure or next(iter(errors), None)

    def raise_failure(self) -> None:
        """Raise what ends the run, and was put off so that the replies which are paid for could be judged first."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _prompts(self, context: Context) -> list[Prompt]:
        make = partial(self._prompter.prompts, context.incumbent, context.log)
        prompts = make(self._guard.attempts_left(self._options.replies))
        count = self._guard.affordable(len(prompts), prompts[0].least_usage, prompts[0].most_usage)
        if count < self._options.replies:
            self._retrier.say(f"The limits leave room for {count} of the {self._options.replies} replies")
        return prompts if count == len(prompts) else make(count)

    def _request(self, prompt: Prompt) -> Request:
        effort = None if self._options.effort == "default" else self._options.effort
        return Request(prompt.parts, prompt.output_tokens, effort, self._options.llm_timeout)

    def _ask(
        self,
        request: Request,
        log: RunLog,
        check_limits: Callable[[], None],
        turn: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Proposal:
        def on_waste(usage: Usage) -> None:
            with turn():
                log.append(Wasted(usage=self._priced(_with_unseen_reasoning(usage, log))))

        def check_in_turn() -> None:
            with turn():
                check_limits()

        reply = self._retrier.ask(request, on_waste, check_in_turn)
        if reply.last_words:
            self._failure = FlatstepError(redact(f"{self._name}: {reply.problem}\n{reply.last_words}"))
        usage = reply.counted(request) if reply.is_whole else _with_unseen_reasoning(reply.counted(request), log)
        return Proposal(reply.text, self._name, problem=reply.problem, usage=self._priced(usage))

    def _priced(self, usage: Usage) -> Usage:
        return usage.model_copy(update={"cost": self._guard.tariff.cost(usage)})


def _with_unseen_reasoning(usage: Usage, log: RunLog) -> Usage:
    """A stream that ends early does not say what it has used, so it is taken for the longest so far."""
    longest = max([usage.output_tokens, *(each.output_tokens for each in log.usages)])
    return usage.model_copy(update={"output_tokens": longest, "estimated": True})
