"""A workload as it lies under `targets/`, and how flags select or create one."""

import contextlib
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flatstep.errors import FlatstepError, did_you_mean
from flatstep.files.machines import Machines
from flatstep.files.model_names import RECORDED, canonical_model, default_settings, workload_name
from flatstep.files.presets import LAYERS
from flatstep.files.settings import Settings, read_settings, validate_settings
from flatstep.files.target import Target


@dataclass(frozen=True)
class StoredWorkload:
    """A workload's settings, and the places of its files."""

    root: Path
    target: Target
    name: str
    settings: Settings
    machines: Machines = field(default_factory=Machines)
    """Where this command runs it, which is not stored."""

    @classmethod
    def select(
        cls, target: str, *, root: str | Path = ".", model: str | None = None, name: str | None = None, **flags: Any
    ) -> "StoredWorkload":
        """The workload that the flags mean. Flags override its file, and the file overrides the defaults.

        Nothing is written: a new workload is stored once it has been flattened.
        """
        parsed, root = Target.parse(target), Path(root).expanduser().resolve()
        machines = Machines().taking(flags)
        machines.ranks_each(parsed)
        folder = _folder(root, parsed)
        files = settings_files(folder)
        names = list(files)
        if name is None and model in names:
            name, model = model, None
        if model is not None:
            model = canonical_model(model, root)
        name = name or _choose_name(folder, files, model) or _default_model(parsed)
        require_name(name)

        stored: dict[str, Any] = {}
        if names and name not in names and model is None:  # other settings for the workload that is there
            if len(names) > 1:
                raise FlatstepError(
                    f"Target {parsed} has no workload {name!r}.{did_you_mean(name, names)} "
                    f"It holds {', '.join(names)}; a new one needs --model."
                )
            stored = read_settings(files[names[0]]).model_dump(exclude_unset=True)
        elif name in names:
            stored = read_settings(files[name]).model_dump(exclude_unset=True)
            if model not in (None, stored["model"]):
                raise FlatstepError(f"{files[name]} is a workload of {stored['model']}. Give {model} its own --name.")
        model = stored.get("model") or model or _default_model(parsed)
        given = {key: value for key, value in flags.items() if value is not None}
        defaults = default_settings(model)
        if parsed.fsdp == 1:
            defaults = {key: value for key, value in defaults.items() if key != "mixed_precision"}
        values = {"model": model, **defaults, **stored, **given}
        settings = validate_settings(values, "Bad setting")
        if settings.mixed_precision and parsed.fsdp == 1:
            raise FlatstepError(f"mixed_precision is a setting of fsdp, and target {parsed} has no fsdp.")
        _check_layer_settings(settings)
        _check_recorded_settings(settings, parsed)
        return cls(root, parsed, name, settings, machines)

    @property
    def folder(self) -> Path:
        return _folder(self.root, self.target)

    @property
    def settings_file(self) -> Path:
        return settings_files(self.folder).get(self.name, self.folder / f"{self.name}.toml")

    @property
    def flattened(self) -> Path:
        return self.folder / "flattened_models"

    @property
    def optimized(self) -> Path:
        return self.folder / "optimized_models"

    def flatten_command(self, *flags: str) -> str:
        """The command that flattens this workload, ready to paste."""
        root = [] if self.root == Path.cwd().resolve() else ["--root", str(self.root)]
        return shlex.join(["python", "-m", "flatten", "--target", str(self.target), "--name", self.name, *root, *flags])

    def __str__(self) -> str:
        return f"{self.name} on {self.target}"


def require_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .-]*", name):
        raise FlatstepError(f"A workload's name is made of letters, digits, _, . and -; {name!r} is not.")


def _check_layer_settings(settings: Settings) -> None:
    model, shape = settings.model, settings.shape
    if model not in LAYERS:
        if shape or settings.recipe:
            raise FlatstepError(f"recipe and shape are settings of {' and '.join(LAYERS)}, and not of {model}.")
    elif not shape or settings.seq_len or settings.batch_size or settings.dtype != "bfloat16":
        raise FlatstepError(f"{model} is in bfloat16, and has a shape in place of seq_len and batch_size.")
    elif any(size % 16 for size in shape[model == "moe_layer" : 3]):
        raise FlatstepError(f"The kernels of {model} need sizes that are multiples of 16, not {shape[:3]}.")
    elif model == "grouped_mm" and shape[0] < 16 * shape[3]:
        raise FlatstepError(f"Each of the {shape[3]} groups needs 16 rows, and there are {shape[0]} in all.")


def _check_recorded_settings(settings: Settings, target: Target) -> None:
    if target.cp > 1 and not settings.model.startswith(RECORDED):
        raise FlatstepError(f"Target {target}: cp is only for a script that calls flatstep.attach. Run that first.")
    chosen = settings.model_dump(exclude_defaults=True, exclude={"model", "sizes", "threads", "peak_tflops"})
    if settings.model.startswith(RECORDED) and chosen:
        raise FlatstepError(
            f"A recorded workload takes its {' and '.join(chosen)} from your script, so change it there."
        )


def each_workload(target: str, root: Path, flags: dict[str, Any]) -> list[dict[str, Any]]:
    """The flags that select each recorded workload in turn, if they name none and the target holds no other kind."""
    files = settings_files(_folder(root.expanduser().resolve(), Target.parse(target)))
    are_recorded = all((_model_of(file) or "").startswith(RECORDED) for file in files.values())
    if len(files) < 2 or not are_recorded or {"name", "model"} & flags.keys():
        return [flags]
    return [flags | {"name": name} for name in files]


def only_target(root: Path) -> str:
    """For a command that was given no --target."""
    found = [folder.name for folder in sorted(root.expanduser().glob("targets/*/")) if settings_files(folder)]
    if len(found) > 1:
        raise FlatstepError(f"There are several targets here: {', '.join(found)}. Choose one with --target.")
    if not found:
        raise FlatstepError(
            f"There is no workload in {root.resolve() / 'targets'}. Run a script that calls flatstep.attach first, "
            "or give --target. --help lists the flags."
        )
    return found[0]


def _folder(root: Path, target: Target) -> Path:
    """The target's folder, which someone may have made under another spelling of the fingerprint."""
    canonical = root / "targets" / str(target)
    for folder in [] if canonical.exists() else sorted(canonical.parent.glob("*/")):
        with contextlib.suppress(FlatstepError):
            if Target.parse(folder.name) == target:
                return folder
    return canonical


def settings_files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("[!.]*.[tT][oO][mM][lL]"))}


def _default_model(target: Target) -> str:
    if target.ep > 1:
        return "moe_tiny"
    return "llama3_tiny" if target.device_type == "cpu" else "llama3_8b"


def _choose_name(folder: Path, files: dict[str, Path], model: str | None) -> str | None:
    names = list(files)
    if model is not None:
        if workload_name(model) in names:
            return workload_name(model)
        names = [name for name in names if _model_of(files[name]) == model]
        if not names:
            return workload_name(model)
    if len(names) > 1:
        raise FlatstepError(
            f"Target {folder.name} holds several workloads: {', '.join(names)}. "
            "Choose one with --model or --name (name= in load_step)."
        )
    return names[0] if names else None


def _model_of(settings_file: Path) -> str | None:
    try:
        return read_settings(settings_file).model
    except FlatstepError:  # another workload's broken file is reported when that workload is used
        return None
