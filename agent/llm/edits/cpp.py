"""Find the definitions in a piece of C++ or CUDA C++, with tree-sitter."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import tree_sitter_cpp
from tree_sitter import Language, Node, Parser

# The parser expands no macro and knows no CUDA, so each of these gives way to plain C++ of the same length.
_CUDA_WORDS = {
    r"KERNEL\([^()]*\)": "void",
    r"(?:DEVICE|__global__|__device__|__host__|__forceinline__|__shared__|__constant__)\b": "",
    r"(?:__launch_bounds__|__align__)\([^()]*\)": "",
}
_LOOPS = {r"(?:FOR|UNROLLED|STRIDED)(?=\()": "if"}
_SCOPES = (
    "namespace_definition",
    "linkage_specification",
    "preproc_if",
    "preproc_ifdef",
    "preproc_elif",
    "preproc_else",
)
_MACROS = ("preproc_def", "preproc_function_def")
_TYPES = ("struct_specifier", "class_specifier", "union_specifier", "enum_specifier", "alias_declaration")
_WRAPPERS = ("template_declaration", "linkage_specification")


class Definition(NamedTuple):
    """What stands at the top level, or in a namespace. It includes the comments above it and after it."""

    name: str
    """Empty if it replaces nothing, as an `#include` or a whole namespace."""
    parameters: str
    """Of a function: their types."""
    start: int
    stop: int
    inside: "list[Definition] | None"
    """Of a namespace, an `extern "C" {}` or an `#if`."""


class CppSource:
    """A parsed piece of C++."""

    def __init__(self, code: str) -> None:
        plain = code
        for pattern, word in (_CUDA_WORDS | _LOOPS).items():
            for found in re.finditer(rf"\b{pattern}", plain):
                start, end = found.span()
                if not plain[plain.rfind("\n", 0, start) + 1 :].lstrip().startswith("#"):
                    plain = plain[:start] + word.ljust(end - start) + plain[end:]
        # With one byte for each character, the parser's offsets are those of `code`.
        self._root = Parser(Language(tree_sitter_cpp.language())).parse(plain.encode("ascii", "replace")).root_node
        self._code = code
        self.definitions = list(self._definitions(self._root.children, 0))

    @property
    def is_whole(self) -> bool:
        """Whether its braces match, and it does not end within a definition. Other faults are the compiler's."""
        tops = [node for node in self._root.children if node.type != "comment"]
        tokens = [node.type for top in tops for node in _walk(top) if not (node.children or node.is_missing)]
        is_ended = bool(tops) and (tokens[-1] in ("}", ";") or tops[-1].type.startswith("preproc"))
        return is_ended and tokens.count("{") == tokens.count("}")

    @property
    def defines_a_function(self) -> bool:
        return any(map(_function_of, _walk(self._root)))

    @property
    def is_cuda(self) -> bool:
        inert = [node for node in _walk(self._root) if node.type in ("comment", "string_literal")]
        words = (found.start() for pattern in _CUDA_WORDS for found in re.finditer(rf"\b{pattern}", self._code))
        return any(not any(node.start_byte <= place < node.end_byte for node in inert) for place in words)

    def _definitions(self, nodes: list[Node], start: int) -> Iterator[Definition]:
        for node in nodes:
            if not node.is_named or node.type == "comment":
                continue
            last = node
            while (after := last.next_sibling) and after.type in (";", "comment") and self._follows(last, after):
                last = after
            stop = len(self._code[: last.end_byte].rstrip())
            yield Definition(*_identity(_unwrapped(node)), start, stop, self._inside(node))
            start = stop

    def _follows(self, node: Node, after: Node) -> bool:
        """Whether `after` is on the line on which `node` ends."""
        return "\n" not in self._code[node.end_byte - 1 : after.start_byte]

    def _inside(self, node: Node) -> list[Definition] | None:
        if node.type not in _SCOPES:
            return None
        if body := node.child_by_field_name("body"):
            is_block = body.type == "declaration_list"
            return list(self._definitions(body.children, body.start_byte + 1)) if is_block else None
        heading = 1 if node.type == "preproc_else" else 2  # the directive, and its condition
        return list(self._definitions(node.children[heading:], node.children[heading - 1].end_byte))


def members(definitions: list[Definition]) -> list[Definition]:
    """With what is inside each namespace or other block in that block's place."""
    return [member for each in definitions for member in ([each] if each.inside is None else members(each.inside))]


def _walk(node: Node) -> Iterator[Node]:
    yield node
    for child in node.children:
        yield from _walk(child)


def _text(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def _unwrapped(node: Node) -> Node:
    """Without `template <...>` and `extern "C"`."""
    return _unwrapped(node.named_children[-1]) if node.type in _WRAPPERS else node


def _declarators(node: Node) -> list[Node]:
    """From the outside in, as in `*f(int)`, `f(int)` and `f`."""
    inner = node.named_children[-1] if node.type == "reference_declarator" else node.child_by_field_name("declarator")
    return [inner, *_declarators(inner)] if inner else []


def _function_of(node: Node) -> Node | None:
    """The declarator that has a defined function's parameters."""
    found = [each for each in _declarators(node) if each.type == "function_declarator"]
    return found[-1] if found and node.type == "function_definition" else None


def _identity(node: Node) -> tuple[str, str]:
    """Its name, and its parameters' types."""
    if node.type in (*_MACROS, *_TYPES):
        # An enum with no name goes by its first member.
        name = next((_text(each) for each in _walk(node) if each.type in ("identifier", "type_identifier")), "")
        return f"#{name}" if node.type in _MACROS else name, ""
    declarators = _declarators(node)
    if function := _function_of(node):
        parameters = function.child_by_field_name("parameters")
        return _text(declarators[-1]), ",".join(map(_type_of, parameters.named_children if parameters else []))
    is_prototype = any(each.type == "function_declarator" for each in declarators)
    if is_prototype or node.type in ("preproc_include", "static_assert_declaration"):
        return _text(node).strip(), ""  # known by its text
    return _text(declarators[-1]) if declarators else "", ""


def _type_of(parameter: Node) -> str:
    name = next((each for each in _declarators(parameter) if each.type == "identifier"), None)
    text = _text(parameter)[: name.start_byte - parameter.start_byte] if name else _text(parameter)
    return "".join(text.split())
