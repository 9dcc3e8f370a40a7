"""CUDA's streams on the host, with the worst timing that their waits allow.

A side stream does an op only when something waits for it, and until then the op's results hold NaNs. So does an input
that has been freed by then, or that the main stream wrote after the side stream had last waited for it. torch's
sanitizer is told of each event, as it is on a card.
"""

import weakref
from contextlib import contextmanager
from itertools import count
from unittest import mock

import torch
from torch.cuda import _gpu_trace as trace
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_NUMBERS = count(1)
_STREAMS = weakref.WeakValueDictionary()


class Event:
    def __init__(self):
        self._id, self._stream = next(_NUMBERS), None

    def record(self, stream=None):
        self._stream, self._time = stream or current_stream(), next(_NUMBERS)
        trace.EventRecordCallbacks.fire_callbacks(self._id, self._stream.cuda_stream)

    def wait(self, stream=None):
        stream = stream or current_stream()
        if self._stream:
            stream.later(lambda source=self._stream, time=self._time: source.run_until(time))
            stream.has_seen = max(stream.has_seen, self._stream.has_seen if self._stream.is_side else self._time)
            trace.EventWaitCallbacks.fire_callbacks(self._id, stream.cuda_stream)

    def synchronize(self):
        self._stream.run_until(self._time)
        _host_has_seen(self._stream.has_seen if self._stream.is_side else self._time)
        trace.EventSynchronizationCallbacks.fire_callbacks(self._id)


class Stream:
    def __init__(self, is_side=True, stream_id=None, **_):
        self.cuda_stream = self.stream_id = next(_NUMBERS) if stream_id is None else stream_id
        self.is_side, self.queue = is_side, []
        self.has_seen = 0
        """Up to what time it has waited for the main stream."""
        _STREAMS.setdefault(self.stream_id, self)

    def later(self, work):
        if self.is_side:
            self.queue.append((next(_NUMBERS), work))
        else:
            work()

    def run_until(self, time):
        while self.queue and self.queue[0][0] < time:
            self.queue.pop(0)[1]()

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().synchronize()


_current = [Stream(is_side=False, stream_id=0)]


def current_stream():
    return _current[-1]


def unjoined():
    return [each for each in _STREAMS.values() if each.queue]


def _host_has_seen(time):
    for each in _STREAMS.values():
        each.has_seen = max(each.has_seen, time)


def synchronize():
    for each in unjoined():
        each.run_until(next(_NUMBERS))
    _host_has_seen(next(_NUMBERS))
    trace.DeviceSynchronizationCallbacks.fire_callbacks()


@contextmanager
def stream(chosen):
    _current.append(chosen)
    try:
        yield
    finally:
        _current.pop()


@contextmanager
def emulated_streams():
    """Outside `Deferring`, a side stream's ops run at once."""
    names = {each.__name__: each for each in (Stream, Event, stream, current_stream, synchronize)}
    with mock.patch.multiple("torch.cuda", **names), mock.patch.object(torch.Tensor, "record_stream", _record_stream):
        yield
    for each in unjoined():
        each.queue.clear()


def _record_stream(tensor, side):
    torch.ops.aten.record_stream.default(tensor, torch.Stream(side.stream_id, 0, 0))


class Deferring(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._written_at = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, side = kwargs or {}, current_stream()
        if func is torch.ops.aten.record_stream.default:  # the queue keeps the tensor until it has got this far
            return _STREAMS[args[1].stream_id].later(lambda: args[0])
        if func.is_view or not side.is_side:
            results = func(*args, **kwargs)
            for x in [] if func.is_view else pytree.tree_leaves(results):
                if isinstance(x, torch.Tensor):
                    self._written_at[x.untyped_storage()] = next(_NUMBERS)
            return results
        if func._schema.is_mutable:
            result = kwargs["out"].fill_(torch.nan) if "out" in kwargs else args[0]
        else:
            result = func(*args, **kwargs).fill_(torch.nan)
        launch = pytree.tree_map_only(torch.Tensor, lambda x: self._when_it_runs(x, side), (args, kwargs, result))

        def run():
            with torch._C._DisableTorchDispatch():
                args, kwargs, result = pytree.tree_map(lambda x: x() if callable(x) else x, launch)
                result.copy_(func(*args, **kwargs))

        side.later(run)
        return result

    def _when_it_runs(self, x, side):
        """A function that gives what the side stream finds in the tensor's place. It does not keep the tensor."""
        storage, dtype, layout = weakref.ref(x.untyped_storage()), x.dtype, (x.storage_offset(), x.shape, x.stride())
        is_early = self._written_at.get(x.untyped_storage(), 0) > side.has_seen

        def find():
            if is_early or storage() is None:
                return torch.full(layout[1], torch.nan, dtype=dtype)
            return torch.empty(0, dtype=dtype).set_(storage(), *layout)

        return find
