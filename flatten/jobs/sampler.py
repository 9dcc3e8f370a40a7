"""The job that proves a trace: it steps on given draws, eagerly or through the new files."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flatstep.files.layout import Layout
from flatstep.files.results import OUTPUT, is_gradient
from flatstep.files.size import Point
from flatstep.files.tape import Tape
from flatstep.training.witnessing.keys import inputs_by_name
from flatstep.training.witnessing.witness import Witness, tapes_by_size
from flatstep.workloads import sharding
from flatstep.workloads.digest import described_digests, rng_states
from flatstep.workloads.recorded import RecordedCall
from flatstep.workloads.workload import named_tensors
from flatten.jobs.allocator import avoid_page_faults
from flatten.jobs.python_random import line_that_draws, python_random_state
from flatten.jobs.python_state import find_assumptions
from flatten.jobs.rank import Rank
from flatten.jobs.setup import Setup


class Sampler:
    """Gives the digests of untimed steps, and says whether they are fit to be a reference."""

    def __init__(self, key: int, skipped: Sequence[str] = (), **job: Any) -> None:
        avoid_page_faults()
        self.setup = Setup(**job)
        self.rank = Rank(self.setup, key, skipped)

    def layouts(self) -> dict[str, dict[str, Any]]:
        model, is_recorded = self.rank.model, isinstance(self.setup.workload.loss, RecordedCall)
        describe = sharding.describe_placements if is_recorded else sharding.describe_split
        return {
            "params": {name: Layout.of(sharding.local(param)) for name, param in model.named_parameters()},
            "buffers": {name: Layout.of(buffer) for name, buffer in model.named_buffers()},
            "splits": {name: split for name, x in model.named_parameters() if (split := describe(x))},
        }

    def sample(self, seed: int, keep_buffers: bool = False, loss_scale: float = 1.0, **form: Any) -> dict[str, str]:
        self.rank.prepare(seed, keep_buffers=keep_buffers, **form)
        self.rank.loss_scale = loss_scale
        before = python_random_state()
        self.rank.run()
        self._has_drawn = python_random_state() != before
        return self.rank.digests()

    def samples(self, draws: list[dict[str, Any]]) -> list[dict[str, str]]:
        return [self.sample(**draw) for draw in draws]

    def assumptions(self, sizes: Point | None = None) -> dict[str, Any]:
        sample = partial(self.sample, part="model", sizes=sizes)
        with torch.compiler.set_stance("force_eager"):  # or dynamo would compile what watches the step
            return find_assumptions(self.setup.workload, sample, self.rank.run_model).model_dump()

    def difference_from(self, tape: dict[str, Any], point: Point | None) -> str:
        """How a recorded model's Python parts from the tape on placeholders, or the tape's calls from the model."""
        call, model, device = self.setup.workload.loss, self.rank.model, self.setup.mesh.device
        assert isinstance(call, RecordedCall)
        sized = tapes_by_size(Tape.model_validate(tape), device)(point)

        def drawn() -> dict[str, Tensor]:
            self.rank.prepare(1, part="model", sizes=point)
            return call.tensors_in(self.rank.batch)

        def digests(outputs: dict[str, Tensor]) -> dict[str, str]:
            return described_digests(outputs | rng_states(device), device)

        with call.casting():
            expected = digests(call.outputs(model, drawn()))
        try:
            with call.casting():
                witness = Witness(sized, model, inputs_by_name(named_tensors(model), arguments := drawn()), device)
                witness.run(call.bound(model, arguments))
                is_equal = witness.difference or digests(outputs := witness.replay({})) == expected
                if not witness.difference:
                    witness.fill({name: output.detach() for name, output in outputs.items()})  # the model may keep some
        except Exception as error:
            return f"On placeholders it fails: {str(error).strip().splitlines()[-1]}"
        return witness.difference if is_equal else "Its torch calls alone do not give its results."

    def has_drawn_in_python(self) -> bool:
        return self._has_drawn

    def line_that_draws(self) -> str:
        return line_that_draws(self.rank.run)

    def unfit_as_reference(self) -> str | None:
        """Why matching the last `sample` would prove nothing."""
        outputs = self.rank.outputs()
        for name, tensor in outputs.items():
            if not (name.startswith(OUTPUT) or tensor.isfinite().all()):
                return f"the {name} is not finite"
        if not any(tensor.any() for name, tensor in outputs.items() if is_gradient(name)):
            return "every gradient is zero"
        return None
