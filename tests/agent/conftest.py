from importlib import import_module

import pytest
import torch

from agent.rewrites.job import observe_layouts
from agent.rewrites.program import Program
from flatten.digest import Digester
from flatten.flat_step import import_rank_file
from flatten.kit import kit_files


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
