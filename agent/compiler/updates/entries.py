"""A rank file's `update`, as it fills the table of its kernel."""

import struct

from agent.compiler.updates.formulas import FLAG_BITS
from agent.compiler.updates.loops import CHUNK, THREADS
from flatstep.files.update import Update

_HEAD, _ROW = "q", "5P2qd7f2h"

_UPDATE = """\
    table, chunks = bytearray(struct.pack("{head}", {rows})), 0
    for group in groups:
        lr, decay = group["lr"], group["weight_decay"]
{of_group}
        for n, (param, grad) in enumerate(zip(group["params"], group["grads"])):
{of_param}
            size, addresses = param.numel(), (param.data_ptr(), grad.data_ptr(), *state)
            table += struct.pack("{row}", *addresses, size, chunks, *numbers, flags, {type})
            chunks += -(-size // {chunk})
    {kernel}(torch.frombuffer(table, dtype=torch.uint8){upload})"""

_GROUP_OF_ADAM = """\
        (beta1, beta2), highest = group["betas"], group.get("max_exp_avg_sq")
        flags = {maximize} if group["maximize"] else 0  # see UpdateFlag
        if decay:
            flags += {decays_param} if group["decoupled_weight_decay"] else {decays_grad}
        rates = decay, 1 - lr * decay, 1 - beta1, beta2, 1 - beta2, group["eps"]
        torch._foreach_add_(group["step"], torch.ones((), device="cpu"), alpha=1)"""

_PARAM_OF_ADAM = """\
            first, second, count = group["exp_avg"][n], group["exp_avg_sq"][n], group["step"][n].item()
            state = first.data_ptr(), second.data_ptr(), highest[n].data_ptr() if highest else 0
            numbers = (1 - beta2**count) ** 0.5, -(lr / (1 - beta1**count)), *rates"""

_GROUP_OF_SGD = """\
        flags = {maximize} if group["maximize"] else 0  # see UpdateFlag
        flags += ({decays_grad} if decay else 0) + ({nesterov} if group["nesterov"] else 0)
        numbers = 0, -lr, decay, 0, 1 - group["dampening"], group["momentum"], 0, 0"""

_KEEPS_GRAD = """
        if flags == {nesterov}:  # foreach then leaves the step's direction in the script's own gradient
            flags += {keeps_grad}"""

_PARAM_OF_SGD = """\
            state = group["momentum_buffer"][n].data_ptr() if group["momentum"] else 0, 0, 0"""


def update_body(update: Update, device_type: str, kernel: str) -> str:
    of_group, of_param = _GROUP_OF_ADAM, _PARAM_OF_ADAM
    if update.algorithm == "SGD":
        of_group, of_param = _GROUP_OF_SGD + (_KEEPS_GRAD if update.foreach else ""), _PARAM_OF_SGD
    dtypes = ", ".join(f"torch.{dtype}" for dtype in update.dtypes)
    return _UPDATE.format(
        head=_HEAD,
        row=_ROW,
        rows=len(update.layouts),
        of_group=of_group.format(**FLAG_BITS),
        of_param=of_param,
        type=f"({dtypes}).index(param.dtype)" if len(update.dtypes) > 1 else 0,
        chunk=CHUNK,
        kernel=kernel,
        upload=".to(param.device, non_blocking=True)" if device_type == "cuda" else "",
    )


def update_binding(update: Update, device_type: str) -> tuple[str, dict[str, int]]:
    """The kernel's signature, and its launch."""
    layouts = update.layouts.values()
    launch = {"blocks": sum(-(-layout.extent // CHUNK) for layout in layouts), "threads": THREADS}
    return (
        f"u8[{struct.calcsize(_HEAD) + len(layouts) * struct.calcsize(_ROW)}] ->",
        launch if device_type == "cuda" else {},
    )
