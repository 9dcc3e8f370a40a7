"""A workload from the user's own `file.py:function`."""

import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

from flatstep.errors import FlatstepError, did_you_mean
from flatstep.workloads.workload import Workload


def file_workload(path: Path, function_name: str, sizes: dict[str, int]) -> Workload:
    """Call the function, passing the `sizes` that were set (seq_len, batch_size) as keywords."""
    module = _import_once(path.resolve(), function_name)
    function = getattr(module, function_name, None)
    if not callable(function):
        hint = did_you_mean(function_name, (name for name, item in vars(module).items() if callable(item)))
        raise FlatstepError(f"{path} has no function {function_name}.{hint}")
    try:
        inspect.signature(function).bind(**sizes)
    except TypeError as error:
        raise FlatstepError(
            f"Cannot call {path.name}:{function_name}: {error}. "
            "It is passed seq_len and batch_size as keywords where they are set, and nothing else."
        ) from None
    workload = function(**sizes)
    if not isinstance(workload, Workload):
        raise FlatstepError(
            f"{path.name}:{function_name} must return a flatten.Workload, not a {type(workload).__name__}."
        )
    if not (isinstance(workload.model, nn.Module) and callable(workload.batch) and callable(workload.loss)):
        raise FlatstepError("A Workload takes an nn.Module and two functions: batch and loss.")
    return workload


def _import_once(path: Path, function_name: str) -> ModuleType:
    """A second import would make new classes and new globals, which the script's own model does not use."""
    name = f"flatstep_workload_{path.stem}"
    for key, module in list(sys.modules.items()):
        members = vars(module) if isinstance(module, ModuleType) and key != name else {}
        file = Path(members.get("__file__") or "") if function_name in members else Path()
        # By content, since the script may import the file from another checkout.
        if file.name == path.name and file.is_file() and file.read_bytes() == path.read_bytes():
            return module
    if getattr(sys.modules.get(name), "__file__", None) != str(path):
        sys.path.append(str(path.parent))  # for the file's own imports
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
