"""The file's C++ library, to which rewrites add their kernels."""

import ast
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from agent.compiler import NotApplicable
from agent.compiler.program import Program
from flatten.kit import library_lines
from flatten.kit.library import INCLUDE, find_compiler
from flatten.manifest import Layout
from flatten.rank_files import kit_name


def signature(inputs: Iterable[Layout], outputs: Iterable[Layout]) -> str:
    """As `Library.kernel` reads it."""
    return " -> ".join(", ".join(layout.exactly() for layout in side) for side in (inputs, outputs))


class Kernels:
    def __init__(self, program: Program) -> None:
        if program.device_type != "cpu":
            raise NotApplicable("its kernels are for CPUs")
        if find_compiler() is None:
            raise NotApplicable("there is no C++ compiler; install one, or name it in CXX")
        self._program, file = program, Path(program.namespace["__file__"])
        self._kit = file.with_name(kit_name(file.stem.rpartition("_rank")[0]))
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

    def trial(self, sources: Iterable[str]) -> Any:
        """A `Library` of `sources` alone, built with the kit that lies beside the file."""
        try:
            return runpy.run_path(str(self._kit))["Library"]("\n".join([INCLUDE, *sources]))
        except RuntimeError as error:
            raise NotApplicable(str(error).replace("\n", " ")[:300]) from None

    def new_name(self, hint: str) -> str:
        """New to the Python and to the C++."""
        name = self._program.names.new(hint)
        return self.new_name(hint) if f" {name}(" in self._program.source else name

    def add(self, sources: Iterable[str], bindings: Mapping[str, tuple[str, str]]) -> None:
        """`bindings` has the C++ name and the signature of each new Python name."""
        program, text = self._program, "\n\n".join(sources)
        library = self._library or program.names.new("library")
        lines = [f'{name} = {library}.kernel("{symbol}", "{layouts}")' for name, (symbol, layouts) in bindings.items()]
        if self._library:
            source, built = self._assignments[self._source], self._assignments[library]
            program.replace(source, f"{program.text_of(source)[:-3]}\n{text}\n'''")
            program.replace(built, "\n".join([program.text_of(built), *lines]))
            return
        kit_file = None if "Library" in program.namespace else self._kit.name
        lines[:0] = library_lines(program.names.new("KERNELS"), library, text, kit_file)
        first = next(node for node in program.tree.body if isinstance(node, ast.FunctionDef))
        program.insert_before(first, "\n".join(lines))

    def unbind(self, name: str) -> None:
        self._program.replace(self._assignments[name], "")

    def _find_library(self) -> tuple[str, str]:
        """The names in `library = Library(KERNELS)`, if that is plain text that includes the kit."""
        for name, node in self._assignments.items():
            match node.value:
                case ast.Call(ast.Name("Library"), [ast.Name(source)]) if source in self._assignments:
                    assignment = self._assignments[source]
                    text = self._program.text_of(assignment)
                    if isinstance(assignment.value, ast.Constant) and INCLUDE in text and text.endswith("\n'''"):
                        return name, source
        return "", ""
