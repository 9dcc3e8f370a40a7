"""Make a command's flags from the model that checks them, so that each is declared once."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel

FIRST = "Start here"
"""The panel of the flags that a newcomer needs."""


def flag(text: str, panel: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, show_default=False, metavar=metavar)


def flags_of(model: type[BaseModel], panel: str, names: str = "", first: Collection[str] = ()) -> dict[str, Any]:
    """For `grouped`: the fields of these `names`, or else all. The help is a field's docstring, with its default."""
    parsed = {name for each in model.__pydantic_decorators__.field_validators.values() for name in each.info.fields}
    table: dict[str, Any] = {}
    for name in names.split() or model.model_fields:
        field, leaves = model.model_fields[name], list(_leaves(model.model_fields[name].annotation))
        kind: Any = next((each for each in (Path, int, float) if each in leaves), str)
        if name in parsed and kind is not Path:  # the model reads it from a text
            kind = str
        text = " ".join(str(field.description).replace("`", "").split())
        text += " May be repeated." if ... in leaves else ""
        text += f" Default: {field.default}." if isinstance(field.default, int | float | str) else ""
        choices = [each for each in leaves if isinstance(each, str)]
        option = flag(
            text, FIRST if name in first else panel, metavar="|".join(choices) if 0 < len(choices) < 4 else None
        )
        table[name] = Annotated[(list[kind] if ... in leaves else kind) | None, option]
    return table


def _leaves(annotation: Any) -> Iterator[Any]:
    """The types in it, the texts of a `Literal`, and an ellipsis if it takes any number of values."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif members := get_args(annotation):
        for member in members:
            yield from _leaves(member)
    else:
        yield annotation
