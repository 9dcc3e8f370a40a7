"""The proposer that asks a model."""

from contextlib import ExitStack, suppress
from functools import partial

from agent.choices.limits import Exhausted
from agent.choices.usage import Usage
from agent.llm.describing import logged_fields
from agent.llm.prompt import Prompt, Prompter
from agent.llm.providers.exchange import Request
from agent.llm.providers.retrying import Retrier
from agent.llm.trials import asks_for_trial
from agent.llm.under_way import UnderWay
from agent.log.events import Received, Wasted
from agent.log.run_log import RunLog
from agent.proposing.budget import Guard
from agent.proposing.inbox import Inbox
from agent.proposing.proposal import Context, Proposal
from flatstep.errors import FlatstepError
from flatten.store.redaction import redact


class LLM:
    """Sends prompts to a provider. Each reply goes into the run's inbox as soon as it arrives."""

    def __init__(self, retrier: Retrier, prompter: Prompter, guard: Guard) -> None:
        self._retrier, self._prompter, self._guard, self._log = retrier, prompter, guard, guard.log
        self._name, self._options = retrier.name, prompter.options
        self._under_way, self._last_number = UnderWay(), 0
        self._failure: BaseException | None = None

    def propose(self, context: Context) -> Received:
        """A refusal is proposed too, so that it is logged with its cost. The call after it raises."""
        self.raise_failure()
        self.ask(context)
        self.wait()
        if not self._log.waiting:
            self.raise_failure()
        return self._log.waiting[0]

    def ask(self, context: Context, waiting: int = 0) -> None:
        """Send requests until `replies` are under way or `waiting`, as far as the limits allow."""
        log, guard = self._log, self._guard
        with log.lock:
            ahead = list(guard.asked.values())
            count = guard.attempts_left(self._options.replies - len(ahead) - waiting)
        if count < 1:
            return
        prompts = self._prompter.prompts(context.incumbent, log, count, ahead)
        affordable = guard.affordable(count, prompts[0].least_usage, prompts[0].most_usage)
        if affordable < self._options.replies and not self._last_number:
            self._retrier.say(f"The limits leave room for {affordable} of the {self._options.replies} replies")
        context.status(f"Asking {self._name}, with a prompt of about {prompts[0].tokens:,} tokens")
        if affordable < count:
            prompts = self._prompter.prompts(context.incumbent, log, affordable, ahead) if affordable else []
        for prompt in prompts:
            number = self._last_number = max(self._last_number, 0, *log.received) + 1
            (room := ExitStack()).enter_context(Inbox(log).expecting(number, prompt.text))
            guard.asked[number] = prompt.offers_trial
            self._under_way.start(partial(self._ask, number, prompt, room, log.promotions))

    def ask_meanwhile(self, context: Context) -> None:
        """With several `replies`, the model need not wait for a verdict."""
        self._collect(waits=False)
        if self._options.replies > 1 and self._last_number and not self._failure:
            with suppress(Exhausted):
                self.ask(context, len(self._log.waiting))

    def wait(self, for_all: bool = False) -> None:
        """Until a reply waits for its turn, or no request is under way."""
        while self._under_way and (for_all or not self._log.waiting):
            self._collect(waits=True)

    def stop(self) -> None:
        """Hang up on the requests that are under way."""
        self._under_way.cancel()
        if isinstance(self._failure, Exhausted):  # the next run has its own limits
            self._failure = None

    def raise_failure(self) -> None:
        """Raise what ends the run, and was put off so that the replies which are paid for could be judged first."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _collect(self, waits: bool) -> None:
        for failure in self._under_way.collect(waits):
            if self._options.replies > 1 and not isinstance(failure, Exhausted):
                self._retrier.say(f"A request has failed. {failure}")
            if not self._failure or isinstance(self._failure, Exhausted):
                self._failure = failure

    async def _ask(self, number: int, prompt: Prompt, room: ExitStack, promotions: int) -> None:
        log, guard = self._log, self._guard
        effort = None if self._options.effort == "default" else self._options.effort
        request = Request(prompt.parts, prompt.output_tokens, effort, self._options.llm_timeout)

        def on_waste(usage: Usage) -> None:
            log.append(Wasted(usage=self._priced(_with_unseen_reasoning(usage, log))))

        with room:
            room.callback(guard.asked.pop, number, None)
            reply = await self._retrier.ask(
                request, on_waste, lambda: guard.check_request(prompt.least_usage, requests=len(guard.asked))
            )
            if reply.last_words:
                self._failure = FlatstepError(redact(f"{self._name}: {reply.problem}\n{reply.last_words}"))
            usage = reply.counted(request) if reply.is_whole else _with_unseen_reasoning(reply.counted(request), log)
            fields = logged_fields(Proposal(reply.text, self._name, problem=reply.problem, usage=self._priced(usage)))
            is_trial = prompt.offers_trial and asks_for_trial(reply.text)
            with log.lock:
                del guard.asked[number]
                Inbox(log).receive(
                    Received(reply=number, promotions=promotions, is_trial=is_trial, **fields), reply.text
                )

    def _priced(self, usage: Usage) -> Usage:
        return usage.model_copy(update={"cost": self._guard.tariff.cost(usage)})


def _with_unseen_reasoning(usage: Usage, log: RunLog) -> Usage:
    """A stream that ends early does not say what it has used, so it is taken for the longest so far."""
    longest = max([usage.output_tokens, *(each.output_tokens for each in log.usages)])
    return usage.model_copy(update={"output_tokens": longest, "estimated": True})
