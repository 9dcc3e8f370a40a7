"""Tell whether tensors share memory."""

from collections.abc import Iterable

from torch import Tensor

from flatstep.files.layout import Layout


def overlap(written: Iterable[Tensor], others: Iterable[Tensor] = ()) -> bool:
    """Whether a tensor that is `written` lies in memory that another of them, or one of the `others`, lies in too."""
    spans = [(*_span(tensor), True) for tensor in written] + [(*_span(tensor), False) for tensor in others]
    end_of_any = end_of_written = 0
    for start, end, is_written in sorted(span for span in spans if span[1] > span[0]):
        if start < (end_of_any if is_written else end_of_written):
            return True
        end_of_any, end_of_written = max(end_of_any, end), end if is_written else end_of_written
    return False


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + (tensor.nbytes if tensor.is_contiguous() else Layout.of(tensor).nbytes)
