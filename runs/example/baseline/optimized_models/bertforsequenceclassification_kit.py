"""Build C++ source into a library, and call its kernels on tensors.

A copy of this file lies beside the rank files, so it imports only torch and the standard library.
The source may start with `#include "kit.h"`, which is the header of the same name as this file.

    library = Library('extern "C" void twice(const float* x, float* y) { ... }')
    twice = library.kernel("twice", "f32[4, 8] strides [1, 4] -> f32[4, 8]")
    y = twice(x)

A signature may use named sizes. They are then arguments, of the Python function and of the C++ one alike:

    twice = library.kernel("twice", "f32[B, T, 8], B, T -> f32[B * T, 8]")
"""

import ctypes
import fcntl
import functools
import hashlib
import math
import os
import platform
import re
import resource
import shlex
import shutil
import subprocess
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

# These flags must change no result: no contraction to FMA, no reassociation, no flush to zero.
FLAGS = "-std=c++17 -O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -shared -fPIC"
if platform.machine() == "x86_64":
    FLAGS += " -mprefer-vector-width=512"
if os.environ.get("ATEN_CPU_CAPABILITY") == "avx2":  # vectors must be as wide as ATen's
    FLAGS += " -mno-avx512f"
INCLUDE = '#include "kit.h"'

Layout = tuple[Any, tuple[Any, ...], tuple[Any, ...]]
"""A dtype, a shape and strides. A number that follows from named sizes is the text of its formula."""
_NUMBERS = r"\[((?:[A-Z]\w*+|[\d, ()*+-])*)\]"
_LAYOUT = re.compile(rf"\s*(?:(\w+){_NUMBERS}(?: strides {_NUMBERS})?|([A-Z]\w*))\s*(?:,|$)")
SMALLEST_KEPT = 128 << 10
"""In bytes. From this size on, malloc may ask the system for new pages in each step."""
_DTYPES = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


def find_compiler() -> list[str] | None:
    """The command in CXX, or the first usual compiler on PATH."""
    for command in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        if shutil.which(shlex.split(command)[0]):
            return shlex.split(command)
    return None


@functools.cache
def cpu_info(*keys: str) -> str:
    """The first processor's value for the first of `keys` that the system reports."""
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() in keys:
            return value.strip()
    return platform.machine()


def with_header(source: str) -> str:
    if INCLUDE not in source:
        return source
    above, _, below = source.partition(INCLUDE)
    header, line = Path(__file__).with_suffix(".h").read_text("utf-8"), above.count("\n") + 1
    return f'{above}#line 1 "kit.h"\n{header}\n#line {line} "source"\n{below}'


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flatstep")


def cached(key: list[str], suffix: str, make: Callable[[Path], None]) -> Path:
    """The file that `make` writes. Of several ranks that ask at once, one makes it and the rest wait.

    A file that a crash has cut short would kill the process that loads it, so each has its checksum beside it.
    """
    cache = cache_folder()
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = cache / (hashlib.sha256("\0".join(key).encode()).hexdigest()[:32] + suffix)
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        checksum = file.with_suffix(".sum")
        if not (file.exists() and checksum.exists() and checksum.read_bytes() == _digest(file)):
            make(partial := file.with_suffix(".partial"))
            checksum.write_bytes(_digest(partial))
            partial.replace(file)
    return file


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def build(source: str) -> Path:
    """The shared library for `source`."""
    source, compiler = with_header(source), find_compiler()

    def make(path: Path) -> None:
        if compiler is None:
            raise RuntimeError("This rank file has C++ kernels and there is no compiler. Set CXX.")
        command = [*compiler, *FLAGS.split(), "-x", "c++", "-", "-o", str(path)]
        result = subprocess.run(command, input=source, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"The C++ compiler failed:\n{result.stderr[:4000]}")

    # -march=native ties a binary to this CPU, and machines may share the cache.
    return cached([source, shlex.join(compiler or []), FLAGS, cpu_info("flags", "Features")], ".so", make)


def parse_layouts(text: str) -> list[Layout]:
    """`f32[4, 8], i64[2, 3] strides [1, 2]` as each tensor's dtype, shape and strides."""
    return [each for each in parse_arguments(text) if not isinstance(each, str)]


def parse_arguments(text: str) -> list[Layout | str]:
    """The same, with the name of each size that stands among the tensors."""
    import torch

    if _LAYOUT.sub("", text).strip():
        raise ValueError(f"Write layouts as in 'f32[4, 8], i64[2, 3] strides [1, 2]', not {text!r}")
    arguments: list[Layout | str] = []
    for kind, *numbers, size in _LAYOUT.findall(text):
        if size:
            arguments.append(size)
            continue
        dtype = getattr(torch, re.sub(r"^(b?f|i|u)(?=\d)", lambda short: _DTYPES[short[0]], kind))
        shape, strides = (tuple(_number(x) for x in each.split(",") if x.strip()) for each in numbers)
        later = (" * ".join(f"({n or 1})" for n in (1, *shape[dim + 1 :])) for dim in range(len(shape)))
        arguments.append((dtype, shape, strides or tuple(map(_number, later))))
    return arguments


def _number(formula: str) -> int | str:
    return formula.strip() if re.search("[A-Z]", formula) else eval(formula)


def _tuple_text(numbers: tuple[Any, ...]) -> str:
    return f"({''.join(f'{number}, ' for number in numbers)})"


def checked_call(
    name: str,
    signature: str,
    device_type: str,
    function: Callable[..., None],
    alignment: tuple[int, Callable[[Any], Any]] | None = None,
) -> Callable[..., Any]:
    """Wrap a function of pointers. `alignment` is a number of bytes, and what to do with an input that lacks it."""
    import torch

    takes, _, gives = signature.partition("->")
    arguments, outputs = parse_arguments(takes), parse_layouts(gives)
    parameters = [each if isinstance(each, str) else f"x{n}" for n, each in enumerate(arguments)]
    inputs = {x: each for x, each in zip(parameters, arguments, strict=True) if not isinstance(each, str)}
    has_sizes = len(inputs) < len(arguments)

    def refuse(*tensors: tuple[Any, Layout]) -> None:
        for number, (x, (dtype, shape, strides)) in enumerate(tensors):
            found = (x.dtype, tuple(x.shape), x.stride())
            if has_sizes and found[1] == shape:  # where a size is 1, its stride does not matter
                strides = tuple(
                    ours if n > 1 else theirs for n, ours, theirs in zip(shape, strides, found[2], strict=True)
                )
            if found != (layout := (dtype, shape, strides)) or x.device.type != device_type:
                raise ValueError(f"Input {number} of {name} is {found} on {x.device}, not {layout} on {device_type}")

    # Written out for this kernel: on small tensors, loops over the arguments cost more than the kernel.
    texts = {x: (dtype, *map(_tuple_text, numbers)) for x, (dtype, *numbers) in inputs.items()}
    checks = [
        f"{x}.stride() == {strides} and {x}.shape == {shape} and {x}.dtype is {dtype} and {x}.is_{device_type}"
        for x, (dtype, shape, strides) in texts.items()
    ]
    given = ", ".join(f"({x}, ({', '.join(map(str, layout))}))" for x, layout in texts.items())
    lines = [f"def call({', '.join(parameters)}):", f"if not ({' and '.join(checks) or True}): refuse({given})"]
    scope: dict[str, Any] = {"torch": torch, "function": function, "refuse": refuse, "empty": torch.empty_strided}
    scope["device"] = torch.device(device_type)
    if alignment:
        lines += [f"if {x}.data_ptr() % {alignment[0]}: {x} = aligned({x})" for x in inputs]
        scope["aligned"] = alignment[1]
    ys = [f"y{n}" for n in range(len(outputs))]
    for y, (dtype, shape, strides) in zip(ys, outputs, strict=True):
        lines.append(f"{y} = empty({_tuple_text(shape)}, {_tuple_text(strides)}, dtype={dtype}, device=device)")
    passed = (f"{each}.data_ptr()" if each in inputs or each in ys else each for each in parameters + ys)
    lines.append(f"pointers = [{', '.join(passed)}]")
    lines.append(f"function(*pointers); return {', '.join(ys)}")
    exec(compile("\n    ".join(lines), f"<kernel {name}>", "exec"), scope)
    call: Callable[..., Any] = scope["call"]
    return call


def count_tensors(signature: str) -> int:
    """A size counts as one too, since a `long` is passed as a pointer is."""
    return sum(len(parse_arguments(side)) for side in signature.split("->"))


class Library:
    """Kernels for this CPU."""

    def __init__(self, source: str) -> None:
        self.cdll = ctypes.CDLL(str(build(source)))
        self._scopes: list[dict[str, Any]] = []
        self._keeps_memory = False

    def kernel(self, name: str, signature: str) -> Callable[..., Any]:
        """Wrap `void name(input pointers..., output pointers...)` as a function of the input tensors.

        `signature` is `input layouts -> output layouts`. The function checks each input's layout, and
        returns new tensors: one, or a tuple of several.
        """
        function = self.cdll[name]
        function.argtypes, function.restype = [ctypes.c_void_p] * count_tensors(signature), None
        call = checked_call(name, signature, "cpu", function)
        self._scopes.append(call.__globals__)
        if self._keeps_memory:
            call.__globals__["empty"] = self.empty
        return call

    def keep_memory(self) -> Callable[[], None]:
        """Have `empty` and the kernels use memory that is kept between steps. Returns a function that frees it."""
        address, size = ctypes.c_void_p, ctypes.c_long
        self._take = ctypes.PYFUNCTYPE(address, size)(("kit_take", self.cdll))
        self._give_back = ctypes.PYFUNCTYPE(None, address, size)(("kit_give_back", self.cdll))
        view_of = ctypes.PYFUNCTYPE(ctypes.py_object, address, size, ctypes.c_int)
        self._view = view_of(("PyMemoryView_FromMemory", ctypes.pythonapi))
        # Under a limit on addresses, the script may need all of them.
        if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY and math.isfinite(SMALLEST_KEPT):
            self.cdll.kit_reserve(size(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")))
        self._keeps_memory = True
        for scope in self._scopes:
            scope["empty"] = self.empty
        return self.cdll.kit_release

    def empty(self, shape: Any, strides: Any, dtype: Any, device: Any = "cpu") -> Any:
        """As `torch.empty_strided`, after `keep_memory`. The storage of a large one cannot be resized."""
        import torch

        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes >= SMALLEST_KEPT:
            nbytes = (1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))) * dtype.itemsize
        if nbytes < SMALLEST_KEPT or not (block := self._take(nbytes)):
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        writable = 0x200
        memory = self._view(block, nbytes, writable)  # the tensor's storage holds on to this
        weakref.finalize(memory, self._give_back, block, nbytes).atexit = False
        return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, strides)

    def bernoulli(self, name: str) -> Callable[[Any, float], Any]:
        """Wrap a kernel that calls the kit's `bernoulli`, as `Tensor.bernoulli_` for contiguous floats.

        Some builds of torch draw in another way, so there this is that method itself.
        """
        import torch

        function = self.cdll[name]
        function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_double], None

        def draw(mask: Any, chance: float, generator: Any = torch.default_generator) -> Any:
            if not (mask.is_contiguous() and mask.dtype is torch.float32 and mask.is_cpu):
                return mask.bernoulli_(chance, generator=generator)
            state = generator.get_state()
            function(state.data_ptr(), mask.data_ptr(), mask.numel(), chance)
            generator.set_state(state)
            return mask

        ours, theirs = torch.Generator(), torch.Generator()
        masks = torch.empty(2, 1000, dtype=torch.float32, device="cpu")
        is_equal = draw(masks[0], 0.5, ours).equal(masks[1].bernoulli_(0.5, generator=theirs))
        return draw if is_equal and ours.get_state().equal(theirs.get_state()) else torch.Tensor.bernoulli_

"""Find the rows of one batch that the loss depends on. The `skip_rows` rewrite writes the calls of this."""

import math
from typing import Any

_HIDING_GAP = 2.0**110  # a key whose bias is this far below another's has a weight of 0, whatever their scores
_LEAST_TERM = 2.0**-100  # all of whose bits a float can hold
_LEAST_SAVING = 0.05  # of the products' work, or the checks would cost as much


class Rows:
    """Named sets of rows. Until `settle` has found them worth it, and in a set that was never named, all are live.

    The other rows get made-up values. Eager's own values there change no result as long as they are finite, and that
    has been proven for weights up to `most_value` and gradients up to `most_gradient`.
    """

    def __init__(self, most_value: float = math.inf, most_gradient: float = math.inf) -> None:
        self._most_value, self._most_gradient, self._is_skipping = most_value, most_gradient, False
        self._live: dict[str, Any] = {}
        self._attentions: list[tuple[str | None, str, Any]] = []
        self._factors: dict[tuple[Any, ...], Any] = {}

    def need(self, name: str, rows: Any) -> None:
        """Add these rows, given as booleans, to the set."""
        self._live[name] = rows.reshape(-1) | self._live.get(name, False)

    def attend(self, queries: str | None, keys: str, shape: list[int], bias: Any, is_causal: bool) -> None:
        """The set `keys` must hold all that the live `queries` see. `shape` is that of the scores, which get `bias`."""
        import torch

        texts, _, *square = shape
        nothing = torch.zeros(1, 1, *square, dtype=torch.float32, device="cpu")
        bias = nothing + bias + (torch.full_like(nothing, -math.inf).triu(1) if is_causal else 0)
        is_hidden = bias <= bias.amax(-1, keepdim=True) - _HIDING_GAP
        self._attentions.append((queries, keys, (~is_hidden.all(1)).expand(texts, *square)))
        self.need(keys, nothing.new_zeros(texts, square[1], dtype=torch.bool))

    def settle(self, work: dict[str, int], checks_zeros: bool = False) -> None:
        """Follow the attentions through any number of layers. `work` has the multiplications for a row of each set.

        On a BLAS that keeps -0, only a file that `checks_zeros` with the last two methods below may skip.
        """
        live, count = self._live, -1
        while count < (count := sum(int(rows.sum()) for rows in live.values())):
            for queries, keys, sees in self._attentions:
                self.need(keys, (sees & live[queries].view(len(sees), -1, 1) if queries else sees).any(1))
        spared = sum(each * int((~live[name]).sum()) for name, each in work.items())
        is_worth_it = spared > _LEAST_SAVING * sum(each * len(live[name]) for name, each in work.items())
        has_sums = min(map(len, live.values())) > 1  # a product of a single term keeps a -0 on any BLAS
        self._is_skipping = is_worth_it and has_sums and (checks_zeros or blas_drops_minus_zero())
        self._attentions.clear()

    def of(self, name: str, shape: list[int], strides: list[int] | None = None) -> Any:
        """1 for each live row, and 0 for the others. `strides` say how the set lies in a shape of another order."""
        import torch

        if (key := (name, *shape, *(strides or ()))) not in self._factors:
            self._factors[key] = factors = torch.ones(shape, dtype=torch.float32, device="cpu")
            if self._is_skipping and (rows := self._live.get(name)) is not None:
                factors.copy_(rows.as_strided(shape, strides) if strides else rows.view(shape))
        return self._factors[key]

    def if_whole(self, output: Any) -> Any:
        """None, if the output may have made-up rows."""
        return None if self._is_skipping else output

    def require_small(self, *tensors: Any) -> None:
        self._require(tensors, self._most_value)

    def require_small_gradients(self, *tensors: Any) -> None:
        self._require(tensors, self._most_gradient)

    def require_no_zeros(self, *outputs: Any) -> None:
        if self._is_skipping and any(each.count_nonzero() < each.numel() for each in outputs):
            raise OverflowError("the sign of a zero might follow the rows that were left out")

    def require_no_underflow(self, *products: tuple[Any, Any, Any]) -> None:
        """Each is a result and its two factors. A zero in it is +0, unless its terms have underflowed."""
        for result, a, b in products if self._is_skipping else ():
            if result.count_nonzero() < result.numel():
                of_a, of_b = (x.abs().masked_fill_(x == 0, math.inf).amin(dim, True) for x, dim in ((a, -1), (b, -2)))
                self.require_no_zeros(result[of_a < _LEAST_TERM / of_b])

    def _require(self, tensors: tuple[Any, ...], most: float) -> None:
        for tensor in tensors if self._is_skipping else ():
            if tensor.numel() and not all(abs(end.item()) <= most for end in tensor.aminmax()):
                raise OverflowError("a row that was left out might not be finite")


def blas_drops_minus_zero() -> bool:
    """Where it does not, a sum that underflows gets its sign from the terms of zero, and so from the dead rows."""
    import torch

    tiny = torch.full((24, 24), 2.0**-100, dtype=torch.float32, device="cpu")
    return not torch.mm(tiny.t(), -tiny).signbit().any()
