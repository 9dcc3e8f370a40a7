"""Make the example values of a trace cheap.

For each real tensor, `make_fx` keeps a fake one of the same layout, and builds a new `FakeTensorMode` to make it.
That is over half of the tracer's own time. flatstep reads only an example's layout, so one serves all of a layout.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor


def shared_by_layout() -> AbstractContextManager[Any]:
    extract = proxy_tensor.extract_val
    examples: dict[tuple[Any, ...], Any] = {}

    def extract_once(value: Any, include_real: bool = False) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
            return extract(value, include_real)
        with torch._C.DisableTorchFunction():
            key = (value.shape, value.stride(), value.dtype, value.device)
        if key not in examples:
            examples[key] = extract(value, include_real)
        return examples[key]

    return mock.patch.object(proxy_tensor, "extract_val", extract_once)
