"""The file's library of C++ or CUDA C++, to which rewrites add their kernels."""

import ast
import runpy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from agent.compiler import NotApplicable
from agent.compiler.backend import Rendered
from agent.compiler.probing import Call
from agent.compiler.program import Function, Program
from flatstep.files.layout import Layout
from flatstep.files.rank_files import kit_beside
from flatten.kit import LIBRARY_CLASSES, library_lines
from flatten.kit.library import INCLUDE, find_compiler


def signature(inputs: Iterable[Layout], outputs: Iterable[Layout], sizes: Iterable[str] = ()) -> str:
    """As `Library.kernel` reads it."""
    takes = [*(layout.exactly() for layout in inputs), *sizes]
    return f"{', '.join(takes)} -> {', '.join(layout.exactly() for layout in outputs)}"


def function_signature(function: Function, inputs: Iterable[str], outputs: Iterable[str]) -> str:
    """Of a kernel that takes and gives these values of the function."""
    layouts = function.layouts
    return signature([layouts[name] for name in inputs], [layouts[name] for name in outputs], function.sizes.names)


def _binding(library: str, symbol: str, layouts: str, *keywords: str) -> str:
    arguments = ", ".join([f'"{symbol}"', f'"{layouts}"', *keywords])
    return f"{library}.kernel({arguments})"


class Unbuilt(NotApplicable):
    """The compiler has refused a library, and the message has its words."""


class Kernels:
    """Finds or makes the library, and builds kernels on trial."""

    def __init__(self, program: Program, device_type: str) -> None:
        if program.device_type != device_type:
            raise NotApplicable(f"its kernels are for {'CPUs' if device_type == 'cpu' else 'CUDA'}")
        if device_type == "cpu" and find_compiler() is None:
            raise NotApplicable("there is no C++ compiler; install one, or name it in CXX")
        self._program, file = program, Path(program.namespace["__file__"])
        self._kit = file.with_name(kit_beside(file.name))
        self._class = LIBRARY_CLASSES[device_type]
        self._symbols: dict[Rendered, str] = {}
        self._new_names: dict[tuple[str, ...], str] = {}
        self._assignments = {
            node.targets[0].id: node
            for node in program.tree.body
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        }
        self._library, self._source = self._find_library()
        self.bound: dict[str, str] = {}
        """The C++ name of each kernel that the file has bound, by its Python name."""
        for name, node in self._assignments.items():
            match node.value:
                case ast.Call(ast.Attribute(ast.Name(self._library), "kernel"), [ast.Constant(str(symbol)), _]):
                    self.bound[name] = symbol

    @cached_property
    def library(self) -> str:
        """The library's name in the file, which has it after `add`."""
        return self._library or self._program.names.new("library")

    def header(self) -> str:
        """The C++ of the kit that lies beside the file."""
        return self._kit.with_suffix(".h").read_text("utf-8")

    def trial(self, sources: Iterable[str]) -> Any:
        """A `Library` of `sources` alone, built with the kit that lies beside the file."""
        kit = runpy.run_path(str(self._kit))
        if self._class not in kit:
            raise NotApplicable(f"{self._kit.name} has no {self._class}; flatten the workload again, with --restart")
        try:
            return kit[self._class]("\n".join([INCLUDE, *sources]))
        except RuntimeError as error:
            raise Unbuilt(" ".join(str(error).split())[:300]) from None

    def trials(self, kernels: Sequence[tuple[Rendered, str]]) -> list[Call | Unbuilt]:
        """Each kernel, built and bound with its signature. One that does not compile costs no other."""
        symbols = {rendered: f"kernel_{number}" for number, (rendered, _) in enumerate(kernels)}
        libraries = self._libraries(list(symbols), symbols) if kernels else {}
        return [
            built
            if isinstance(built := libraries[each], Unbuilt)
            else built.kernel(symbols[each], layouts, **dict(each.launch))
            for each, layouts in kernels
        ]

    def _libraries(self, kernels: list[Rendered], symbols: Mapping[Rendered, str]) -> dict[Rendered, Any]:
        """The library that has each kernel. They are built together, and in halves where that fails."""
        try:
            return dict.fromkeys(kernels, self.trial(each.definition(symbols[each]) for each in kernels))
        except Unbuilt as failure:
            self.trial([])  # if even this fails, the compiler is at fault, and no kernel
            if len(kernels) == 1:
                return {kernels[0]: failure}
        half = len(kernels) // 2
        return self._libraries(kernels[:half], symbols) | self._libraries(kernels[half:], symbols)

    def bind(self, hint: str, rendered: Rendered, layouts: str) -> str:
        """The Python name by which the file will call this kernel, after `finish`."""
        is_new = rendered not in self._symbols
        symbol = self._symbols[rendered] = self._symbols.get(rendered) or self.new_name(hint)
        key = (symbol, layouts, *(f"{word}={value!r}".replace("'", '"') for word, value in rendered.launch))
        self._new_names[key] = self._new_names.get(key) or (symbol if is_new else self.new_name(symbol))
        return self._new_names[key]

    def finish(self) -> None:
        if self._symbols:
            sources = [rendered.definition(symbol) for rendered, symbol in self._symbols.items()]
            self.add(sources, {name: key for key, name in self._new_names.items()})

    def new_name(self, hint: str) -> str:
        """New to the Python and to the C++."""
        name = self._program.names.new(hint)
        return self.new_name(hint) if f" {name}(" in self._program.source else name

    def add(self, sources: Iterable[str], bindings: Mapping[str, tuple[str, ...]], more: Iterable[str] = ()) -> None:
        """`bindings` has the C++ name, the signature and any launch of each new Python name. `more` lines follow."""
        program, library, text = self._program, self.library, "\n\n".join(sources)
        lines = [*(f"{name} = {_binding(library, *arguments)}" for name, arguments in bindings.items()), *more]
        if self._library:
            source, built = self._assignments[self._source], self._assignments[library]
            if text:
                program.replace(source, f"{program.text_of(source)[:-3]}\n{text}\n'''")
            program.replace(built, "\n".join([program.text_of(built), *lines]))
            return
        kit_file = None if self._class in program.namespace else self._kit.name
        lines[:0] = library_lines(program.names.new("KERNELS"), library, text, kit_file, self._class)
        first = next(node for node in program.tree.body if isinstance(node, ast.FunctionDef))
        program.insert_before(first, "\n".join(lines))

    def unbind(self, name: str) -> None:
        self._program.replace(self._assignments[name], "")

    def _find_library(self) -> tuple[str, str]:
        """The names in `library = Library(KERNELS)`, if that is plain text that includes the kit."""
        for name, node in self._assignments.items():
            match node.value:
                case ast.Call(ast.Name(self._class), [ast.Name(source)]) if source in self._assignments:
                    assignment = self._assignments[source]
                    text = self._program.text_of(assignment)
                    if isinstance(assignment.value, ast.Constant) and INCLUDE in text and text.endswith("\n'''"):
                        return name, source
        return "", ""
