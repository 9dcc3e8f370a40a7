"""The two ops through which a rank file calls a function that the script has compiled.

Such a function has its compiler's bits, which no ATen ops give. So the file calls the script's own compiled function,
by its name, and then that call's own backward pass.
"""

import ast
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from flatstep.errors import FlatstepError
from flatstep.training.witnessing.scopes import back_in, open_scopes
from flatstep.workloads.casting import casting

TRAINED, FIXED = b"trained", b"fixed"
"""In the text of a call, these stand for a tensor that requires a gradient, and for one that does not."""

_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_found = weakref.WeakValueDictionary[str, FunctionType]()


def is_compiled(value: Any) -> bool:
    """Whether it is what `torch.compile` has made of a function."""
    return type(value) is FunctionType and value.__code__.co_name == "compile_wrapper"


def compiled_functions() -> list[FunctionType]:
    return [each for each in gc.get_objects() if is_compiled(each)]


def variables_of(compiled: FunctionType) -> dict[str, Any]:
    """Its cells. `fn` has the plain function, and `self` how that is compiled."""
    return dict(zip(compiled.__code__.co_freevars, compiled.__closure__ or (), strict=True))


def name_of(compiled: Any) -> str:
    """It has the name of its file, since the same file may be `__main__` in one process and not in another."""
    plain = compiled._torchdynamo_orig_callable
    if not (code := getattr(plain, "__code__", None)):
        return str(getattr(plain, "__qualname__", type(plain).__name__))
    name = code.co_qualname.replace("<lambda>", f"<lambda in line {code.co_firstlineno}>")
    return f"{Path(code.co_filename).name}:{name}"


def call_for_real(name: str, call: str, inputs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """What the function returns, and the leaves of its graph. `call` is the autocast, the arguments and keywords."""
    autocast, parts, structure = _parsed(call)
    remaining = iter(inputs)
    given = [next(remaining).detach().requires_grad_(x == TRAINED) if isinstance(x, bytes) else x for x in parts]
    args, kwargs = tree_unflatten(given, structure)
    with casting(inputs[0].device.type, autocast):
        return _named(name)(*args, **kwargs), [x for x in given if isinstance(x, Tensor) and x.requires_grad]


@contextmanager
def as_in_eager(device: torch.device) -> Iterator[None]:
    """An op runs below autograd, and perhaps inside a tracer."""
    with ExitStack() as stack:
        stack.enter_context(back_in(open_scopes(device), device))
        for key in _KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, key), False))
        stack.enter_context(torch.enable_grad())
        yield


def _forward(name: str, call: str, inputs: list[Tensor]) -> list[Tensor]:
    """The function's tensors, and then a token that holds their graph."""
    with as_in_eager(inputs[0].device):
        token, graph = torch.empty(0), _graph(name, call, inputs)
        vars(token)["graph"] = graph
        return [*(output.detach() for output in graph[0]), token]


def _backward(name: str, call: str, inputs: list[Tensor], token: Tensor, grads: list[Tensor | None]) -> list[Tensor]:
    """A gradient for each trained input, which is empty if there is none. A second pass computes the call again."""
    with as_in_eager(inputs[0].device):
        outputs, leaves = vars(token).pop("graph", None) or _graph(name, call, inputs)
        seeded = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]
        found = torch.autograd.grad([x for x, _ in seeded], leaves, [x for _, x in seeded], allow_unused=True)
        return [torch.empty(0) if grad is None else grad for grad in found]


def _graph(name: str, call: str, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    value, leaves = call_for_real(name, call, inputs)
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)], leaves


@cache
def _parsed(call: str) -> tuple[str | None, list[Any], Any]:
    autocast, *arguments = ast.literal_eval(call)
    return autocast, *tree_flatten(arguments)


def _named(name: str) -> Callable[..., Any]:
    if name not in _found:
        gc.collect()  # a library may have compiled the same function before, in another way
        _found.update({name_of(each): each for each in compiled_functions()})
    if name not in _found and gc.get_freeze_count():  # torchtitan hides its objects from the collector
        gc.unfreeze()
        gc.collect()
        _found.update({name_of(each): each for each in compiled_functions()})
        gc.freeze()
    if (function := _found.get(name)) is None:
        raise FlatstepError(f"The rank file calls {name}, which this program has not compiled.")
    return function


_library = torch.library.Library("flatstep", "FRAGMENT")
_library.define("compiled(str name, str call, Tensor[] inputs) -> Tensor[]")
_library.define("compiled_backward(str name, str call, Tensor[] inputs, Tensor token, Tensor?[] grads) -> Tensor[]")
_library.impl("compiled", _forward, "CompositeExplicitAutograd")
_library.impl("compiled_backward", _backward, "CompositeExplicitAutograd")
