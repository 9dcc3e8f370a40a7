import shutil
import signal
from importlib import import_module

import pytest
import torch

from agent.compiler.program import Program
from agent.rewrites.job import observe_layouts
from bench.gate import open_gate
from bench.options import GateOptions
from flatstep.training.runtime.flat_step import import_rank_file
from flatstep.workloads.digest import Digester
from flatten.kit import kit_files
from tests.agent.scripted_gate import judging_by_script
from tests.candidates import slow_down
from tests.commands import workload


@pytest.fixture(scope="session")
def template(open_flattened, tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    with open_flattened("cpu", root, model=workload("stack"), name="stack") as session:
        slow_down(session)
    return root


@pytest.fixture
def root(template, tmp_path):
    """A repository whose incumbent sleeps."""
    return shutil.copytree(template, tmp_path / "my prójekt")


@pytest.fixture(scope="session")
def real_gate(open_session, template):
    with open_session("cpu", template) as session:
        return open_gate(session, GateOptions(promote_runs=1))


@pytest.fixture
def scripted_gate(real_gate, warm):
    """Gives each `Optimizer` on `root` a `ScriptedGate`."""
    with judging_by_script(real_gate):
        yield


@pytest.fixture
def interruptible():
    """Lets a test press Ctrl-C, which a background job inherits as ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def rewrite(tmp_path):
    """Applies rewrites to a file with one function, `f`, and checks that its results keep their bytes."""
    for name, data in kit_files("m").items():
        (tmp_path / name).write_bytes(data)
    file, digest = tmp_path / "m_rank0.py", Digester(0, torch.device("cpu"))

    def results(source, inputs):
        module = import_rank_file(file, source.encode())
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x) for x in inputs]
        outputs = []
        layouts = observe_layouts(file, torch.device("cpu"), lambda: outputs.extend(module.f(*inputs)))
        return module, layouts, [(x.dtype, x.shape, x.stride(), digest(x)) for x in (*outputs, *inputs)]

    def rewrite(source, inputs, *names):
        module, layouts, expected = results(source, inputs)
        for name in names:
            source = import_module(f"agent.rewrites.{name}").rewrite(Program(source, layouts, vars(module), "cpu"))
            module, layouts, found = results(source, inputs)
            assert found == expected, source
        return source

    return rewrite
