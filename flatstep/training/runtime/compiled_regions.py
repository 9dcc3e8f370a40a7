"""The two ops through which a rank file calls a function that the script has compiled.

Such a function has its compiler's bits, which no ATen ops give. So the file calls the script's own compiled function,
by its name, and then that call's own backward pass.
"""

import ast
import gc
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from flatstep.errors import FlatstepError
from flatstep.training.witnessing.scopes import back_in, open_scopes
from flatstep.workloads.casting import casting
from flatstep.workloads.digest import rng_states, set_rng_states
from flatstep.workloads.parts import PLAIN

MARKS = {(False, False): b"fixed", (False, True): b"trained", (True, False): b"frozen", (True, True): b"parameter"}
"""What stands for a tensor in the text of a call, by whether it is a parameter and whether it requires a gradient.

Any other bytes are the path of an object in the model.
"""

T = TypeVar("T")

_model: ContextVar[nn.Module] = ContextVar("model")
_KINDS = {mark: kind for kind, mark in MARKS.items()}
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
    """It has the name of its file, since the same file may be `__main__` in one process and not in another.

    A checksum tells apart the closures of one function, and the ways of compiling it.
    """
    plain = compiled._torchdynamo_orig_callable
    if not (code := getattr(plain, "__code__", None)):
        return str(getattr(plain, "__qualname__", type(plain).__name__))
    name = code.co_qualname.replace("<lambda>", f"<lambda in line {code.co_firstlineno}>")
    values = [cell.cell_contents for cell in plain.__closure__ or () if cell != CellType()]
    with suppress(AttributeError):  # it was not made by `torch.compile`
        values.append(str({key: getattr(x, "__name__", x) for key, x in options_of(compiled).items()}))
    checksum = zlib.crc32(repr([x for x in values if isinstance(x, PLAIN)]).encode())
    return f"{Path(code.co_filename).name}:{name} {checksum:08x}"


def options_of(compiled: Any) -> dict[str, Any]:
    """The keywords with which `torch.compile` would make it again."""
    context = variables_of(compiled)["self"].cell_contents
    backend = context.callback
    while not hasattr(backend, "compiler_name"):
        backend = backend._torchdynamo_orig_backend
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    options = {"fullgraph": context.fullgraph, "dynamic": backend.dynamic}
    if type(backend) is torch._TorchCompileInductorWrapper:
        return options | {"options": backend.config or None}
    is_named = backend.compiler_name in torch.compiler.list_backends(())
    return options | {"backend": backend.compiler_name if is_named else backend.compiler_fn} | dict(backend.kwargs)


def serving(model: nn.Module, function: Callable[..., T], /, *args: Any) -> T:
    """Call a function of a rank file. A compiled function may be passed a part of this model, such as `self`."""
    token = _model.set(model)
    try:
        return function(*args)
    finally:
        _model.reset(token)


def call_for_real(name: str, call: str, inputs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
    """What the function returns, and the leaves of its graph.

    `call` is the autocast, the arguments and the keywords. A module among those takes its parameters from `inputs` too.
    """
    autocast, parts, structure = _parsed(call)
    remaining, leaves = iter(inputs), list[Tensor]()

    def real(part: Any) -> Any:
        if part in _KINDS:
            (is_parameter, is_trained), tensor = _KINDS[part], next(remaining).detach()
            leaves.append(nn.Parameter(tensor, is_trained) if is_parameter else tensor.requires_grad_(is_trained))
            return leaves[-1]
        if not isinstance(part, bytes):
            return part
        found = attrgetter(part.decode())(SimpleNamespace(model=_model.get()))
        if params := {key: nn.Parameter(next(remaining).detach()) for key in trained_parameters(found)}:
            leaves.extend(params.values())
            stack.enter_context(_reparametrize_module(found, params))  # type: ignore[arg-type]
        return found

    with ExitStack() as stack, casting(inputs[0].device.type, autocast):
        args, kwargs = tree_unflatten(list(map(real, parts)), structure)
        return _named(name)(*args, **kwargs), [leaf for leaf in leaves if leaf.requires_grad]


def trained_parameters(value: Any) -> dict[str, Tensor]:
    named = value.named_parameters() if isinstance(value, nn.Module) else ()
    return {name: param for name, param in named if param.requires_grad}


@contextmanager
def as_in_eager(first: Tensor) -> Iterator[None]:
    """An op runs below autograd, and perhaps inside a tracer. `first` is one of its inputs."""
    with ExitStack() as stack:
        stack.enter_context(back_in(open_scopes(first.device), first.device))
        if isinstance(first, FakeTensor):  # only the layouts of the results are wanted
            stack.enter_context(first.fake_mode)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for key in _KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, key), False))
        stack.enter_context(torch.enable_grad())
        yield


def random_states(device: torch.device) -> dict[str, Tensor]:
    with _disable_current_modes():
        return rng_states(device)


@contextmanager
def drawing_from(states: dict[str, Tensor], device: torch.device) -> Iterator[None]:
    """The generators end as they were before."""
    now = random_states(device)
    set_rng_states(states, device)
    try:
        yield
    finally:
        set_rng_states(now, device)


def _forward(name: str, call: str, inputs: list[Tensor]) -> list[Tensor]:
    """The function's tensors, and then a token that holds their graph."""
    with as_in_eager(inputs[0]):
        token, start = torch.empty(0), random_states(inputs[0].device)
        vars(token).update(start=start, graph=(graph := _graph(name, call, inputs)))
        return [*(output.detach() for output in graph[0]), token]


def _backward(name: str, call: str, inputs: list[Tensor], token: Tensor, grads: list[Tensor | None]) -> list[Tensor]:
    """A gradient for each trained input, or an empty mask for none. A second pass computes the call again."""
    with as_in_eager(inputs[0]):
        if not (graph := vars(token).pop("graph", None)):
            with drawing_from(vars(token).get("start", {}), inputs[0].device):
                graph = _graph(name, call, inputs)
        outputs, leaves = graph
        seeded = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]
        found = torch.autograd.grad([x for x, _ in seeded], leaves, [x for _, x in seeded], allow_unused=True)
        return [torch.empty(0, dtype=torch.bool) if grad is None else grad for grad in found]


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
_library.define("compiled(str name, str call, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.nondeterministic_seeded])
_library.define("compiled_backward(str name, str call, Tensor[] inputs, Tensor token, Tensor?[] grads) -> Tensor[]")
for _op, _kernel in (("compiled", _forward), ("compiled_backward", _backward)):
    _library.impl(_op, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flatstep::{_op}", _kernel, lib=_library)
