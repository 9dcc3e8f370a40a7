"""Turn each bundle of kernels, matmuls, sums, norms, activations and attention into one C++ function.

Its views become addresses and its temporaries share planned scratch memory. Only what the rest of the
file reads is still a tensor.
"""

import ast
import re
import textwrap
from collections import Counter
from string import Template

from agent.compiler.cpu.buffers import Life, plan_sized_buffers
from agent.compiler.cpu.dropout import large_draws
from agent.compiler.cpu.native_bundles import Bundle, schedule
from agent.compiler.cpu.native_ops import native_code
from agent.compiler.cpu.numerics import C_TYPES
from agent.compiler.cpu.routines.batch_norm import separate_statistics
from agent.compiler.kernels import Kernels, function_signature
from agent.compiler.program import Function, Program, Statement
from agent.compiler.views import Address, find_views

_CPP_WORDS = """alignas alignof asm auto bf16 bitand bitor case catch char compl const constexpr decltype default
delete do double enum explicit export extern false friend goto inline linux long mutable namespace new noexcept
nullptr operator private protected public register scratch short signed sizeof static struct switch template this
throw true typedef typeid typename union unix unsigned using virtual void volatile xor"""


def rewrite(program: Program) -> str:
    kernels = Kernels(program, "cpu")
    for function in program.functions if "void batch_norm(" in kernels.header() else ():
        separate_statistics(function, program.names)
    code = native_code(program, kernels)
    sources, bindings, absorbed = [], {}, Counter[str]()
    for function in program.functions:
        known = {each for each in function.statements if each in code and _has_c_types(function, each)}
        views = find_views(function, program.namespace)
        drivers, statements = [], []
        for each in schedule(function, known, views):
            if isinstance(each, Statement):
                statements.append(each)
            elif len(each.members) == 1 and not function.op(each.members[0]):
                statements += each.members  # already one call
            else:
                drivers.append(_NativeDriver(function, each, views))
                statements.append(drivers[-1].call)
        if not drivers:
            continue
        function.statements = statements
        function.drop_dead_code()
        for driver in drivers:
            absorbed.update(name for member in driver.bundle.members for name in member.reads)
            name = kernels.new_name(f"{function.node.name}_native")
            if driver.connect(name):
                sources.append(driver.source(name, code))
                bindings[name] = (name, driver.signature())
    more = _draw_with_the_kit(program, kernels, sources)
    if not sources:
        return program.source
    uses = Counter(node.id for node in ast.walk(program.tree) if isinstance(node, ast.Name))
    for name in kernels.bound:
        if absorbed[name] and uses[name] == absorbed[name] + 1:
            kernels.unbind(name)
    kernels.add(sources, bindings, more)
    return program.render()


def _draw_with_the_kit(program: Program, kernels: Kernels, sources: list[str]) -> list[str]:
    """Adds the kernel for dropout's masks to `sources` if it is needed, and returns the line that binds it."""
    draws = [each for function in program.functions for each in large_draws(function)]
    if not (draws and "void bernoulli(" in kernels.header()):
        return []
    name = kernels.new_name("draw_mask")
    for draw, mask, chance in draws:
        draw.set_code(f"{draw.target} = {name}({mask}, {chance!r})")
    parameters = "GeneratorState* state, float* mask, long count, double chance"
    sources.append(f'extern "C" void {name}({parameters}) {{\n  bernoulli(*state, mask, count, chance);\n}}')
    return [f'{name} = {kernels.library}.bernoulli("{name}")']


def _has_c_types(function: Function, statement: Statement) -> bool:
    names = (name for name in (*statement.reads, *statement.writes) if name in function.layouts)
    return all(function.layouts[name].dtype in C_TYPES for name in names)


class _NativeDriver:
    def __init__(self, function: Function, bundle: Bundle, views: dict[str, Address]) -> None:
        self._function, self._layouts, self.bundle, self._views = function, function.layouts, bundle, views
        bases = (
            self._address(name).base for member in bundle.members for name in member.reads if name in self._layouts
        )
        self._inputs = [name for name in dict.fromkeys(bases) if name not in bundle.made]
        self._outputs: dict[str, str] = {}  # the name that the file has for each
        self.call = Statement(f"bundle({', '.join(self._inputs)})")

    def connect(self, name: str) -> bool:
        """Make `call` give what the function still reads. False if that is nothing."""
        function, users = self._function, self._function.users()
        for member in self.bundle.members:
            self._outputs |= {made: self._last_view(made, users) for made in member.writes if users.get(made)}
        if not self._outputs:
            function.statements.remove(self.call)
            return False
        arguments = ", ".join([*self._inputs, *function.sizes.names])
        self.call.set_code(f"{', '.join(self._outputs.values())} = {name}({arguments})")
        return True

    def signature(self) -> str:
        return function_signature(self._function, self._inputs, self._outputs.values())

    def source(self, name: str, code: dict[Statement, str]) -> str:
        members = self.bundle.members
        taken = {*_CPP_WORDS.split(), *re.findall(r"(?<![$\w])\w+", " ".join(code[each] for each in members))}
        spelt = {each: self._outputs.get(each, each) for each in (*self._inputs, *self.bundle.made)}
        spelt = {each: f"{text}_" if text in taken else text for each, text in spelt.items()}

        def pointer(each: str) -> str:
            return f"{'const ' if each in self._inputs else ''}{C_TYPES[self._layouts[each].dtype]}* {spelt[each]}"

        def address(each: str) -> str:
            base, offset = self._address(each)
            return f"({spelt[base]} + {offset})" if offset else spelt[base]

        offsets, nbytes, units = plan_sized_buffers(self._temporaries())
        lines = [f"const long {unit} = pieces({size!r}, 16);" for unit, size in units.items()]
        lines += [f"Scratch scratch({nbytes!r});"] if offsets else []
        for member in members:
            for each in filter(offsets.__contains__, member.writes):
                kind = f"<{C_TYPES[self._layouts[each].dtype]}>".replace("<float>", "")
                lines.append(f"{pointer(each)} = scratch.at{kind}({offsets[each]!r});  // {self._layouts[each]}")
            tensors = (each for each in (*member.reads, *member.writes) if each in self._layouts)
            lines += Template(code[member]).substitute({each: address(each) for each in tensors}).split("\n")
        sizes = (f"long {each}" for each in self._function.sizes.names)
        parameters = ", ".join([*map(pointer, self._inputs), *sizes, *map(pointer, self._outputs)])
        head = f'extern "C" void {name}({parameters}) {{'
        return "\n".join([head, textwrap.indent("\n".join(lines), "  "), "}"])

    def _address(self, name: str) -> Address:
        return self._views.get(name, Address(name, 0))

    def _last_view(self, name: str, users: dict[str, list[Statement]]) -> str:
        """If all that reads `name` is a view of the whole of it, the kernel gives that view, and so on."""
        user, *others = users[name]
        view = user.target or ""
        if others or self._views.get(view) != Address(self._address(name).base, 0) or not users[view]:
            return name
        if not (self._layouts[view].is_dense and self._layouts[view].extent == self._layouts[name].extent):
            return name
        self._function.statements.remove(user)
        return self._last_view(view, users)

    def _temporaries(self) -> dict[str, Life]:
        lives: dict[str, Life] = {}
        for step, member in enumerate(self.bundle.members):
            for base in (self._address(name).base for name in member.reads):
                if base in lives:
                    lives[base] = lives[base]._replace(last=step)
            made = (name for name in member.writes if name not in self._outputs)
            lives |= {name: Life(self._layouts[name].nbytes, step, step) for name in made}
        return lives
