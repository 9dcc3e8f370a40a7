"""The model as it is inside its own `forward`: without `attach`, and without what a script has put around that."""

import copyreg
import io
import marshal
import pkgutil
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, BinaryIO

import cloudpickle
import torch
from torch import nn
from torch.nn.attention import SDPBackend
from torch.nn.utils import parametrize

from flatstep.errors import FlatstepError
from flatstep.training.attaching.forwarding import INNER, entrance_behind, reduced_to_what_it_covers, uncovered
from flatstep.training.runtime import hooks
from flatstep.training.runtime.assumptions import is_installed
from flatstep.training.runtime.compiled_regions import is_compiled, options_of
from flatstep.workloads import saved_meshes, sharding
from flatstep.workloads.ambience import Entry, ambience_of
from flatstep.workloads.functions import with_inner
from flatstep.workloads.source_lines import line_that_sets

_HOOKS = tuple(f"_{kind}" for kind in hooks.OF_MODULES)
_AROUND = ("forward", "_original_forward", "_compiled_call_impl")


def is_fsdp_unit(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def save(value: object, file: BinaryIO, groups: Mapping[str, Any]) -> None:
    """Classes and functions that workers could not import, such as the script's own, are saved whole.

    `groups` are the process groups that stand for the target's axes.
    """
    try:
        with saved_meshes.on_axes(groups):
            torch.save(value, file, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler))
    except RuntimeError as error:  # after a write has failed, torch fails to end the archive, and tells only of that
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def save_model(model: nn.Module, file: BinaryIO, groups: Mapping[str, Any]) -> None:
    for name in (name for name, module in model.named_modules() if name and is_fsdp_unit(module)):
        raise FlatstepError(f"fully_shard gathers the weights of its {name} in the midst of its call")
    for name, param in model.named_parameters():
        if type(param) is not nn.Parameter and not sharding.is_sharded(param):
            raise FlatstepError(f"{name} is a {type(param).__name__}, and not a plain parameter")
    with _bare(model), saved_meshes.on_axes(groups):
        try:
            save(model, file, groups)
        except OSError:
            raise
        except Exception as error:
            raise FlatstepError(_culprit(model) or str(error)) from None


def ambience_to_save(model: nn.Module, groups: Mapping[str, Any]) -> list[Entry]:
    """Without what cannot be saved, since the model may not need that."""

    def can_be_saved(entry: Entry) -> bool:
        with suppress(Exception), saved_meshes.on_axes(groups):
            _WithoutWeights(io.BytesIO()).dump(entry)
            return True
        return False

    return list(filter(can_be_saved, ambience_of(model, lambda file: not is_installed(file), is_compiled)))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._library_names: dict[int, str] = {}

    def reducer_override(self, value: Any) -> Any:
        """These refuse to be pickled only because plain pickle could not find their code again."""
        if isinstance(value, FunctionType) and entrance_behind(value):  # a wrapper holds it
            return reduced_to_what_it_covers(value)
        if is_compiled(value) and not _can_be_imported(value):
            return partial(torch.compile, **options_of(value)), (value._torchdynamo_orig_callable,)
        if isinstance(value, FunctionType) and value.__qualname__.startswith("_TorchDynamoContext.__call__."):
            return type(None), ()  # `functools.wraps` has copied it from a compiled function
        if isinstance(value, FunctionType) and is_installed(value.__code__.co_filename):
            # A library's closure is saved whole, and must go on sharing the library's own objects, not copies.
            own = value.__globals__
            names = (name for code in with_inner(value.__code__) for name in code.co_names)
            for name in (name for name in names if name in own and not callable(own[name])):
                self._library_names[id(own[name])] = f"{own['__name__']}:{name}"
        if id(value) in self._library_names and not isinstance(value, ModuleType):
            return pkgutil.resolve_name, (self._library_names[id(value)],)
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which tells whose code it is
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, SDPBackend):
            return pkgutil.resolve_name, (f"torch.nn.attention:SDPBackend.{value.name}",)
        is_parametrized = isinstance(value, nn.Module) and parametrize.is_parametrized(value)
        if is_parametrized or type(value).__name__ == "ConvertOutputsToFp32":
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return saved_meshes.reduced(value) or super().reducer_override(value)


def _can_be_imported(function: FunctionType) -> bool:
    module = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    return getattr(module, function.__qualname__, None) is function


@contextmanager
def _bare(model: nn.Module) -> Iterator[None]:
    own, kind = vars(model), type(model)
    whole = [(vars(module), dict(vars(module))) for module in model.modules()]
    inner = {"forward": own[INNER]} if INNER in own else {}
    try:
        for table, before in whole:
            table.clear()
            table.update(uncovered(before))
        for name in [name for name in own if name in _AROUND or name.startswith("__composable_api")]:
            del own[name]
        own |= inner | {name: OrderedDict() for name in own if name.startswith(_HOOKS)}
        for table, _ in whole:  # these play no part in a step, and fully_shard's hold its process groups
            table |= {name: OrderedDict() for name in table if "state_dict" in name and name.endswith("_hooks")}
        if is_fsdp_unit(model):  # fully_shard has made a subclass of its own mixin and the model's class
            model.__class__ = kind.__bases__[-1]
        yield
    finally:
        for table, before in whole:
            table.clear()
            table.update(before)
        if type(model) is not kind:
            model.__class__ = kind


class _WithoutWeights(_Pickler):
    def persistent_id(self, value: object) -> int | None:
        return 0 if isinstance(value, torch.Tensor | nn.Module) else None


def _culprit(model: nn.Module) -> str | None:
    for path, module in model.named_modules(prefix="model"):
        for name, value in vars(module).items():
            try:
                _WithoutWeights(io.BytesIO()).dump(value)
            except Exception as error:
                line = line_that_sets(module, name)
                return f"{path}.{name}{f', which is set in {line},' if line else ''} cannot be saved ({error})"
    return None
