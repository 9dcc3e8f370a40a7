"""Seeded training scripts that combine models, changes of state and uses of outputs. Each is compared with eager.

    python -m tests.random_scripts COUNT [FIRST_SEED]

A model has one file, which is made from its plain script. All else happens to it only afterwards.
"""

import copy
import random
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import flatstep
from flatstep.files.stored import StoredWorkload
from flatten.control.baseline import flatten
from flatten.control.session import Session

STEPS, WIDTH = 10, 8
GLOBALS = {"scale": 1.5, "strength": 0.5}


class Config:
    temperature = 2.0


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, grad):
        return grad * -GLOBALS["strength"]


class Base(nn.Module):
    """It reads Python's state in many ways. `quirk` stands for an edit of its code."""

    scale = property(lambda _: GLOBALS["scale"])

    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, 4)
        self.activation, self.pairs, self.emphasis = nn.GELU, {(0, 1): 1.25}, torch.ones(WIDTH)
        self.quirk = lambda model, x: x

    def trunk(self, x):
        x = self.drop(self.activation()(self.first(x))) * self.scale * self.pairs[0, 1] * self.emphasis
        return self.drop(self.quirk(self, x / Config.temperature))


class Counting(Base):
    """It counts its calls, draws from a generator of its own, and has running statistics."""

    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.draws, self.odds = nn.BatchNorm1d(WIDTH), 0, random.Random(0), 0

    def forward(self, x):
        self.calls += 1
        x = self.norm(self.trunk(x).flatten(0, 1))
        return (self.last(-x if self.draws.random() < self.odds else x).tanh(),)


class WithLoss(Base):
    """It goes on to use two of its outputs, and uses a weight twice."""

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        logits = self.last(hidden + self.first(hidden))
        return logits.logsumexp(-1).mean(), logits, hidden


class Attending(Base):
    """It branches on a mask, writes in place, and returns a view of another output. Its lengths change."""

    def forward(self, x, is_real):
        with torch.no_grad():
            mask = None if is_real.all() else is_real.bool()[:, None, None]
        x = self.trunk(x)[:, None]
        y = F.scaled_dot_product_attention(x, x, x, mask)[:, 0] * 1
        y += x[:, 0] / x.shape[2]
        tokens = y @ self.last.weight.T
        return tokens, tokens[:, 0]


class Towers(Base):
    """Its outputs share no op."""

    def forward(self, x):
        return self.trunk(x).sum(-1), self.last(x).sigmoid()


class Reversing(Base):
    """Its backward pass runs Python, so it has no tape."""

    def forward(self, x):
        hidden = Reversed.apply(self.trunk(x))
        return self.last(hidden).square().mean(), hidden


class Autocast(WithLoss):
    casting = partial(torch.autocast, "cpu", torch.bfloat16)


class Block(nn.Linear):
    def forward(self, x):
        self.level = x.detach().abs().mean()
        return x + super().forward(x).tanh()


class Stacked(Base):
    """Its blocks lie between two uses of one weight. It leaves a loss behind, and each block a number to log."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        x, penalties = self.trunk(x), []
        for block in self.blocks:
            penalties.append((x := block(x)).square().mean())
        self.penalty = sum(penalties)
        return (self.last(self.first(x) + self.first.weight[0]),)


class StackedAutocast(Stacked):
    casting = Autocast.casting


MODELS = [Counting, WithLoss, Attending, Towers, Reversing, Autocast, Stacked, StackedAutocast]


def keeping(model, x):
    model.penalty = x.square().mean()
    return x


def hooking(_, x):
    x.register_hook(lambda grad: grad / 2)
    return x


def logging(model, x):
    model.log.append(x.detach().abs().max().item())
    return x


def seeding(_, x):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return x + torch.randn_like(x)


def in_half(_, x):
    with torch.autocast("cpu", torch.float16):
        return x + (x @ torch.eye(WIDTH)).to(x.dtype)


QUIRKS = [keeping, hooking, logging, seeding, in_half]
QUIRKS += [lambda _, x: x.clamp(-50, 50), lambda _, x: Reversed.apply(x), lambda _, x: x.mul_(1.5)]
QUIRKS += [lambda model, x: checkpoint(model.drop, x, use_reentrant=False), lambda _, x: x.detach()]
QUIRKS += [lambda model, x: checkpoint(model.drop, x, use_reentrant=True), lambda model, x: x + model.first.bias]


def noisy_hooks(model, _):
    for param in model.parameters():
        param.register_hook(lambda grad: grad if grad is None else grad + 0.01 * torch.randn_like(grad))


def stepping_hooks(model, _):
    def descend(param):
        param.data.sub_(param.grad, alpha=0.1)

    for param in (param for param in model.parameters() if param.requires_grad):
        param.register_post_accumulate_grad_hook(descend)


CHANGES = [
    lambda model, chance: setattr(Config, "temperature", chance.choice([1.0, 2.0, 2])),
    lambda model, chance: GLOBALS.update(scale=chance.choice([1.5, -0.0, 3.0])),
    lambda model, chance: GLOBALS.update(strength=chance.choice([0.5, 1.0])),
    lambda model, chance: model.pairs.update({(0, 1): chance.choice([1.25, 2.0])}),
    lambda model, chance: setattr(model, "activation", chance.choice([nn.GELU, nn.ReLU])),
    lambda model, chance: model.emphasis.data.fill_(chance.choice([1, 2])),
    lambda model, chance: setattr(model.drop, "p", chance.choice([0.1, 0.3])),
    lambda model, chance: setattr(model, "odds", 0.5),
    lambda model, chance: model.drop.train(chance.random() < 0.5),
    lambda model, chance: model.first.bias.requires_grad_(chance.random() < 0.5),
    lambda model, chance: model.drop.register_forward_hook(lambda *given: model.log.append(given[2].shape)),
    lambda model, chance: model.first.register_forward_hook(lambda *given: given[2] * 2),
    lambda model, chance: model.first.register_full_backward_hook(lambda *given: model.log.append(given[2][0])),
    lambda model, chance: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=False),
    noisy_hooks,
    stepping_hooks,
    *[lambda model, chance: setattr(model, "quirk", chance.choice(QUIRKS))] * 4,
]


def loss_of(outputs):
    """A scalar that the model returns is the whole loss."""
    if not outputs[0].dim():
        return outputs[0] / 2
    return sum(F.mse_loss(output.float(), torch.randn(output.shape)) for output in outputs)


def plain(script, outputs):
    (loss_of(outputs) + getattr(script.model, "penalty", 0)).backward()
    vars(script.model).pop("penalty", None)
    script.kept += [block.level for block in getattr(script.model, "blocks", ())]


def second_loss_after_eval(script, outputs):
    script.model.eval()
    (loss_of(outputs) + outputs[-1].square().sum()).backward()
    script.model.train()


def hooked_output(script, outputs):
    loss = loss_of(outputs)
    outputs[-1].register_hook(lambda grad: script.kept.append(grad) or -grad)
    loss.backward()


def retained_output(script, outputs):
    outputs[-1].retain_grad()
    (loss_of(outputs) + outputs[-1].mean()).backward()
    script.kept.append(outputs[-1].grad)


def gradient_at_an_output(script, outputs):
    loss = loss_of(outputs)
    script.kept.append(torch.autograd.grad(loss, outputs[-1], retain_graph=True))
    loss.backward()


def penalty_on_the_weights(script, outputs):
    loss, params = loss_of(outputs), [x for x in script.model.parameters() if x.requires_grad]
    grads = torch.autograd.grad(loss, params, create_graph=True, allow_unused=True)
    (loss + sum(grad.square().sum() for grad in grads if grad is not None)).backward()


def penalty_at_an_output(script, outputs):
    loss = loss_of(outputs)
    (loss + torch.autograd.grad(loss, outputs[-1], create_graph=True)[0].square().sum()).backward()


def batched(script, outputs):
    loss, wanted = loss_of(outputs), script.model.last.weight
    script.kept.append(torch.autograd.grad(loss, wanted, torch.ones(2), is_grads_batched=True, retain_graph=True))
    loss.backward()


def one_pass_for_each(script, outputs):
    for output in outputs:
        loss_of([output]).backward(retain_graph=not isinstance(script.model, Towers))


def twice(script, outputs):
    (loss := loss_of(outputs)).backward(retain_graph=True)
    (loss * 0.3).backward()


def written_output(script, outputs):
    outputs[0].div_(3)
    plain(script, outputs)


def beside_another_call(script, outputs):
    (loss_of(outputs) + loss_of(script.call()) + script.model.first.weight.norm()).backward()


def some_weights(script, outputs):
    (loss_of(outputs) + getattr(script.model, "penalty", 0)).backward(inputs=list(script.model.parameters())[-3:])


def saved_outputs(script, outputs):
    script.kept += [copy.copy(outputs[-1].detach()), repr(outputs[-1].detach())]
    plain(script, outputs)


def no_backward(script, outputs):
    script.kept.append(outputs)


USES = [second_loss_after_eval, hooked_output, retained_output, gradient_at_an_output, penalty_on_the_weights, batched]
USES += [
    penalty_at_an_output,
    one_pass_for_each,
    twice,
    written_output,
    beside_another_call,
    saved_outputs,
    some_weights,
    no_backward,
]
USES += [lambda script, outputs: sum(output.sum() for output in outputs).backward()]

BATCHES = [lambda x: x.transpose(0, 1).contiguous().transpose(0, 1), lambda x: torch.cat([x, x])[len(x) :]]
BATCHES += [torch._neg_view, lambda x: x * 100, lambda x: x.requires_grad_()]


class Script:
    """Without a seed it is the plain script. With one, up to three of its steps are odd."""

    def __init__(self, kind, seed=None, root=None):
        GLOBALS.update(scale=1.5, strength=0.5)
        Config.temperature = 2.0
        torch.manual_seed(0)
        self.model, self.kept, self._chance = kind(), [], random.Random(seed or 0)
        self.model.log, self.optimizer = [], torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self._odd = set(self._chance.sample(range(STEPS), self._chance.randint(1, 3))) if seed is not None else ()
        if root:
            flatstep.attach(self.model, self.optimizer, root=root)

    def call(self, change=lambda x: x, backend=nullcontext):
        is_sized = isinstance(self.model, Attending)
        x = torch.randn(3, self._chance.randint(4, 9) if is_sized else 5, WIDTH)
        is_real = torch.ones(x.shape[:2], dtype=torch.int64)
        is_real[0, -1] = self._chance.random() < 0.3
        with getattr(self.model, "casting", nullcontext)(), backend():
            return self.model(change(x), is_real) if is_sized else self.model(change(x))

    def run(self):
        """The bytes of all that it ends with, and the class of the error that has ended it, if one has."""
        try:
            for step in range(STEPS):
                self._odd_step() if step in self._odd else plain(self, self.call())
                nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)
                self.optimizer.step()
                self.optimizer.zero_grad()
        except (RuntimeError, flatstep.FlatstepError) as error:
            self.error = error
            return type(error)
        model = self.model
        state = [model.state_dict(), self.kept, torch.get_rng_state(), model.log, getattr(model, "calls", 0)]
        return [_bytes(x) if isinstance(x, torch.Tensor) else x for x in tree_leaves(state)]

    def _odd_step(self):
        chance, options = self._chance, {}
        kinds = chance.sample(["change", "change", "use", "use", "batch", "backend"], chance.randint(1, 2))
        if "change" in kinds:
            chance.choice(CHANGES)(self.model, chance)
        if "batch" in kinds:
            options["change"] = chance.choice(BATCHES)
        if "backend" in kinds:
            options["backend"] = partial(sdpa_kernel, SDPBackend.MATH)
        (chance.choice(USES) if "use" in kinds else plain)(self, self.call(**options))


def _bytes(tensor):
    return tensor.detach().resolve_neg().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def forgetting_stops():
    """All scripts share a line and a file, so one that has stopped would make the later ones eager."""
    return mock.patch("flatstep.training.attaching.binding.CheckedSizes", lambda *_: mock.Mock(outcomes={}))


def make_file(kind, root, open_session):
    Script(kind, root=root).run()
    with open_session(root) as session:
        flatten(session)


def compare(kind, seed, root):
    """`equal`, `refused by eager` or why it has `stopped`, with the count of flat calls. Any other outcome fails."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected, found = Script(kind, seed).run(), (script := Script(kind, seed, root)).run()
    flat = flatstep.counts(script.model).flat
    if expected is RuntimeError:
        return "refused by eager", flat
    if found is flatstep.FlatstepError and "Start the script again" in str(script.error):
        return f"stopped: {str(script.error).partition('.')[0]}", flat
    assert found == expected, f"{kind.__name__} with seed {seed}: {getattr(script, 'error', 'other bits')!r}"
    return "equal", flat


def main(count, first=0):
    torch.set_num_threads(1)
    outcomes, flat_calls = Counter(), 0
    with tempfile.TemporaryDirectory() as folder, forgetting_stops():
        for kind in MODELS:
            root = Path(folder, kind.__name__)
            make_file(kind, root, lambda root: Session(StoredWorkload.select("cpu", root=root), print))
            for seed in range(first, first + count // len(MODELS)):
                try:
                    outcome, flat = compare(kind, seed, root)
                except Exception as error:
                    outcome, flat = "failed", 0
                    print(f"{kind.__name__} {seed}: {error}"[:300], flush=True)
                outcomes[outcome] += 1
                flat_calls += flat
    print(dict(outcomes), f"with {flat_calls} flat calls")


if __name__ == "__main__":
    from tests import random_scripts  # so that the workers can import the models

    random_scripts.main(*map(int, sys.argv[1:]))
