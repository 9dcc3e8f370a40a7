"""A workload's settings, and the TOML file that stores them."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import tomlkit
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from tomlkit.exceptions import TOMLKitError

from flatstep.errors import FlatstepError, did_you_mean
from flatstep.files.conflicts import require_no_conflict
from flatstep.files.model_names import spell_model
from flatstep.files.ranges import parse_ranges, ranges_text

FORMAT = 1

_DTYPE_ALIASES = {"fp32": "float32", "f32": "float32", "bf16": "bfloat16"}

Count = Annotated[int, Field(gt=0, strict=True)]


class Settings(BaseModel):
    """All that decides what a workload computes. A change of these means a new trace."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    model: str
    """A preset, `hf:ID_OR_FOLDER` or `file.py:function`. Relative paths start at the root."""
    seq_len: Count | None = None
    """Tokens in a sequence."""
    batch_size: Count | None = None
    """Sequences that one data-parallel rank takes in a step."""
    sizes: str | None = None
    """The sizes that change from call to call, with their ranges: `B=1..8,T=17..256`."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The dtype of the weights and the computation. Unset, a model of your own stays as it is built."""
    mixed_precision: bool = False
    """With fsdp: keep shards and reduce gradients in float32, and compute in `dtype`."""
    ac: Literal["none", "selective", "full"] = "none"
    """Activation checkpointing of each block. `selective` saves the results of some ops."""
    ac_save: tuple[str, ...] | None = None
    """Those ops: ATen's names, `matmul` or `attention`. Unset, it is the last two."""
    autocast: bool = False
    """Run the forward pass and the loss under bfloat16 autocast."""
    recipe: Literal["bf16", "fp8_rowwise"] | None = None
    """Of `grouped_mm` and `moe_layer`: how their matmuls are computed."""
    shape: tuple[Count, Count, Count, Count] | None = None
    """Of `grouped_mm` and `moe_layer`, as MxKxNxG: rows, input width, output or FFN width, and groups."""
    threads: Count = 1
    """Threads per rank. On a CPU the bits depend on it."""
    peak_tflops: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """One device's peak for MFU, in place of the published or measured figure."""

    @field_validator("dtype", "ac", "recipe", mode="before")
    @classmethod
    def _spell_canonically(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        word = value.strip().lower().removeprefix("torch.")
        return _DTYPE_ALIASES.get(word, word) if info.field_name == "dtype" else word.replace("-", "_")

    @field_validator("model")
    @classmethod
    def _spell_model(cls, value: str) -> str:
        return spell_model(value)

    @field_validator("sizes", mode="before")
    @classmethod
    def _spell_sizes(cls, value: Any) -> str | None:
        return None if value is None else ranges_text(parse_ranges(value))

    @field_validator("ac_save", mode="before")
    @classmethod
    def _list_ops(cls, value: Any) -> Any:
        words = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(words, list | tuple):
            return value
        return [str(word).strip().lower().removeprefix("aten.").removesuffix(".default") for word in words]

    @field_validator("shape", mode="before")
    @classmethod
    def _list_sizes(cls, value: Any) -> Any:
        sizes = [int(size) for size in re.findall(r"-?\d+", value)] if isinstance(value, str) else value
        if sizes is not None and not (isinstance(sizes, list | tuple) and len(sizes) == 4):
            raise ValueError("give four sizes, as MxKxNxG")
        return sizes

    def differences(self, other: "Settings") -> list[str]:
        """What would make a trace under `other` another trace, as `key: ours -> theirs`."""
        ours, theirs = (settings.model_dump(exclude={"peak_tflops"}) for settings in (self, other))
        return [
            f"{key}: {ours.get(key)} -> {theirs.get(key)}" for key in ours | theirs if ours.get(key) != theirs.get(key)
        ]


def validate_settings(values: dict[str, Any], origin: str) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        # A misspelt key also shows as a missing one, and the misspelling is the one to name.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            reason = f"unknown key {key!r}.{did_you_mean(key, Settings.model_fields)}"
        elif problem["type"] == "missing":
            reason = f"the key {key!r} is missing."
        else:
            why = problem["msg"].replace("Input", "it", 1).removeprefix("Value error, ")
            reason = f"{key} = {problem['input']!r}: {why}."
        raise FlatstepError(f"{origin}: {reason}") from None


def read_settings(path: Path) -> Settings:
    document = parse_toml(path)
    values = {key: document.unwrap()[typed] for key, typed in _keys(document, path).items()}
    version = values.pop("format", FORMAT)
    if version != FORMAT:
        raise FlatstepError(f"{path} has format {version!r}; this flatstep reads format {FORMAT}.")
    return validate_settings(values, str(path))


def settings_text(settings: Settings, path: Path) -> str:
    """The text to store at `path`. A file that is there keeps its comments and its order."""
    values = settings.model_dump(exclude_none=True)
    if not path.exists():
        return tomlkit.dumps({"format": FORMAT, **values})
    document, stored = parse_toml(path), read_settings(path).model_dump()
    typed = _keys(document, path)
    document.update({typed.get(key, key): value for key, value in values.items() if value != stored.get(key)})
    return document.as_string()


def spell_key(typed: str) -> str:
    return re.sub(r"[- ]", "_", typed.strip().lower())


def _keys(document: tomlkit.TOMLDocument, path: Path) -> dict[str, str]:
    """Each key as it was typed, by its own spelling: `Seq-Len` is seq_len."""
    keys: dict[str, str] = {}
    for typed in document:
        key = spell_key(typed)
        if keys.setdefault(key, typed) != typed:
            raise FlatstepError(f"{path} sets {key} twice, as {keys[key]} and as {typed}.")
    return keys


def parse_toml(path: Path) -> tomlkit.TOMLDocument:
    try:
        require_no_conflict(path, data := path.read_bytes())
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
        return tomlkit.parse(data.decode("utf-16" if is_wide else "utf-8-sig"))
    except UnicodeDecodeError:
        raise FlatstepError(f"{path} is not UTF-8 text, as TOML must be.") from None
    except TOMLKitError as error:
        raise FlatstepError(f"{path} is not valid TOML: {error}") from None
