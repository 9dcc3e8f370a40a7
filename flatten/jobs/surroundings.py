"""Find the environment variables, files and globals of libraries that an eager step reads."""

import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from unittest import mock

from flatstep.files.manifest import Surroundings
from flatstep.training.runtime.assumptions import is_installed
from flatstep.workloads.parts import PLAIN

_NOT_DATA = ("/proc/", "/sys/", "/dev/")


def find_surroundings(run: Callable[[], object]) -> Surroundings:
    variables, files, is_running = set[str](), set[Path](), True
    globals_of: dict[CodeType, dict[str, Any]] = {}
    get_variable = type(os.environ).__getitem__

    def note_variable(environment: Any, name: str) -> Any:
        variables.add(os.fsdecode(name))
        return get_variable(environment, name)

    def note_file(event: str, arguments: tuple[Any, ...]) -> None:
        if not is_running or event != "open" or isinstance(arguments[0], int):
            return
        if not arguments[2] & os.O_ACCMODE and not _is_quoting_source():
            files.add(Path(os.fsdecode(arguments[0])).absolute())

    def note_call(frame: FrameType, _event: str, _argument: Any) -> None:
        globals_of[frame.f_code] = frame.f_globals

    sys.addaudithook(note_file)  # there is no way to remove one
    with mock.patch.object(type(os.environ), "__getitem__", note_variable):
        sys.setprofile(note_call)
        try:
            run()
        finally:
            sys.setprofile(None)
            is_running = False
    data = (file for file in files if file.is_file() and not str(file).startswith(_NOT_DATA))
    return Surroundings(
        variables=sorted(variables),
        files=sorted(os.path.relpath(file) if file.is_relative_to(Path.cwd()) else str(file) for file in data),
        library_globals=sorted({name for code, own in globals_of.items() for name in _library_globals(code, own)}),
    )


def _is_quoting_source() -> bool:
    """Warnings and stack traces, such as DTensor's, read source files only to show their lines."""
    return any(frame.f_globals is vars(linecache) for frame, _ in traceback.walk_stack(sys._getframe()))


def _library_globals(code: CodeType, own: dict[str, Any]) -> Iterator[str]:
    """Those that `code` names: its own module's, and those of the modules that it has imported."""
    if not _is_part_of_models(own):
        return
    imported = [vars(own[name]) for name in code.co_names if isinstance(own.get(name), ModuleType)]
    for table in filter(_is_part_of_models, (own, *imported)):
        if is_installed(table.get("__file__") or "<built in>"):  # the user's own are guarded by their functions
            for name in filter(table.__contains__, code.co_names):
                if isinstance(table[name], (*PLAIN, FunctionType, BuiltinFunctionType, threading.local)):
                    yield f"{table['__name__']}:{name}"


def _is_part_of_models(table: dict[str, Any]) -> bool:
    """Python itself, flatstep, generated code and the machinery inside torch are not."""
    if not isinstance(name := table.get("__name__"), str):
        return False
    if name.startswith("torch."):
        return name.startswith("torch.nn.") and name != "torch.nn.modules.module"
    is_ours = name.startswith(("flatstep.", "flatten.")) and not name.startswith("flatstep.workloads.models.")
    return not is_ours and (name == "__main__" or name.partition(".")[0] not in sys.stdlib_module_names)
