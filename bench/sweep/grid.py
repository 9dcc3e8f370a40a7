"""Read a grid, and turn it into workloads. All of it is checked before anything starts."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

from flatstep.errors import FlatstepError, did_you_mean
from flatstep.files.model_names import locate_model
from flatstep.files.settings import Settings, parse_toml, spell_key
from flatstep.files.stored import StoredWorkload

MOST_POINTS = 256

Grid = dict[str, list[Any]]


def read_grid(given: list[str], most_points: int) -> Grid:
    """Each item is `key=a,b,c`, or a TOML file of `key = [a, b, c]`, at the top or under `[grid]`."""
    grid: Grid = {}
    for item in given:
        for typed, values in _read(item).items():
            key = spell_key(typed)
            if key not in Settings.model_fields:
                known = ", ".join(Settings.model_fields)
                raise FlatstepError(
                    f"Unknown grid key {typed!r}.{did_you_mean(key, Settings.model_fields)} There are {known}."
                )
            if key in grid or values == []:
                raise FlatstepError(f"The grid gives {key} {'twice' if key in grid else 'no value'}.")
            grid[key] = values if isinstance(values, list) else [values]
    if not grid:
        raise FlatstepError("Give a grid, such as --grid batch_size=1,2,4 or --grid grid.toml.")
    if (count := math.prod(map(len, grid.values()))) > most_points:
        raise FlatstepError(f"The grid has {count:,} points, and the most is {most_points}. --max-points raises that.")
    return grid


def workloads(grid: Grid, target: str, root: Path, flags: dict[str, Any]) -> list[StoredWorkload]:
    """One for each point that differs from those before it."""
    if both := grid.keys() & flags.keys():
        raise FlatstepError(f"{', '.join(sorted(both))} is both a flag and a key of the grid.")
    found: dict[Settings, StoredWorkload] = {}
    for values in itertools.product(*grid.values()):
        point = flags | dict(zip(grid, values, strict=True))
        if "ac_save" in point and str(point.setdefault("ac", "selective")).lower() != "selective":
            del point["ac_save"]
        stored = StoredWorkload.select(target, root=root, **point)
        found.setdefault(stored.settings, stored)
    for model in {settings.model for settings in found}:
        locate_model(model, stored.root, stored.target)
    return list(found.values())


def _read(item: str) -> dict[str, Any]:
    key, is_pair, values = item.partition("=")
    if is_pair and not item.lower().endswith(".toml"):
        return {key: [_value(spell_key(key), word.strip()) for word in values.split(",") if word.strip()]}
    if not Path(item).is_file():
        raise FlatstepError(f"--grid takes key=value,value or a TOML file, and there is no file {item}.")
    table = parse_toml(Path(item)).unwrap()
    nested: dict[str, Any] = next(
        (table.pop(key) for key in list(table) if spell_key(key) == "grid" and isinstance(table[key], dict)), {}
    )
    if (version := table.pop("format", 1)) != 1:
        raise FlatstepError(f"{item} has format {version!r}; this flatstep reads format 1.")
    return table | nested


def _value(key: str, word: str) -> Any:
    if key == "ac_save":
        return [] if word.lower() == "none" else word.split("+")
    return int(word) if re.fullmatch(r"-?\d+", word) else word
