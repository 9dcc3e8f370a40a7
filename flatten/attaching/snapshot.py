"""The model as it is inside its own `forward`: without `attach`, and without what a script has put around that."""

import copyreg
import io
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize

from flatten.eager.source_lines import line_that_sets
from flatten.errors import FlatstepError
from flatten.runtime import hooks

ROUTER, INNER = "_flatstep_router", "_flatstep_forward"
"""Attributes of an attached model. It has the second if it had a `forward` of its own before."""
_AROUND = (ROUTER, INNER, "forward", "_original_forward", "_replicate_for_data_parallel", "_compiled_call_impl")


def plain_forward(model: nn.Module) -> Callable[..., Any]:
    return vars(model).get(INNER) or MethodType(type(model).forward, model)


def save(value: object, file: Path) -> None:
    """Classes and functions that workers could not import, such as the script's own, are saved whole."""
    torch.save(value, file, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler))


def save_model(model: nn.Module, file: Path) -> None:
    with _bare(model):
        try:
            save(model, file)
        except Exception as error:
            raise FlatstepError(_culprit(model) or str(error)) from None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Two kinds of objects refuse to be pickled only because plain pickle could not find their code again."""
        is_parametrized = isinstance(value, nn.Module) and parametrize.is_parametrized(value)
        if is_parametrized or type(value).__name__ == "ConvertOutputsToFp32":
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


@contextmanager
def _bare(model: nn.Module) -> Iterator[None]:
    own = vars(model)
    whole = dict(own)
    for name in _AROUND:
        own.pop(name, None)
    own |= {"forward": whole[INNER]} if INNER in whole else {}
    own |= {name: OrderedDict() for name in whole if name.startswith(tuple(f"_{kind}" for kind in hooks.OF_MODULES))}
    try:
        yield
    finally:
        own.clear()
        own.update(whole)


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
