"""The two ops through which a rank file calls a function that the script has compiled.

Such a function has its compiler's bits, which no ATen ops give. So the file calls the script's own compiled function,
by its name, and then that call's own backward pass.
"""

import ast
import gc
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._subclasses import FakeTensor
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from flatstep.errors import FlatstepError
from flatstep.training.runtime.call_texts import Reader, code_named, live_functions
from flatstep.training.witnessing.scopes import back_in, open_scopes
from flatstep.workloads.casting import casting
from flatstep.workloads.digest import rng_states, set_rng_states
from flatstep.workloads.functions import closure_of
from flatstep.workloads.parts import PLAIN, Parts

T = TypeVar("T")

_model: ContextVar[nn.Module] = ContextVar("model")
_keys_below = torch._C._dispatch_keyset_full_after
_AUTOCAST = _keys_below(DispatchKey.FuncTorchBatched) - _keys_below(DispatchKey.AutocastCPU)
"""Of all devices. One that is not excluded is on, and the function would be compiled anew for that."""
_found = weakref.WeakValueDictionary[str, FunctionType]()


def is_compiled(value: Any) -> bool:
    """Whether it is what `torch.compile` has made of a function."""
    return type(value) is FunctionType and value.__code__.co_name == "compile_wrapper"


def compiled_functions(even_frozen: bool = False) -> list[FunctionType]:
    return list(filter(is_compiled, live_functions(even_frozen)))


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
    values = list(closure_of(plain).values())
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
    """What the function returns, and the leaf that it has got for each input.

    `call` spells the autocast, the arguments and the keywords.
    """
    autocast, *spelt = _parsed(call)
    with ExitStack() as stack, casting(inputs[0].device.type, autocast):
        args, kwargs = (reader := Reader(_model.get, inputs, stack)).read(spelt)
        return _named(name)(*args, **kwargs), reader.leaves


def require_in_program(functions: Mapping[str, Sequence[str]]) -> None:
    """`functions` are those of a manifest. Raises `FlatstepError`."""
    for name, passed in functions.items():
        _named(name)
        for each in passed:
            code_named(each)


def new_tensors(value: Any, leaves: Sequence[Tensor]) -> dict[str, Tensor]:
    """Those among a call's results that it has not just handed on, as a mask does with its function's."""
    return {name: x for name, x in Parts(value).tensors.items() if not any(x is leaf for leaf in leaves)}


@contextmanager
def as_in_eager(first: Tensor) -> Iterator[None]:
    """An op runs below autograd and vmap, and perhaps inside a tracer. `first` is one of its inputs."""
    with ExitStack() as stack:
        stack.enter_context(back_in(open_scopes(first.device), first.device))
        stack.enter_context(torch._C._EnableTorchFunction())  # flex attention turns on a mode of its own
        while (modes := _get_current_function_mode_stack()) and not isinstance(modes[-1], DeviceContext):
            stack.enter_context(_pop_mode_temporarily())
        if isinstance(first, FakeTensor):  # only the layouts of the results are wanted
            stack.enter_context(first.fake_mode)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        stack.enter_context(torch._C._ForceDispatchKeyGuard(included, excluded & _AUTOCAST))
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
    return list(new_tensors(value, leaves).values()), [leaf for leaf in leaves if leaf.requires_grad]


_parsed = cache(ast.literal_eval)


def _named(name: str) -> Callable[..., Any]:
    for even_frozen in (False, True):
        if name not in _found:
            gc.collect()  # a library may have compiled the same function before, in another way
            _found.update({name_of(each): each for each in compiled_functions(even_frozen)})
    if (function := _found.get(name)) is None:
        raise FlatstepError(f"The rank file calls {name}, which this program has not compiled.")
    return function


_library = torch.library.Library("flatstep", "FRAGMENT")
_library.define("compiled(str name, str call, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.nondeterministic_seeded])
_library.define("compiled_backward(str name, str call, Tensor[] inputs, Tensor token, Tensor?[] grads) -> Tensor[]")
for _op, _kernel in (("compiled", _forward), ("compiled_backward", _backward)):
    _library.impl(_op, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flatstep::{_op}", _kernel, lib=_library)
