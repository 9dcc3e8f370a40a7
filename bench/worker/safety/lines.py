"""Name the lines of a rank file, and of the kernel sources in it."""

import sys
from pathlib import Path
from types import FrameType


class Lines:
    """The lines of one rank file."""

    def __init__(self, file: Path) -> None:
        self.file, self._text = file, file.read_text("utf-8")
        self._lines = self._text.split("\n")

    def running(self, frame: FrameType | None = None) -> int:
        """The innermost line of the file that led to `frame`, or by default to this call. 0 if there is none."""
        frame, name = frame or sys._getframe(), str(self.file)
        while frame and frame.f_code.co_filename != name:
            frame = frame.f_back
        return frame.f_lineno if frame else 0

    def quote(self, line: int) -> str:
        return f"{self.file.name}, line {line}: {self._lines[line - 1].strip()[:120]}"

    def quote_source(self, source: str, line: int) -> str:
        """The same for a line of a kernel's `source`, which the file may hold as it is or have put together."""
        if (start := self._text.find(source)) >= 0:
            return self.quote(self._text.count("\n", 0, start) + line)
        code = source.split("\n")[line - 1].strip()
        same = [number for number, each in enumerate(self._lines, 1) if each.strip() == code]
        return self.quote(same[0]) if len(same) == 1 else f"line {line} of the kernels' source: {code[:120]}"
