"""A sweep's folder: `points.jsonl`, which it resumes from, and the table and the plot that are made from that."""

import csv
import itertools
import json
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from flatstep.errors import FlatstepError
from flatten.store.json_lines import JsonLines

FORMAT = 1


class Method(BaseModel):
    """All that a point's figures depend on besides its settings and the machine."""

    target: str
    mode: str
    warmup: int
    steps: int
    max_memory: int | None


class Point(BaseModel):
    """Times are medians of the steps, each on its slowest rank."""

    format: int = FORMAT
    settings: dict[str, Any]
    status: Literal["ok", "oom", "error"]
    reason: str | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    step_time_ms: float | None = None
    throughput: float | None = None
    """A second, over all ranks."""
    unit: Literal["tokens", "samples"] | None = None
    mfu: float | None = None
    peak_memory_bytes: int | None = None
    """On the worst rank."""
    device: str | None = None
    method: Method


def folder_name(name: str, method: Method, points: list[dict[str, Any]]) -> str:
    """The same command finds the same folder."""
    question = json.dumps([method.model_dump(), sorted(json.dumps(_stated(point)) for point in points)])
    return f"{method.target}-{name}-{sha256(question.encode()).hexdigest()[:8]}"


def _stated(settings: dict[str, Any]) -> dict[str, Any]:
    """What a point is known by. Stored sweeps leave `sizes` out unless it is set."""
    return {key: value for key, value in settings.items() if key != "sizes" or value}


def best(points: list[Point]) -> Point | None:
    return max(
        (point for point in points if point.status == "ok"), key=lambda point: point.throughput or 0, default=None
    )


def spelt(value: Any) -> str:
    """A setting as `--grid` takes it."""
    if isinstance(value, list):
        return ("x" if value and isinstance(value[0], int) else "+").join(map(str, value)) or "none"
    return "-" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def label(point: Point, keys: list[str]) -> str:
    return " ".join(f"{key}={spelt(point.settings[key])}" for key in keys if point.settings[key] is not None)


class Results:
    """The files in a sweep's folder."""

    def __init__(self, folder: Path) -> None:
        self.lines, self.table, self.plot = folder / "points.jsonl", folder / "points.csv", folder / "plot.png"
        self.points: list[Point] = []
        self._file = JsonLines(self.lines)

    def set_aside(self) -> None:
        """Keep the measurements under another name, and begin anew."""
        names = (self.lines.with_name(f"points.{number}.jsonl") for number in itertools.count(1))
        if self.lines.exists():
            self.lines.rename(next(name for name in names if not name.exists()))

    def read(self) -> None:
        for number, line in enumerate(self._file.read() if self.lines.exists() else [], 1):
            try:
                if (version := json.loads(line)["format"]) != FORMAT:
                    raise FlatstepError(f"{self.lines} has format {version}; this flatstep reads {FORMAT}.")
                self.points.append(Point.model_validate_json(line))
            except (ValueError, KeyError, TypeError):
                raise FlatstepError(
                    f"{self.lines}, line {number}, is not a point. --restart sets the file aside."
                ) from None

    def find(self, settings: dict[str, Any], method: Method) -> Point | None:
        wanted = _stated(settings), method
        return next((each for each in reversed(self.points) if (_stated(each.settings), each.method) == wanted), None)

    def append(self, point: Point) -> None:
        self._file.append(point.model_dump_json())
        self.points.append(point)

    def write_table(self, points: list[Point], keys: list[str]) -> None:
        fields = [name for name in Point.model_fields if name not in ("settings", "method")]
        with self.table.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the byte order mark
            writer = csv.writer(file)
            writer.writerow([*keys, *fields])
            for point in points:
                settings = (point.settings[key] for key in keys)
                cells = [*(spelt(each) if isinstance(each, list) else each for each in settings)]
                writer.writerow(map(_as_text, [*cells, *(getattr(point, name) for name in fields)]))


def _as_text(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(cell, str) and (cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in ("\t", "\r", "\n"))
    return f"'{cell}" if is_formula else cell
