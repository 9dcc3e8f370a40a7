"""Calls that read or change a tensor without any op, so that a trace would not see them. Each gets an op here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode

from flatstep.errors import FlatstepError
from flatstep.files.layout import Layout
from flatstep.workloads.host_reads import READS_ITSELF, read_on_the_host
from flatstep.workloads.source_lines import current_line


class WithoutOps(TorchFunctionMode):
    """A read gets a comparison with what was read, which becomes a guard. Assigning to `.data` becomes a copy."""

    def __init__(self, require_own_memory: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._require_own_memory = require_own_memory

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.backward, torch.autograd.backward):
            raise FlatstepError(
                f"{current_line()} calls backward inside the step, and a rank file has only one backward pass. "
                "Leave that part to your script, and attach the model before it."
            )
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            return self._copy_into(*args)
        for tensor in read_on_the_host(func, [*args, *kwargs.values()]):
            if not is_fake(tensor):
                seen = torch.tensor(tensor.detach().tolist(), dtype=tensor.dtype, device=tensor.device)
                torch.equal(tensor.detach(), seen.view(tensor.shape))
            elif func not in READS_ITSELF:  # those read a fake tensor through ops, or raise by themselves
                raise FlatstepError(f"{current_line()} reads a tensor's values on the host.")
        return func(*args, **kwargs)

    def _copy_into(self, tensor: Tensor, value: Tensor) -> None:
        if str(Layout.of(tensor)) != str(Layout.of(value)):
            raise FlatstepError(
                f"{current_line()} assigns {Layout.of(value)} to the .data of {Layout.of(tensor)}. "
                "A tensor must keep its dtype, shape and strides through a step."
            )
        if value.untyped_storage() is not tensor.untyped_storage():
            self._require_own_memory(value)
            tensor.data.copy_(value.detach())
