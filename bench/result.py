"""What the gate says about a candidate."""

from typing import Literal

from pydantic import BaseModel

from flatten.store.redaction import redact

Verdict = Literal[
    "faster", "inconclusive", "slower", "mismatch", "over_memory", "crash", "timeout", "refused", "bad_reply"
]

BYTE_EQUAL: tuple[Verdict, ...] = ("faster", "inconclusive", "slower")


class Profile(BaseModel):
    """Where the time of rank 0's step goes."""

    text: str
    line_seconds: dict[int, float] = {}
    """By the number of the rank file's line."""


class Rejection(Exception):
    """Ends a judgement early."""

    def __init__(self, verdict: Verdict, feedback: str, is_own_text: bool = False) -> None:
        """The feedback `is_own_text` if the candidate has written none of it while it ran."""
        super().__init__(feedback)
        self.verdict: Verdict = verdict
        self.is_own_text = is_own_text

    def result(self) -> "Result":
        return Result(verdict=self.verdict, feedback=redact(str(self)))


class Result(BaseModel):
    """The figures are None for a candidate that was rejected before it was timed."""

    verdict: Verdict
    feedback: str
    speedup: float | None = None
    """The reference's time over the candidate's: the median of all pairs."""
    interval: tuple[float, float] | None = None
    run_speedups: list[float] = []
    pairs: int = 0
    noise: float | None = None
    """The spread of one pair's ratio, as a fraction."""
    step_time_ms: float | None = None
    reference_step_time_ms: float | None = None
    tflops: float | None = None
    mfu: float | None = None
    """In percent."""
    peak_memory_bytes: int | None = None
    """On the worst rank."""
    reference_peak_memory_bytes: int | None = None
    took_turns: bool = False
    """Whether the two sides did not fit the device together, and so ran in alternating blocks."""


class TrialResult(BaseModel):
    """What a quick trial has shown. It proves nothing."""

    verdict: Literal["equal", "ran"] | Verdict
    """A candidate is `equal`, and a snippet alone `ran`, unless it is one of the gate's rejections."""
    feedback: str = ""
    speedup: float | None = None
    """A rough figure, from a few calls."""
    output: str = ""
    """What the snippet has printed."""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.feedback, self.output]))


def mebibytes(count: float) -> str:
    return f"{count / 2**20:,.0f} MiB"
