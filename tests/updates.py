"""Files that hold only an optimizer's update, and their comparison with torch's own optimizer."""

import json

import torch

from flatstep.files.layout import Layout
from flatstep.files.update import ParamGroup, Update
from flatstep.workloads.digest import Digester
from flatten.folding.update import print_update
from flatten.ir.stresses import UPDATE_STRESSES
from flatten.jobs.drawn_update import DrawnUpdate

CPU = torch.device("cpu")
ADAMW = ["decoupled_weight_decay", "weight_decay"]
ALL_OPTIONS = {
    "AdamW": [ADAMW, ["decoupled_weight_decay"], ["amsgrad", "decoupled_weight_decay", "maximize", "weight_decay"]],
    "Adam": [[], ["weight_decay"], ["amsgrad", "maximize", "weight_decay"], ADAMW],
    "SGD": [[], ["momentum"], ["momentum", "nesterov"], ["maximize", "momentum", "nesterov", "weight_decay"]],
}


def update_of(algorithm, foreach, *dtypes, largest=40_003):
    """A group for each set of options. One parameter is channels-last, and one is a scalar."""
    shapes = [((), ()), ((7,), (1,)), ((2, 3, 2, 2), (12, 1, 6, 3)), ((5, 6), (6, 1)), ((largest,), (1,))]
    layouts = [Layout(dtype, *each) for dtype in dtypes for each in shapes]
    groups = [
        ParamGroup(params={f"{number}.{n}": layout for n, layout in enumerate(layouts)}, flags=flags)
        for number, flags in enumerate(ALL_OPTIONS[algorithm])
    ]
    return Update(algorithm=algorithm, foreach=foreach, groups=groups)


def baseline(update, folder):
    (folder / "m_manifest.json").write_text(json.dumps({"update": update.model_dump()}))
    return f"import torch\n\n\n{print_update(update)}\n"


def differences(update, file, device, ordinary=6):
    """The stresses and results in which the file differs from torch."""
    eager, flat, digest = DrawnUpdate(update, device), DrawnUpdate(update, device), Digester(0, device)
    flat.load(file)

    def digests(side, seed, stress):
        side.draw(seed, stress)
        side.run()
        return {name: digest(tensor) for name, tensor in side.tensors().items()}

    found = []
    for seed, stress in enumerate(["ordinary"] * ordinary + list(UPDATE_STRESSES), 100):
        expected, results = (digests(side, seed, stress) for side in (eager, flat))
        assert expected.keys() == results.keys()
        found += [(stress, name) for name in expected if expected[name] != results[name]]
    return found
