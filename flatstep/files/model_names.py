"""Read a model's name, and check what can be checked before any worker starts."""

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

from flatstep.errors import FlatstepError, did_you_mean
from flatstep.files.presets import DEFAULTS, LAYERS, PRESETS
from flatstep.files.recording import calls_file
from flatstep.files.target import Target

HF = "hf:"
RECORDED = "recorded:"
_HF_DEFAULTS = {"seq_len": 64, "batch_size": 1, "dtype": "float32"}


def spell_model(model: str) -> str:
    """Presets and `hf:` are known in any letter case. Paths and hub ids stay as they are."""
    model = model.strip()
    if model.lower().startswith(HF):
        return HF + model[len(HF) :].strip()
    return model.lower() if model.lower() in DEFAULTS else model


def canonical_model(model: str, root: Path) -> str:
    """`model` as it is stored: a path typed from the current folder is made to start at the root."""
    model = spell_model(model)
    if model in DEFAULTS:
        return model
    for prefix in filter(model.startswith, (HF, RECORDED)):
        folder = Path(model.removeprefix(prefix)).expanduser()
        return prefix + _from_root(folder, root) if model != prefix and folder.exists() else model
    file, function = _split_file_spec(model)
    path = Path(file).expanduser()
    return f"{_from_root(path, root) if path.exists() else file}:{function}"


def workload_name(model: str) -> str:
    if model in DEFAULTS:
        return model
    if model.startswith(HF):
        path = Path(model.removeprefix(HF))
        name = (path.parent.name if path.suffix == ".json" else path.name) or "hf"
    elif model.startswith(RECORDED):
        name = Path(model.removeprefix(RECORDED)).name
    else:
        file, function = _split_file_spec(model)
        name = Path(file).stem + ("" if function == "build" else f"_{function}")
    return re.sub(r"\W+", "_", name.lower()).strip("_") or "model"


def default_settings(model: str) -> dict[str, Any]:
    return _HF_DEFAULTS if model.startswith(HF) else DEFAULTS.get(model, {})


def locate_model(model: str, root: Path, target: Target, with_weights: bool = True) -> str:
    """`model` with an absolute path, downloaded if need be: workers need no network and no token."""
    if model in LAYERS:
        if target.tp > 1 or target.ep > 1:
            raise FlatstepError(f"{model} runs on one rank, or under fsdp and dp, and not on {target}.")
        return model
    if model in PRESETS:
        config = PRESETS[model].config
        _require_divisible(model, target.tp, config.heads, config.kv_heads)
        if target.ep > 1 and (config.experts % target.ep or not config.experts):
            raise FlatstepError(f"ep{target.ep} needs a multiple of {target.ep} experts; {model} has {config.experts}.")
        return model
    if model.startswith(HF):
        path = _locate_hf(model.removeprefix(HF), root, with_weights)
        config_file = path if path.is_file() else path / "config.json"
        try:
            sizes = json.loads(config_file.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise FlatstepError(f"Cannot read the config of {model}: {error}") from None
        _require_divisible(model, target.tp, sizes.get("num_attention_heads"), sizes.get("num_key_value_heads"))
        return f"{HF}{path}"
    if model.startswith(RECORDED):
        return f"{RECORDED}{_locate_recording(model.removeprefix(RECORDED), root, target)}"
    file, function = _split_file_spec(model)
    path = (root / Path(file).expanduser()).resolve()
    if not path.is_file():
        raise FlatstepError(f"Model {model}: there is no file {path}.")
    return f"{path}:{function}"


def _split_file_spec(model: str) -> tuple[str, str]:
    file, _, function = model.rpartition(":")
    if file.endswith(".py") and function.isidentifier():
        return file, function
    if model.endswith(".py"):
        raise FlatstepError(f"Name the function that returns the Workload too, as in {model}:build.")
    raise FlatstepError(
        f"Unknown model {model!r}.{did_you_mean(model, DEFAULTS)} "
        f"Give a preset ({', '.join(DEFAULTS)}), hf:ID_OR_FOLDER or file.py:function."
    )


def _from_root(path: Path, root: Path) -> str:
    """Relative within the root's repository, so that a clone uses its own copy."""
    path, top = path.resolve(), next((each for each in (root, *root.parents) if (each / ".git").exists()), root)
    return os.path.relpath(path, root) if path.is_relative_to(top) else str(path)


def _require_divisible(model: str, tp: int, heads: int | None, kv_heads: int | None) -> None:
    for count, kind in ((heads, "attention heads"), (kv_heads, "key/value heads")):
        if count and count % tp:
            raise FlatstepError(f"tp{tp} does not divide the {count} {kind} of {model}.")


def _locate_recording(folder: str, root: Path, target: Target) -> Path:
    if not (path := (root / folder).resolve()).is_dir():
        raise FlatstepError(
            f"There is no recording in {path}. Recordings stay out of git, so make it again here: "
            "run your training script with FLATSTEP=record."
        )
    for rank in (rank for rank in range(1, target.world_size) if not (path / calls_file(rank)).exists()):
        raise FlatstepError(
            f"The recording in {path} has no part of rank {rank}. If your script has only DDP or fully_shard, use "
            f"--target {target.hardware}: its files serve every rank. Otherwise all ranks must record into one folder."
        )
    return path


def _locate_hf(name: str, root: Path, with_weights: bool) -> Path:
    if not name:
        raise FlatstepError("Give a hub id or a folder after hf:, as in hf:openai-community/gpt2.")
    if importlib.util.find_spec("transformers") is None:
        raise FlatstepError("hf: models need transformers. Install flatstep with its extra: '.[hf]'.")
    if (path := (root / Path(name).expanduser()).resolve()).exists():
        return path
    # File by file, as transformers does, since some mirrors of the hub list no folders.
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(hf_hub_download(name, "config.json")).parent
    except Exception as error:  # the hub client raises its own, httpx's and the system's errors
        raise FlatstepError(
            f"Unknown model {HF}{name}: no such folder, and the hub says: {_first_line(error)}"
        ) from None
    try:
        if with_weights:
            _download_weights(name)
    except Exception as error:
        raise FlatstepError(
            f"{HF}{name} has no safetensors weights that can be had. Download it and name the folder. "
            f"The hub says: {_first_line(error)}"
        ) from None
    return folder


def _download_weights(name: str) -> None:
    from huggingface_hub import errors, hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except errors.EntryNotFoundError:
        index = json.loads(Path(hf_hub_download(name, "model.safetensors.index.json")).read_bytes())
        for shard in sorted(set(index["weight_map"].values())):
            hf_hub_download(name, shard)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
