"""Turn a script's first training calls into a workload."""

import errno
import math
import os
import shlex
import sys
import sysconfig
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flatstep.errors import FlatstepError
from flatstep.files.layout import Layout
from flatstep.files.ranges import Range, ranges_text
from flatstep.files.rank_files import rank_file_name
from flatstep.files.recording import FACTS_FILE, Recording, calls_file, model_file
from flatstep.files.settings import read_settings, settings_text
from flatstep.files.stored import StoredWorkload, settings_files
from flatstep.files.unnamed import Unnamed
from flatstep.files.update import Update
from flatstep.files.uses import SEED
from flatstep.training.attaching import conditions, snapshot
from flatstep.training.attaching.choices import Choices
from flatstep.training.attaching.forecast import Prospect, live_share
from flatstep.training.attaching.forwarding import own_function
from flatstep.training.attaching.kept_calls import KeptCalls, ranges_for
from flatstep.training.attaching.shelf import Shelf, recording_folder
from flatstep.training.attaching.watching import SeedWatcher, Tensors, on_host
from flatstep.training.runtime.assumptions import is_installed
from flatstep.workloads.ambience import Entry
from flatstep.workloads.casting import current_autocast
from flatstep.workloads.conditions import current_conditions
from flatstep.workloads.left_behind import attributes_of, left_behind
from flatstep.workloads.parts import Arguments, Opaque, Parts, Skeleton, call_with, laid_out
from flatstep.workloads.recorded import RecordedCall
from flatstep.workloads.sharding import locals_of, specs_of
from flatstep.workloads.uses import has_own_grad_dtype

_ENOUGH_CALLS, _MOST_CALLS, _MOST_BYTES = 8, 32, 256 << 20
_PATIENCE = 3  # where there are files, a first few calls that they do not serve are no reason to record


class Recorder:
    """Keeps the first calls of the commonest kind, and the sizes of all later ones.

    The recording is whole after each of them, however the script ends. Where several ranks compute a call together,
    each saves its own part, and the first writes the rest.
    """

    def __init__(self, model: nn.Module, shelf: Shelf, choices: Choices, is_further: bool) -> None:
        """One that `is_further` is for a second kind of the same model's calls."""
        self._model, self._shelf, self._ledger, self._may_replace = model, shelf, choices.ledger, choices.must_record
        self._mesh = shelf.mesh
        self._outlook, self._is_further, self._prospect = choices.outlook, is_further, Prospect()
        self.seen: Counter[str] = Counter()
        """How many calls there have been of each kind."""
        self._left: set[str] = set()
        self._kinds: dict[tuple[str, str], KeptCalls] = defaultdict(partial(KeptCalls, not self._mesh.groups))
        """By the arguments without their sizes, and by the outputs that get a gradient."""
        self._commonest = ("", "")
        self._has_enough = False
        self._ranges: dict[str, Range] | None = None
        self._recording: Recording | None = None
        self._calls = self._backward_passes = 0
        self._is_done = not (choices.may_record and self._mesh.may_record)
        self._place: StoredWorkload | None = None
        self._stored: StoredWorkload | None = None
        self._saved_modes: list[bool] | None = None
        self._model_file: Unnamed | None = None
        """The saved model, until its first call has been saved too."""
        self._ambience: list[Entry] | None = None
        self._optimizer: object = None
        self._left_behind: list[str] | None = None

    @property
    def is_recording(self) -> bool:
        return self._recording is not None and not self._is_done

    @property
    def kind(self) -> str:
        """That of the calls in its recording."""
        return self._commonest[0]

    def leave(self, kind: str) -> None:
        """Another recorder takes these calls."""
        self._left.add(kind)
        for key in [key for key in self._kinds if key[0] == kind]:
            del self._kinds[key]

    def note_update(self, optimizer: object, update: Update) -> None:
        """Of several optimizers, the first is kept."""
        assert self._recording
        self._optimizer = self._optimizer or optimizer
        if optimizer is self._optimizer and update != self._recording.update:
            self._recording.update = update
            self._softly(self._write_facts)(self._stored, self._kinds[self._commonest])

    def watch(self, arguments: Arguments, parts: Parts, device: torch.device) -> Any:
        """Make the call eagerly."""
        forward = partial(
            self._outlook.timed, partial(call_with, own_function(self._model, self._shelf.method), arguments)
        )
        self._calls += 1
        is_patient = not (self._may_replace or self._is_further) and self._calls <= _PATIENCE
        is_idle = self._is_done or (is_patient and bool(self._shelf.files_on(device)))
        is_idle, lacks_a_place = self._mesh.peers.on_any(is_idle, not self._place)
        if is_idle:
            return forward()
        autocast, kind = current_autocast(device.type), kind_of(parts, device)
        if lacks_a_place and self._mesh.groups:  # only here is it certain that all ranks are at the same point
            name = self._mesh.peers.from_the_first(partial(self._name_of_place, parts, autocast, device))
            self._place, self._is_done = self._shelf.workload(name, device), not name
        if kind in self.seen or not self._has_enough:
            self.seen[kind] += 1
        self._prospect.calls = self.seen[self.kind] * self._kinds[self._commonest].served_share() if self.kind else 1
        if self._has_enough and not self._shows_a_new_size(kind, parts):
            return forward()
        with self._failing_softly():
            call, before = _call_of(arguments, parts, device.type, autocast), attributes_of(self._model)
            if self._ambience is None:
                self._ambience = snapshot.ambience_to_save(self._model, self._mesh.groups)
            call.method, call.ambience = self._shelf.method, self._ambience
            call.grad_dtypes = {
                name: x.grad_dtype for name, x in self._model.named_parameters() if has_own_grad_dtype(x)
            }
            batch = {name: on_host(x) for name, x in locals_of(parts.tensors).items()}
            self._conditions = current_conditions(device)  # some may hold for the forward pass alone
        value = forward()
        with self._failing_softly():
            if not self._is_done:
                call.output_names = list(outputs := _outputs_of(value))
                _require_recordable(parts, Parts(arguments), outputs)
                outputs |= self._left_by_each_call(before, [*parts.tensors.values(), *outputs.values()])
                modes = [module.training for module in self._model.modules()]
                start = self._softly(partial(self._save_model, parts, call.autocast, device, modes))
                SeedWatcher(outputs, parts.tensors, start, self._softly(partial(self._add, kind, call, batch, modes)))
        return value

    def _name_of_place(self, parts: Parts, autocast: str | None, device: torch.device) -> str:
        """It is empty if there is none."""
        with self._failing_softly():
            return self._find_place(parts, autocast, device).name
        return ""

    def _find_place(self, parts: Parts, autocast: str | None, device: torch.device) -> StoredWorkload:
        return self._place or self._shelf.place_for(parts, autocast, device, self._may_replace, self._is_further)

    def _left_by_each_call(self, before: dict[str, Any], known: list[Tensor]) -> Tensors:
        """What only some calls leave behind is a cache."""
        left = left_behind(self._model, before, known)
        self._left_behind = [name for name in left if self._left_behind is None or name in self._left_behind]
        return {name: left[name] for name in self._left_behind}

    def _shows_a_new_size(self, kind: str, parts: Parts) -> bool:
        """Whether a size changes that has not so far. Otherwise the call is only counted."""
        if kind != self._commonest[0]:
            return False
        kept, layouts = (
            self._kinds[self._commonest],
            {name: Layout.of(x) for name, x in locals_of(parts.tensors).items()},
        )
        if not kept.foresees(layouts):
            return self._backward_passes < 2 * _MOST_CALLS
        if kept.form and (kept.count(layouts) or self._calls.bit_count() == 1):
            self._softly(self._write_facts)(self._stored, kept)
        return False

    def _save_model(self, parts: Parts, autocast: str | None, device: torch.device, modes: list[bool]) -> None:
        """Only when a backward pass comes is it certain that the script trains the model as it is now."""
        if torch.is_grad_enabled():
            raise FlatstepError("its backward pass has create_graph=True")
        if torch.is_autocast_enabled(device.type):
            raise FlatstepError("its backward pass runs under autocast. Call backward() outside autocast")
        if self._stored or modes != [module.training for module in self._model.modules()]:
            return
        stored = self._find_place(parts, autocast, device)
        (folder := recording_folder(stored)).mkdir(exist_ok=True, parents=True)
        folder.chmod(0o700)
        self._model_file = Unnamed(folder / model_file(self._mesh.rank))
        self._subject = self._shelf.subject(parts, autocast)
        snapshot.save_model(self._model, self._model_file.file, self._mesh.groups)
        self._stored, self._saved_modes, self._device = stored, modes, device

    def _add(
        self, kind: str, call: RecordedCall, batch: Tensors, modes: list[bool], seeds: Tensors, watched: list[str]
    ) -> None:
        for name in watched:
            raise FlatstepError(
                f"the script looks at the gradient of its output `{name}`, which a flat call keeps inside"
            )
        self._backward_passes += 1
        call.specs |= {SEED + name: spec for name, spec in specs_of(seeds).items()}
        seeds = locals_of(seeds)
        is_finite = all(seed.isfinite().all() for seed in seeds.values())  # not while GradScaler finds its scale
        if self._stored and seeds and is_finite and kind not in self._left and modes == self._saved_modes:
            order = [*call.output_names, *sorted(seeds)]
            names = sorted(seeds, key=lambda name: (seeds[name].dim() > 0, order.index(name)))
            call.grad_outputs = {name: Layout.of(seeds[name]) for name in names}
            batch |= {SEED + name: _tamed(seeds[name]) for name in names[seeds[names[0]].dim() == 0 :]}
            key = kind, repr([(name, layout.dtype, len(layout.shape)) for name, layout in call.grad_outputs.items()])
            same = self._kinds[key]
            same.add(call, batch, keeps_values=not self._has_enough)
            if all(len(same.calls) > len(other.calls) for other in self._kinds.values() if other is not same):
                self._commonest = key
                self._write(self._stored, same)
        kept = [x.nbytes for same in self._kinds.values() for _, each in same.calls for x in each.values()]
        self._has_enough = sum(kept) > _MOST_BYTES or any(len(x.calls) >= _ENOUGH_CALLS for x in self._kinds.values())
        self._has_enough |= self._backward_passes >= _MOST_CALLS

    def _write(self, stored: StoredWorkload, kept: KeptCalls) -> None:
        folder, calls = recording_folder(stored), kept.chosen()
        self._prospect.live, self._prospect.is_on_cpu = live_share(x for _, x in calls), self._device.type == "cpu"
        self._outlook.workloads[stored.name] = self._prospect
        calls[0][0].left_behind = self._left_behind or []
        with Unnamed(folder / calls_file(self._mesh.rank)) as new:
            snapshot.save(calls[0][0].as_data() | {"batches": [x for _, x in calls]}, new.file, self._mesh.groups)
            new.file.flush()
            if self._model_file:  # an earlier recording stays whole until now
                with self._model_file:
                    self._model_file.file.flush()
                    if not self._mesh.rank:
                        (folder / FACTS_FILE).unlink(missing_ok=True)
                    self._model_file.publish()
                self._model_file = None
            new.publish()
        if self._mesh.rank:
            return None
        if self._recording:
            return self._write_facts(stored, kept)
        own = (Path(each).resolve() for each in sys.path if Path(each).is_dir() and not is_installed(f"{each}/"))
        self._recording = Recording(
            conditions=self._conditions,
            python=sysconfig.get_python_version(),
            subject=self._subject,
            import_path=[os.path.relpath(x, folder) if x.is_relative_to(stored.root) else str(x) for x in own],
            modules=sorted({type(module).__module__ for module in self._model.modules()}),
        )
        self._write_facts(stored, kept)
        self._ledger.say(
            f"Recorded {stored} in {folder}, which git ignores. {conditions.needs(self._device)}\n"
            f"To make this script faster, run the next command, and then the script again:\n\n    {_command(stored)}\n"
        )

    def _write_facts(self, stored: StoredWorkload, kept: KeptCalls) -> None:
        assert self._recording
        recording, path = (
            self._recording.model_copy(update={"form": kept.form, "seen": kept.seen()}),
            stored.settings_file,
        )
        ranges = ranges_for(recording.seen, self._device.type)
        if ranges != self._ranges:
            had_sizes = path.exists() and read_settings(path).sizes
            settings = stored.settings.model_copy(
                update={"sizes": ranges_text(ranges) if ranges or had_sizes else None}
            )
            _replace(path, settings_text(settings, path), 0o666)
            self._ranges = ranges
        _replace(recording_folder(stored) / FACTS_FILE, recording.model_dump_json(), 0o600)

    def stop(self) -> None:
        self._is_done = True
        self._kinds.clear()
        if self._model_file:
            self._model_file.close()

    def _softly(self, function: Callable[..., None]) -> Callable[..., None]:
        return self._failing_softly()(lambda *arguments: None if self._is_done else function(*arguments))

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        """Nothing that goes wrong here may end the training."""
        try:
            yield
        except Exception as error:
            self.stop()
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            cause = f"the disk of {self._shelf.root} is full ({error})" if is_full else str(error).rstrip(".")
            self._ledger.warn(f"The model cannot be recorded, so it trains eagerly: {cause}.")


def kind_of(parts: Parts, device: torch.device) -> str:
    """What calls have in common that one file can serve."""
    return repr((parts.texts_of_the_kind, current_autocast(device.type)))


def _call_of(arguments: Arguments, parts: Parts, device_type: str, autocast: str | None) -> RecordedCall:
    tensors = parts.tensors.items()
    differentiable, on_cpu = [name for name, x in tensors if x.requires_grad], [name for name, x in tensors if x.is_cpu]
    skeleton, specs = Skeleton(arguments, parts.tensors), specs_of(parts.tensors)
    return RecordedCall(skeleton, parts.texts, device_type, autocast, {}, differentiable, on_cpu, specs=specs)


def _outputs_of(value: object) -> Tensors:
    try:
        outputs = Parts(value).tensors
    except Opaque as problem:
        raise FlatstepError(f"its output {problem}") from None
    for name in (name for name, output in outputs.items() if output.requires_grad and output.is_leaf):
        raise FlatstepError(f"its output `{name}` is a parameter. Return a clone of it")
    return outputs


def _require_recordable(before: Parts, after: Parts, outputs: Tensors) -> None:
    """`before` and `after` are the arguments. The model may add its outputs to them."""
    known = {id(tensor) for tensor in (*before.tensors.values(), *outputs.values())}
    if not (before.texts.items() <= after.texts.items() and known.issuperset(map(id, after.tensors.values()))):
        raise FlatstepError("it changes a container that it is passed, such as a cache")


def _tamed(seed: Tensor) -> Tensor:
    """A loss scale may have made it so large that the gradients overflow, and then a match would prove nothing."""
    largest = float(seed.abs().max()) if seed.numel() else 0
    return laid_out(Layout.of(seed), seed * 2.0 ** -math.ceil(math.log2(max(largest, 1))))


def _command(stored: StoredWorkload) -> str:
    """Without a name, the loop takes every workload. So it gets one unless all are recordings that wait for it."""
    settings = [file for folder in stored.root.glob("targets/*/") for file in settings_files(folder).values()]
    are_all_new = all(
        file.parent == stored.folder
        and (recording_folder(stored).with_name(file.stem) / FACTS_FILE).exists()
        and not (stored.optimized / rank_file_name(file.stem, 0)).exists()
        for file in settings
        if file != stored.settings_file
    )
    which = [] if are_all_new else ["--target", str(stored.target), "--name", stored.name]
    return shlex.join(
        ["flatstep", "loop", *which, *([] if stored.root == Path.cwd() else ["--root", str(stored.root)])]
    )


def _replace(path: Path, text: str, mode: int) -> None:
    with Unnamed(path, mode) as new:
        new.file.write(text.encode())
        new.publish()
