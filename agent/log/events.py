"""The lines of `events.jsonl`."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from agent.choices.limits import Limits
from agent.choices.options import LLMOptions
from agent.choices.usage import Usage
from bench.options import GateOptions
from bench.result import Profile, Result, TrialResult
from flatstep.files.machines import Machines
from flatstep.files.manifest import Origin
from flatstep.files.settings import Settings

FORMAT = 1


class _Event(BaseModel):
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))


class Choices(_Event):
    """What a run goes by, as it was started or last resumed."""

    llm: str
    base_url: str | None
    rewrites: bool
    options: GateOptions
    llm_options: LLMOptions
    limits: Limits
    nodes: Machines
    conditions: dict[str, Any]

    @property
    def rules(self) -> tuple[GateOptions, dict[str, Any]]:
        """What a verdict depends on, besides the workload and the code."""
        return self.options, self.conditions


class Started(Choices):
    """The first line. The files that the run starts from are in `baseline/`."""

    event: Literal["started"] = "started"
    format: int = FORMAT
    target: str
    name: str
    settings: Settings
    digest: str


class Resumed(Choices):
    """A stopped run goes on, perhaps with other choices."""

    event: Literal["resumed"] = "resumed"


class Limited(_Event):
    """From here on, these limits hold."""

    event: Literal["limited"] = "limited"
    limits: Limits


class Skipped(_Event):
    """A rewrite that had nothing to offer."""

    event: Literal["skipped"] = "skipped"
    source: str
    reason: str


class Inherited(BaseModel):
    """A patch that was promoted on earlier files."""

    origin: str
    """The folder under `superseded/`, or another workload's name."""
    key: tuple[str, int]
    """Tells it from the origin's other patches."""
    idea: str


class Carrying(_Event):
    """These patches are to be carried over. They are numbered from 1."""

    event: Literal["carrying"] = "carrying"
    generation: str
    """Changes whenever the workload starts from a new baseline."""
    patches: list[Inherited]


class Carried(_Event):
    """What came of one of them. It has a second line if it holds later, together with another."""

    event: Literal["carried"] = "carried"
    patch: int
    idea: str
    held: bool
    reason: str
    attempt: int | None = None
    """The one that decided it. None if it gave no candidate."""
    diff: str = ""
    """Of one that did not hold, as it was written for the earlier files."""


class Received(_Event):
    """A reply has arrived. It waits in `waiting/<reply>/` until it is `Proposed` or `Tried`."""

    event: Literal["received"] = "received"
    reply: int
    promotions: int
    """How many the run had made, which says what file the reply was written for."""
    source: str
    idea: str
    problem: str | None = None
    usage: Usage | None = None
    is_trial: bool = False


class Tried(_Event):
    """A trial has run. `trials/<trial>/` has its `patch.diff` and its `snippet.py`, which may be empty."""

    event: Literal["tried"] = "tried"
    trial: int
    promotions: int
    """How many the run had made, which says what file the patch is for."""
    source: str
    idea: str
    result: TrialResult
    digest: str | None = None
    """Of its candidate. None if it had only a snippet, or if not all of its edits applied."""
    reply: int | None = None
    """The number in its `Received` line, which has its usage."""


class Proposed(_Event):
    """The reply is in `attempts/<attempt>/reply.md`, and for an LLM the prompt is in `prompt.md`."""

    event: Literal["proposed"] = "proposed"
    attempt: int
    source: str
    """`rewrite:NAME`, `near-misses`, `carried:NUMBER`, `command line`, or the LLM's name."""
    idea: str
    problem: str | None = None
    usage: Usage | None = None
    reply: int | None = None
    """For a reply that has waited: the number in its `Received` line, which has the same usage."""
    origin: Origin | None = None
    """Of carried patches: what the last one is known by, and how many they are."""


class Wasted(_Event):
    """A stream that broke, and may be billed all the same."""

    event: Literal["wasted"] = "wasted"
    usage: Usage


class Judged(_Event):
    """An attempt has its verdict."""

    event: Literal["judged"] = "judged"
    attempt: int
    result: Result
    digest: str | None
    """Of the candidate, which `attempts/<attempt>/patch.diff` makes. None if the reply gave none."""


class Promoted(_Event):
    """An attempt's candidate has been committed, and is the incumbent now."""

    event: Literal["promoted"] = "promoted"
    attempt: int
    commit: str
    header: str
    """The line that was added to the top of the files."""


class Stopped(_Event):
    """The run has reached a limit, or has nothing left to propose."""

    event: Literal["stopped"] = "stopped"
    reason: str


class Profiled(_Event, Profile):
    """The profile of the files with this digest."""

    event: Literal["profiled"] = "profiled"
    digest: str


class Surveyed(_Event):
    """What a prompt needs of the run's machine besides the conditions, so that another machine can write one."""

    event: Literal["surveyed"] = "surveyed"
    peak_tflops: float
    memory_budget_bytes: int
    caches: list[str]
    compiler: str | None


class Measured(_Event):
    """The incumbent against eager."""

    event: Literal["measured"] = "measured"
    when: Literal["opening", "closing"]
    result: Result


Event = Annotated[
    Started
    | Resumed
    | Limited
    | Skipped
    | Wasted
    | Received
    | Tried
    | Proposed
    | Judged
    | Promoted
    | Stopped
    | Profiled
    | Surveyed
    | Measured
    | Carrying
    | Carried,
    Field(discriminator="event"),
]

EVENT: TypeAdapter[Event] = TypeAdapter(Event)
