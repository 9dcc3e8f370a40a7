"""Whole epochs with changing shapes through `attach`, and what named sizes cost a fixed shape.

python benchmarks/padded_batches.py [trainer] [growing] [fixed]
"""

import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from racing import empty_caches, optimize, ratio_of_times, table_row
from scripts import race
from torch import Tensor, nn

import flatstep

_ROWS, _BATCH_SIZE = 321, 4  # so the last batch has one row
_CONFIG: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 512}
_CONFIG |= {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 16}


def _model() -> nn.Module:
    torch.manual_seed(0)
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**_CONFIG))


def _padded(rows: list[Tensor]) -> dict[str, Tensor]:
    def pad(each: list[Tensor], value: int) -> Tensor:
        return nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=value)

    return {"input_ids": pad(rows, 0), "attention_mask": pad([x * 0 + 1 for x in rows], 0), "labels": pad(rows, -100)}


class Turns:
    """Lets several Trainers take their steps in turn, each on a thread of its own, and notes each one's seconds."""

    def __init__(self, names: list[str]) -> None:
        self.seconds: dict[str, list[float]] = {name: [] for name in names}
        self._waiting, self._changed, self._start = list(names), threading.Condition(), 0.0

    def take(self, name: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting[0] == name)
        self._start = time.perf_counter()

    def give(self, name: str, is_done: bool = False) -> None:
        with self._changed:
            self._waiting = self._waiting[1:] + ([] if is_done else [name])
            self._changed.notify_all()

    def callback(self, name: str) -> transformers.TrainerCallback:
        turns = self

        class TakingTurns(transformers.TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                turns.seconds[name].append(time.perf_counter() - turns._start)
                turns.give(name)
                turns.take(name)

        return TakingTurns()


def _train(models: Mapping[str, nn.Module], folder: str) -> dict[str, list[float]]:
    """Two epochs of each model, and the seconds of each step."""
    generator, turns = torch.Generator().manual_seed(0), Turns(list(models))
    lengths = torch.randint(17, 257, (_ROWS,), generator=generator).tolist()
    rows = [torch.randint(512, (length,), generator=generator) for length in lengths]
    options: dict[str, Any] = {
        "use_cpu": True,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        "num_train_epochs": 2,
    }
    options |= {"per_device_train_batch_size": _BATCH_SIZE, "remove_unused_columns": False}

    def train(name: str) -> None:
        torch.set_num_threads(1)
        turns.take(name)
        try:
            arguments, callbacks = transformers.TrainingArguments(folder, **options), [turns.callback(name)]
            transformers.Trainer(models[name], arguments, _padded, rows, callbacks=callbacks).train()
        finally:
            turns.give(name, is_done=True)

    threads = [threading.Thread(target=train, args=(name,)) for name in models]
    with redirect_stdout(sys.stderr):
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
    return turns.seconds


@contextmanager
def _from_nothing() -> Iterator[str]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        empty_caches(Path(root))
        yield root


def _require_equal(eager: nn.Module, ours: nn.Module) -> None:
    if not all(map(torch.equal, eager.parameters(), ours.parameters())):
        raise flatstep.FlatstepError("The weights differ from eager's.")


def _ratio_of_sums(slow: list[float], fast: list[float]) -> str:
    """With a 95% interval from resampling the steps."""
    picks = numpy.random.default_rng(0).integers(len(slow), size=(2000, len(slow)))
    low, high = numpy.percentile(numpy.take(slow, picks).sum(1) / numpy.take(fast, picks).sum(1), [2.5, 97.5])
    return f"{sum(slow) / sum(fast):.2f}x ({low:.2f} to {high:.2f})"


def trainer_row() -> str:
    """For the table of `speedups.py`. The times are means over the second epoch, and the ratios those of its sums."""
    with _from_nothing() as root:
        _train({"recording": flatstep.attach(_model(), root=root)}, root)
        seconds = optimize("cpu", root)
        models = {"eager": _model(), "compile": _model(), "ours": flatstep.attach(_model(), root=root)}
        models["compile"].compile(dynamic=True)
        times = _train(models, root)
    _require_equal(models["eager"], models["ours"])
    steps = len(times["eager"]) // 2
    first, second = ({name: sum(each[at : at + steps]) for name, each in times.items()} for at in (0, steps))
    print(
        f"{flatstep.counts(models['ours'])}; the first epoch was {first['eager'] / first['ours']:.2f}x", file=sys.stderr
    )
    cells = ["`qwen3` under Trainer, padded", "`cpu`", *(f"{second[x] / steps * 1e3:.1f}" for x in ("eager", "ours"))]
    cells += [_ratio_of_sums(times[name][steps:], times["ours"][steps:]) for name in ("eager", "compile")]
    return table_row([*cells, "-", "-", "-", f"{seconds:.0f} / {first['compile'] - second['compile']:.0f}"])


class _Loop:
    def __init__(self, model: nn.Module) -> None:
        self.model, self._optimizer = model, torch.optim.AdamW(model.parameters())
        self._generator = torch.Generator().manual_seed(0)

    def step(self, length: int) -> float:
        start, ids = time.perf_counter(), torch.randint(512, (_BATCH_SIZE, length), generator=self._generator)
        self.model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return time.perf_counter() - start


def _optimized_for(lengths: list[int], root: str) -> Callable[[], _Loop]:
    recording = _Loop(flatstep.attach(_model(), root=root))
    for length in lengths:
        recording.step(length)
    optimize("cpu", root)
    return lambda: _Loop(flatstep.attach(_model(), root=root))


def growing() -> str:
    """The length grows by one every other step, from 16 to 128. Only 16 to 23 are recorded."""
    lengths = [length for length in range(16, 129) for _ in range(2)]
    with _from_nothing() as root:
        eager, ours = _Loop(_model()), _optimized_for(lengths[:16], root)()
        slow, fast = map(sum, zip(*((eager.step(each), ours.step(each)) for each in lengths), strict=True))
    _require_equal(eager.model, ours.model)
    return f"A growing length: {slow / fast:.2f}x eager over the whole run, {flatstep.counts(ours.model)}"


def fixed() -> str:
    with _from_nothing() as one, _from_nothing() as other:
        loops = {"fixed": _optimized_for([64] * 8, one)(), "named": _optimized_for([*[64] * 6, 40, 57], other)()}
        times = race({name: partial(loop.step, 64) for name, loop in loops.items()})
    assert not any(flatstep.counts(loop.model).eager for loop in loops.values())
    return f"With named sizes, a fixed shape takes {ratio_of_times(times['named'], times['fixed'])} as long"


if __name__ == "__main__":
    for name in sys.argv[1:] or ["trainer", "growing", "fixed"]:
        print({"trainer": trainer_row, "growing": growing, "fixed": fixed}[name](), flush=True)
