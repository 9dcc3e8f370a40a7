"""Compare a rank file with eager in the test's own process, apart from the proof that flattening makes."""

import torch

from flatstep.files.stored import StoredWorkload
from flatstep.workloads.parallel import apply_checkpointing
from flatten import load_step, load_workload


def _after_two_calls(root, is_flat):
    work, generator = load_workload("cpu", root=root), torch.Generator().manual_seed(0)

    def eager(batch):
        (loss := work.loss(work.model, batch)).backward()
        return loss

    if is_flat:
        step = load_step("cpu", work.model, root=root, check=False)
    else:
        apply_checkpointing(work, StoredWorkload.select("cpu", root=root).settings)
        step = eager
    torch.manual_seed(0)
    found = {f"loss {call}": step(work.batch(generator)) for call in (1, 2)}
    found |= {f"gradient of {name}": x.grad for name, x in work.model.named_parameters() if x.grad is not None}
    found |= work.model.state_dict() | {"random state": torch.get_rng_state()}
    return {name: x.detach().contiguous().view(-1).view(torch.uint8).tolist() for name, x in found.items()}


def differences_from_eager(root):
    """The names of the results in which the optimized file of the only workload under `root` has other bytes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        eager, flat = (_after_two_calls(root, is_flat) for is_flat in (False, True))
    finally:
        torch.set_num_threads(threads)
    return [name for name in eager | flat if eager.get(name) != flat.get(name)]
