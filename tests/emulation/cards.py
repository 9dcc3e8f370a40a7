"""What the CUDA tests run on: a real card, the host in its place, or fake tensors."""

from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from unittest import mock
from weakref import WeakKeyDictionary

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from agent.compiler import findings
from agent.compiler.cuda.backend import Cuda
from agent.compiler.probing import Probe
from agent.compiler.program import Program
from agent.rewrites.job import observe_layouts
from bench.worker.waits.watch import WaitWatch
from flatstep.files.layout import Layout
from flatstep.training.runtime.flat_step import import_rank_file
from flatstep.workloads.digest import Digester
from flatten.kit import kit_files
from tests.emulation.graphs import Capture, Graph
from tests.emulation.reference import AtenOfAGpu
from tests.emulation.streams import Deferring, emulated_streams
from tests.emulation.tracing import Fakes


class Card:
    """Rewrites rank files in a folder. Every kernel with ATen's bits is kept, however small its gain."""

    stand_in = None
    """The function of `library.py` that gives the class to use for `CudaLibrary`."""

    def __init__(self, folder):
        self.device = torch.device("cpu") if self.stand_in else torch.device("cuda", 0)
        self.refused = []
        """The rewrites' notes on the kernels that they dropped."""
        self._file = folder / "m_rank0.py"
        for name, data in kit_files("m", "cuda").items():
            if name.endswith(".py") and self.stand_in:
                data += b"\nimport tests.emulation.library as library\n"
                data += f"CudaLibrary = library.{self.stand_in}(globals())\n".encode()
            (folder / name).write_bytes(data)

    @contextmanager
    def in_use(self):
        def matching(probe, kernels, original=Probe.matching):
            return self.matching(original, probe, kernels)

        def first_difference(probe, kernel, original=findings.first_difference):
            with self.running():
                return original(probe, kernel)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(Probe, "matching", matching))
            stack.enter_context(mock.patch.object(findings, "first_difference", first_difference))
            stack.enter_context(mock.patch.object(Cuda, "is_worthwhile", lambda *_: True))
            if self.stand_in:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)  # on ops this small, threads mostly wait for each other
                stack.enter_context(mock.patch("agent.compiler.probing._ENOUGH_RESULTS", 64))  # threads are slow here
                stack.enter_context(mock.patch.object(Cuda, "device", self.device))
                stack.enter_context(emulated_streams())
                stack.enter_context(mock.patch.multiple("torch.cuda", CUDAGraph=Graph, graph=Capture))
            yield self

    def matching(self, original, probe, kernels):
        with self.running():
            return original(probe, kernels)

    @contextmanager
    def running(self):
        # Above autograd, the CPU would take the fused RMSNorm apart.
        with torch._C._AutoDispatchBelowAutograd(), self.mode():
            yield

    def mode(self):
        return nullcontext()

    def with_late_streams(self):
        """In the emulation, side streams within this have the worst timing that their waits allow."""
        return nullcontext()

    def load(self, source):
        return import_rank_file(self._file, source.encode())

    def rewrite(self, source, call, *names):
        """`call` runs a module and returns its results, which must keep their bytes through each rewrite."""
        module, layouts, expected = self.run(source, call)
        for name in names:
            source = self._rewrite(name, source, layouts, module)
            module, layouts, found = self.run(source, call)
            assert found == expected, f"after {name}:\n{source}"
        return source

    def rewritten(self, source, call, name):
        """With no check of the result."""
        module, layouts, _ = self.run(source, call)
        return self._rewrite(name, source, layouts, module)

    def _rewrite(self, name, source, layouts, module):
        program = Program(source, layouts, vars(module), "cuda")
        rewritten = import_module(f"agent.rewrites.{name}").rewrite(program)
        self.refused += program.notes
        return rewritten

    def check_waits(self, source, call):
        """As the gate does. `call` is given the file's `step`. Raises `MissingWait`."""
        self._file.write_text(source)
        step = WaitWatch(self._file, self.device, on_gpu=True).watched(self.load(source).step)
        with self.running(), self.with_late_streams():
            call(step)

    def fuse(self, source, inputs, before=()):
        """Of a file with one function, `f`. No kernel may be refused."""

        def call(module):
            copies = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=self.device) for x in inputs]
            return module.f(*map(torch.Tensor.copy_, copies, inputs)), copies

        fused = self.rewrite(source, call, *before, "fuse_kernels")
        assert not self.refused, "\n".join([*self.refused, fused[fused.index("def f(") :]])
        return fused

    def digest(self, tensor):
        return Digester(0, self.device)(tensor)

    def run(self, source, call):
        module, results = self.load(source), []
        torch.manual_seed(0)
        with self.running(), self.with_late_streams() if "cuda.Stream" in source else nullcontext():
            layouts = observe_layouts(self._file, self.device, lambda: results.append(call(module)))
        return module, layouts, pytree.tree_map_only(torch.Tensor, lambda x: (Layout.of(x), self.digest(x)), results)


class EmulatedCard(Card):
    stand_in = "on_the_host"

    def mode(self):
        return AtenOfAGpu()

    def with_late_streams(self):
        return Deferring()


class FakeCard(Card):
    """For models of any size. Kernels are compiled and never run, so each counts as having ATen's bits."""

    stand_in = "on_fakes"

    def __init__(self, folder):
        super().__init__(folder)
        self.peak_bytes = []
        """Of each run: the most that its tensors took at one time, its inputs included."""

    def load(self, source):
        module = super().load(source)
        module.expect = lambda *_: None  # there is no value to check
        return module

    def matching(self, original, probe, kernels):
        return kernels

    @contextmanager
    def mode(self):
        with (
            mock.patch("agent.rewrites.job.PLAIN_TYPES", (torch.Tensor, FakeTensor)),
            Fakes(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True),
            _Memory() as memory,
        ):
            yield
        self.peak_bytes.append(memory.peak_bytes)

    def digest(self, tensor):
        return None


class _Memory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._storages, self.peak_bytes = WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        for result in pytree.tree_leaves(results):
            if isinstance(result, torch.Tensor) and (storage := result.untyped_storage()) not in self._storages:
                self._storages[storage] = storage.nbytes()
                self.peak_bytes = max(self.peak_bytes, sum(self._storages.values()))
        return results
