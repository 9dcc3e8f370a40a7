"""Compute cross-entropy and its gradient from the logits as they are, with no float32 copy and no log-probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from agent.compiler.cuda.backend import Cuda
from agent.compiler.cuda.cross_entropy import IGNORED, Loss
from agent.compiler.cuda.numerics import FLOATS
from agent.compiler.findings import ProbeNotes
from agent.compiler.handovers import Handover, find_handovers
from agent.compiler.kernels import Kernels, Unbuilt, signature
from agent.compiler.ops import Op, Variable
from agent.compiler.probing import Call, Probe
from agent.compiler.program import Function, Program, Statement
from agent.compiler.trees import Kernel
from flatstep.files.layout import Layout
from flatstep.files.size import Point, Size

aten = torch.ops.aten
_OWN_VALUES = ("logits", "picked", "classes", "top", "log_sum")


def rewrite(program: Program) -> str:
    kernels, backend = Kernels(program, "cuda"), Cuda()
    findings = ProbeNotes(backend, program.notes)
    for handover in find_handovers(program):
        for use in list(_uses(handover)):
            halves = [(backend.render(each), _signature(each)) for each in (use.loss.forward(), use.loss.backward())]
            probe = _LossProbe(use, backend.device, handover.store.function.sizes.probed)
            fused = probe.with_kernels(*kernels.trials(halves))
            name = f"the cross-entropy of {use.logits} in {handover.store.function.node.name}"
            is_right = findings.has_atens_bits(name, probe, fused)
            if is_right and not isinstance(fused, Unbuilt) and findings.is_worthwhile(name, probe, fused):
                _call_kernels(program, handover, use, kernels)
    findings.finish()
    kernels.finish()
    return program.render()


@dataclass
class _Use:
    """The statements of one cross-entropy."""

    loss: Loss
    reduction: int
    logits: str
    grad: str
    """The logits and their gradient, in any shape with the same order of elements."""
    nll_forward: Statement
    nll_backward: Statement
    last: Statement
    """It makes `grad`."""


def _signature(kernel: Kernel, **as_in_file: Layout) -> str:
    layouts = {**kernel.layouts, **as_in_file}
    return signature(
        [layouts[name] for name in kernel.inputs], [layouts[name] for name in kernel.outputs], kernel.sizes
    )


def _onwards(function: Function, name: str, passing: Sequence[str]) -> list[tuple[Statement, Op | None]]:
    """The only reader of a contiguous value, and if that is one of the `passing` ops, the readers after it."""
    users = [user for user in function.users()[name] if "saved" not in user.reads]
    if len(users) != 1 or not _is_contiguous(function, name):
        return []
    op, target = function.op(users[0]), users[0].target or ""
    passes = op and op.name in passing and _is_contiguous(function, target)
    passes = passes and function.layouts[target].extent == function.layouts[name].extent
    return [(users[0], op), *(_onwards(function, target, passing) if passes else [])]


def _is_contiguous(function: Function, name: str) -> bool:
    layout = function.layouts.get(name)
    return bool(layout and layout.dtype in FLOATS and layout.on_meta().is_contiguous())


def _uses(handover: Handover) -> Iterator[_Use]:
    forward, backward, in_backward = handover.store.function, handover.pop.function, dict(handover.pairs)
    for statement in forward.statements:
        op, output = forward.op(statement), statement.target or ""
        if not (op and op.name == "_log_softmax" and op.source and op.args[1:] in ([1, False], [-1, False])):
            continue
        *casts, (nll_forward, nll) = _onwards(forward, output, ["_to_copy"]) or [(statement, op)]
        if not (nll and nll.name == "nll_loss_forward" and nll.source and len(nll.args) == 5 and len(casts) < 2):
            continue
        _, labels, weight, reduction, ignore_index = nll.args
        layout = forward.layouts[output]
        if weight is not None or len(layout.shape) != 2 or min(layout.shape) < 2 or not isinstance(labels, Variable):
            continue
        if isinstance(layout.shape[1], Size) or forward.sizes.names != backward.sizes.names:
            continue
        if not (isinstance(reduction, int) and isinstance(ignore_index, int) and output in in_backward):
            continue
        logits = _before_widening(forward, op.source)
        found = _backward_of(backward, in_backward[output], in_backward.get(nll.source, ""))
        if found and _is_contiguous(forward, logits) and forward.layouts[labels.name].dtype == "int64":
            nll_backward, *after = found
            dtypes = [backward.layouts[each.writes[0]].dtype for each in after]
            rows = layout._replace(dtype=forward.layouts[logits].dtype)
            loss = Loss(
                rows,
                forward.layouts[labels.name],
                ignore_index,
                layout.dtype,
                forward.layouts[nll.source].dtype,
                dtypes,
                forward.sizes.highest,
            )
            yield _Use(loss, reduction, logits, after[-1].writes[0], nll_forward, nll_backward, after[-1])


def _before_widening(function: Function, name: str) -> str:
    """Go back through views and a cast to float32, as far as nothing else reads the values."""
    for statement in reversed(function.statements):
        op = function.op(statement) if statement.target == name else None
        is_exact = op and (
            op.name in ("view", "_unsafe_view") or (op.name, function.layouts[name].dtype) == ("_to_copy", "float32")
        )
        if op and op.source and is_exact and _is_contiguous(function, op.source) and len(function.users()[name]) == 1:
            name = op.source
    return name


def _backward_of(function: Function, output: str, nll_input: str) -> list[Statement] | None:
    """`nll_loss_backward`, `_log_softmax_backward_data`, and the casts and views after that."""
    users = function.users()
    readers = {
        op.name: user for name in (output, nll_input) for user in users.get(name, []) if (op := function.op(user))
    }
    nll, softmax = readers.get("nll_loss_backward"), readers.get("_log_softmax_backward_data")
    if not (
        nll and nll.target and softmax and softmax.target and {*users[output], *users[nll_input]} == {nll, softmax}
    ):
        return None
    between = [statement for statement, _ in _onwards(function, nll.target, ["_to_copy"])]
    if between[-1:] != [softmax] or len(between) > 2 or not _is_contiguous(function, softmax.target):
        return None
    passing = ["_to_copy", "view", "_unsafe_view"]
    after = _onwards(function, softmax.target, passing)
    return [
        nll,
        softmax,
        *(each for each, op in after if op and op.name in passing and _is_contiguous(function, each.target or "")),
    ]


class _LossProbe(Probe):
    """Forward and backward together, from the logits, the labels and the loss's gradient."""

    def __init__(self, use: _Use, device: torch.device, points: list[Point]) -> None:
        loss, layouts = use.loss, use.loss.layouts()
        self._loss, self._reduction = loss, use.reduction
        seed = Layout(loss.loss_dtype, (), ()) if use.reduction else layouts["classes"]._replace(dtype=loss.loss_dtype)
        inputs, results = [loss.logits, loss.labels, seed], [layouts["classes"], layouts["grad"]]
        super().__init__(self._in_aten, inputs, results, device, points)

    def draw(self, layout: Layout, generator: torch.Generator, magnitude: float, special_share: float) -> Tensor:
        if layout.dtype != "int64":
            return super().draw(layout, generator, magnitude, special_share)
        labels = torch.randint(self._loss.logits.shape[1], (layout.extent,), generator=generator, device=self._device)
        labels[1::5] = self._loss.ignore_index
        return labels.as_strided(layout.shape, layout.strides)

    def with_kernels(self, forward: Call | Unbuilt, backward: Call | Unbuilt) -> Call | Unbuilt:
        if isinstance(forward, Unbuilt) or isinstance(backward, Unbuilt):
            return forward if isinstance(forward, Unbuilt) else backward

        def fused(logits: Tensor, labels: Tensor, seed: Tensor, *sizes: int) -> list[Tensor]:
            picked, classes, top, log_sum = forward(logits, labels, *sizes)
            loss, count = aten.nll_loss_forward(picked, classes, None, self._reduction, IGNORED)
            grad = aten.nll_loss_backward(seed, picked, classes, None, self._reduction, IGNORED, count)
            return [loss, backward(logits, labels, top, log_sum, grad, *sizes)]

        return fused

    def _in_aten(self, logits: Tensor, labels: Tensor, seed: Tensor, *_sizes: int) -> list[Tensor]:
        inner, outer = (getattr(torch, name) for name in (self._loss.softmax_dtype, self._loss.loss_dtype))
        rest: tuple[Any, ...] = (labels, None, self._reduction, self._loss.ignore_index)
        output = aten._log_softmax(logits.to(inner), 1, False)
        loss, count = aten.nll_loss_forward(scores := output.to(outer), *rest)
        grad = aten.nll_loss_backward(seed, scores, *rest, count).to(inner)
        grad = aten._log_softmax_backward_data(grad, output, 1, inner)
        for dtype in self._loss.grad_dtypes:
            grad = grad.to(getattr(torch, dtype))
        return [loss, grad]


def _call_kernels(program: Program, handover: Handover, use: _Use, kernels: Kernels) -> None:
    forward, backward, layouts = handover.store.function, handover.pop.function, use.loss.layouts()
    own = {name: program.names.new(name) for name in (*_OWN_VALUES, "grad_picked")}
    as_in_file = {"logits": forward.layouts[use.logits], "grad": backward.layouts[use.grad]}
    forward.layouts |= {own[name]: (layouts | as_in_file)[name] for name in _OWN_VALUES[1:]}
    forward.released.update(own[name] for name in _OWN_VALUES[1:])
    backward.released.add(own["grad_picked"])

    def call(kernel: Kernel, hint: str, names: dict[str, str]) -> Statement:
        function = kernels.bind(hint, Cuda().render(kernel), _signature(kernel, **as_in_file))
        inputs, outputs = (", ".join(names[name] for name in side) for side in (kernel.inputs, kernel.outputs))
        comment = ", ".join(str((layouts | as_in_file)[name]) for name in kernel.outputs)
        return Statement(f"{outputs} = {function}({', '.join([inputs, *kernel.sizes])})", comment)

    def with_one_class(function: Function, statement: Statement, first: int, targets: str) -> str:
        """Changes the `nll_loss` call, and returns the labels that it had."""
        op = function.op(statement)
        assert op
        args = list(op.args)
        args[first : first + 5] = Variable(own["picked"]), Variable(own["classes"]), None, use.reduction, IGNORED
        statement.set_code(f"{targets} = {replace(op, args=args).code()}")
        return str(op.args[first + 1].name)

    labels = with_one_class(forward, use.nll_forward, 0, use.nll_forward.left_side)
    names = own | {"logits": use.logits, "labels": labels}
    forward.statements.insert(
        forward.statements.index(use.nll_forward), call(use.loss.forward(), "cross_entropy", names)
    )
    new_pairs = [(names[name], own[name]) for name in _OWN_VALUES]

    names = own | {"labels": with_one_class(backward, use.nll_backward, 1, own["grad_picked"]), "grad": use.grad}
    use.nll_backward.comment = str(layouts["grad_picked"])
    backward.statements[backward.statements.index(use.last)] = call(
        use.loss.backward(), "cross_entropy_backward", names
    )
    backward.drop_dead_code()
    read = {name for statement in backward.statements for name in statement.reads}
    handover.set_pairs([*(pair for pair in handover.pairs if pair[1] in read), *new_pairs])
    forward.drop_dead_code()
