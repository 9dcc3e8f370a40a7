"""What each stream has waited for. The clocks are those of torch's CUDA sanitizer, which are private.

torch tells the sanitizer of each event and each synchronization, whichever API made it. That cannot be turned off
again, so a process that has made `Clocks` is unfit for timing.
"""

from itertools import count
from typing import NamedTuple

_NUMBERS = count(1)  # CUDA's streams and events are addresses, so those that are made here get negative numbers


class Moment(NamedTuple):
    """A place in one stream's queue."""

    stream: int
    number: int


class Clocks:
    """A vector clock for each stream."""

    def __init__(self) -> None:
        from torch.cuda._sanitizer import cuda_sanitizer  # the import starts the tracing

        self._syncs = cuda_sanitizer.dispatch.event_handler.syncs

    def new_stream(self) -> int:
        """For work that runs on no stream that the file can name."""
        return -next(_NUMBERS)

    def tick(self, stream: int) -> Moment:
        moment = Moment(stream, next(_NUMBERS))
        self._syncs.update_seq_num(*moment)
        return moment

    def has_waited(self, stream: int, moment: Moment) -> bool:
        return self._syncs.is_ordered_after(stream, moment.number, moment.stream)

    def record(self, stream: int) -> int:
        """An event for all that the stream has been given so far."""
        event = -next(_NUMBERS)
        self._syncs.record_state(event, stream)
        return event

    def wait(self, stream: int, event: int) -> None:
        self._syncs.stream_wait_for_event(stream, event)

    def synchronize(self) -> None:
        self._syncs.sync_all_streams()
