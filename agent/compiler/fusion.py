"""Replace each group of statements by a kernel, where a probe finds that it has ATen's bits and is worth having."""

from collections.abc import Iterable

from agent.compiler.backend import Backend
from agent.compiler.findings import ProbeNotes
from agent.compiler.groups import Group, Grouper
from agent.compiler.kernels import Kernels, Unbuilt, function_signature
from agent.compiler.probing import Call, Probe
from agent.compiler.program import Function, Program, Statement

_Found = list[tuple[Function, Group]]


def fuse(program: Program, backend: Backend, kernels: Kernels) -> bool:
    """Edits the program, and says whether anything was fused."""
    groupers = {function: Grouper(function, backend, program.namespace) for function in program.functions}
    trials = _Trials(program, backend, kernels)
    found = [(function, group) for function, grouper in groupers.items() for group in grouper.groups()]
    if wrong := trials.with_other_bits(found):
        # One wrong formula should not cost the whole group, so find the op that has it, and group without that.
        alone = [
            (f, single) for f, group in wrong for each in group.members if (single := groupers[f].describe([each]))
        ]
        barred = {group.members[0] for _, group in trials.with_other_bits(alone)}
        found = [(function, group) for function, grouper in groupers.items() for group in grouper.groups(barred)]
    kept = trials.worthwhile(found)
    trials.findings.finish()
    for function, grouper in groupers.items():
        if groups := [group for owner, group in kept if owner is function]:
            _call_kernels(function, grouper, groups, kernels)
    kernels.finish()
    return bool(kept)


class _Trials:
    """Builds kernels, and probes each once."""

    def __init__(self, program: Program, backend: Backend, kernels: Kernels) -> None:
        self._program, self._backend, self._kernels = program, backend, kernels
        self._matching: dict[tuple[Statement, ...], tuple[Probe, Call] | None] = {}
        self.findings = ProbeNotes(backend, program.notes)

    def with_other_bits(self, found: _Found) -> _Found:
        new = [(function, group) for function, group in found if group.members not in self._matching]
        calls = self._kernels.trials([(group.rendered, _signature(function, group)) for function, group in new])
        for (function, group), call in zip(new, calls, strict=True):
            sides = (group.kernel.inputs, group.results)
            probe = Probe.of(
                group.statements,
                *sides,
                function.layouts,
                self._program.namespace,
                self._backend.device,
                function.sizes.probed,
            )
            is_right = self.findings.has_atens_bits(_title(function, group), probe, call)
            self._matching[group.members] = (probe, call) if is_right and not isinstance(call, Unbuilt) else None
        return [(function, group) for function, group in found if not self._matching[group.members]]

    def worthwhile(self, found: _Found) -> _Found:
        self.with_other_bits(found)
        return [
            (function, group)
            for function, group in found
            if (trial := self._matching[group.members]) and self.findings.is_worthwhile(_title(function, group), *trial)
        ]


def _title(function: Function, group: Group) -> str:
    return f"{_kernel_name(group.ops)} for {group.results[0]} in {function.node.name}"


def _signature(function: Function, group: Group) -> str:
    return function_signature(function, group.kernel.inputs, group.results)


def _call_kernels(function: Function, grouper: Grouper, groups: list[Group], kernels: Kernels) -> None:
    calls: dict[Statement, Statement] = {}
    absorbed = {view for group in groups for result in group.results for view in grouper.views_to(result)}
    # A result that is a view is all that remains of its tensor, so other kernels take it in that tensor's place.
    renamed = {
        output: result for each in groups for output, result in zip(each.kernel.outputs, each.results, strict=True)
    }
    for group in groups:
        inputs = [renamed.get(name, name) for name in group.kernel.inputs]
        layouts = function_signature(function, inputs, group.results)
        name = kernels.bind(_kernel_name(group.ops), group.rendered, layouts)
        comment = ", ".join(str(function.layouts[result]) for result in group.results)
        arguments = ", ".join([*inputs, *function.sizes.names])
        calls[group.members[-1]] = Statement(f"{', '.join(group.results)} = {name}({arguments})", comment)
    ordered = grouper.dependencies.ordered(group.members for group in groups)
    function.statements = [calls.get(statement, statement) for statement in ordered if statement not in absorbed]
    function.drop_dead_code()


def _kernel_name(ops: Iterable[str]) -> str:
    words = [op.strip("_").removeprefix("fused_").removeprefix("native_") for op in dict.fromkeys(ops)]
    return "_".join(["fused", *words[:4]])
