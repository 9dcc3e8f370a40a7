"""What was recorded beside the rank files when they were traced."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator

from flatstep.errors import FlatstepError
from flatstep.files.concealing import concealed, concealed_path
from flatstep.files.conflicts import require_no_conflict
from flatstep.files.damage import how_to_restore, require_format
from flatstep.files.layout import Layout
from flatstep.files.rank_files import RankFiles, manifest_name
from flatstep.files.settings import Settings
from flatstep.files.size import Point
from flatstep.files.sizes import Sizes, volume
from flatstep.files.target import Target
from flatstep.files.update import Update

FORMAT = 1
COSTLY_FLOPS = {"cpu": 4e9, "cuda": 2e13}
"""From here on, a step's arithmetic takes longer than all that is done around a call to check it."""


def _without_texts(described: dict[str, str]) -> dict[str, str]:
    return {path: concealed(text) for path, text in described.items()}


class Surroundings(BaseModel):
    """What a step reads outside its model and its own functions."""

    variables: list[str] = []
    """Of the environment."""
    files: list[str] = []
    library_globals: list[str] = []
    """Each as `module:name`."""

    @field_validator("library_globals")
    @classmethod
    def _find_the_presets(cls, names: list[str]) -> list[str]:
        """Manifests of the first releases have them in another package."""
        return [re.sub(r"^flatten\.models\.", "flatstep.workloads.models.", name) for name in names]


class Assumed(BaseModel):
    """The state of Python under which a step was traced; see `flatstep.training.runtime.assumptions`."""

    reads: list[str]
    """The names of the attributes that the step reads."""
    changing: list[str]
    """The paths of the values that the eager step itself changes. A rank file leaves them alone."""
    values: dict[str, str]
    hooks: dict[str, str]
    surroundings: Surroundings = Surroundings()

    @field_validator("values")
    @classmethod
    def _conceal(cls, values: dict[str, str]) -> dict[str, str]:
        return {concealed_path(path): concealed(text, path) for path, text in values.items()}


class Halves(BaseModel):
    """What the `forward` and `backward` of a recorded workload's file take and give. See `flatstep.files.uses`."""

    call: dict[str, str]
    """The model's arguments by path, as `flatstep.workloads.parts` describes them."""
    autocast: str | None
    """What the script calls the model under, as `flatstep.workloads.casting` describes it."""
    outputs: list[str]
    fixed_outputs: list[str]
    """Those that do not require a gradient."""
    saved_outputs: list[str]
    """Those whose memory `backward` reads."""
    grad_outputs: dict[str, Layout]
    """The outputs that the script sends a gradient into, with that gradient's layout."""
    uses: list[str]
    """The keys of `backward`'s gradients. Those of one tensor are in the order in which autograd adds them up."""
    has_tape: bool = False
    """Whether the model's Python can run on placeholders. Otherwise the guards of `Manifest.assumed` stand for it."""
    idle_numbers: list[str] = []
    """The whole numbers among the arguments whose values the model does not use."""
    method: str = "forward"
    """The method of the model that the script calls."""
    can_pause: bool = False
    """Whether the gate has held `backward` to finishing each gradient before it puts that into `grads`."""
    reads_grads: bool = False
    """Whether the model's backward pass looks at `.grad`, to add to it. The file holds only while there is none."""
    compiled: dict[str, list[str]] = {}
    """The names of the script's compiled functions that the file calls, each with the functions that it is passed."""
    call_by_rank: dict[str, list[str]] = {}
    """The entries of `call` that differ between the ranks, such as a rank's own number. None is a tensor's."""

    _conceal = field_validator("call")(_without_texts)

    def call_on(self, rank: int) -> dict[str, str]:
        return self.call | {name: texts[rank] for name, texts in self.call_by_rank.items()}


class Origin(BaseModel):
    """Where one promotion came from."""

    key: str
    """What its last patch is known by, in every file that this patch is carried to."""
    idea: str
    """That patch's idea."""
    patches: int
    """How many patches it holds. Built-in rewrites count as none."""


class Manifest(BaseModel):
    """What the rank files take and assume, and the conditions under which they were proven."""

    format: int = FORMAT
    target: str
    settings: Settings
    conditions: dict[str, Any]
    """What the bits depend on besides the code; see `flatstep.workloads.conditions`."""
    flops_per_rank: float
    """The model's FLOPs in one step, for one device. Recomputation does not count."""
    measured_peak_tflops: float
    """One rank's peak, for a device that has no published one."""
    compute_dtype: str
    loss_dtype: str
    params: dict[str, Layout]
    """Rank 0's parameters (its shards of them), buffers and batch, as `step` takes them."""
    buffers: dict[str, Layout]
    batch: dict[str, Layout]
    splits: dict[str, str]
    """How each sharded parameter is laid out over the ranks."""
    batch_constants: dict[str, str]
    """What in the batch is no tensor, by its repr or by a text's checksum. The trace has these values built in."""
    frozen: list[str]
    """The parameters that do not require a gradient."""
    eval_modules: list[str]
    """The modules that were not in train mode. The model itself is ""."""
    blocks: list[str]
    written: list[str] | None = None
    """The parameters, buffers and batch entries that the step writes to. Older manifests lack this and the next."""
    assumed: Assumed | None = None
    halves: Halves | None = None
    """Of a recorded workload alone."""
    sizes: Sizes | None = None
    """Where some sizes change from call to call."""
    update: Update | None = None
    """Where an optimizer was recorded with the model."""
    origins: dict[str, Origin] | None = None
    """Of the optimized files' promotions, by their line in the header."""
    plain_tensors: list[str] | None = None
    """The further entries of `weights`; see `flatstep.training.runtime.plain_tensors`."""

    _conceal = field_validator("batch_constants")(_without_texts)

    @property
    def is_costly(self) -> bool:
        """Whether a step is worth saving. Most checks of such a step are made on a part of it."""
        return self.flops_per_rank >= COSTLY_FLOPS[Target.parse(self.target).device_type]

    @property
    def allows_skipping(self) -> bool:
        """Whether the forward half may leave rows out. It must be free to run again, and its outputs to come late."""
        return bool(self.halves and self.halves.has_tape and not (self.halves.autocast or self.written))

    @property
    def cheap_sizes(self) -> Point | None:
        """For a costly step, the smallest sizes that were traced to the ops of the typical ones. None is those."""
        return min(self.sizes.samples, key=volume) if self.sizes and self.is_costly else None

    @classmethod
    def of(cls, files: RankFiles) -> "Manifest":
        return cls.model_validate_json(files.support[manifest_name(files.name)])

    def within(self, files: RankFiles) -> RankFiles:
        """`files` with this manifest in place of their own."""
        return replace(files, support=files.support | {manifest_name(files.name): self.text().encode()})

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        advice = how_to_restore(path)
        try:
            data = path.read_bytes()
            require_no_conflict(path, data)
            values = json.loads(data)
            if isinstance(values, dict):
                require_format(path, values.get("format"), FORMAT)
            return cls.model_validate(values)
        except OSError as error:
            raise FlatstepError(f"Cannot read {path}: {error.strerror}. {advice}") from None
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"])) or "the manifest"
            problem = f"it lacks the key {key}" if first["type"] == "missing" else f"{key}: {first['msg']}"
            raise FlatstepError(f"Cannot read {path}: {problem}. {advice}") from None
        except ValueError as error:
            raise FlatstepError(f"Cannot read {path}: it is cut short, or no JSON ({error}). {advice}") from None

    def text(self) -> str:
        """JSON with a line for each entry, which reads well in a diff."""
        return _lines_of(self.model_dump(exclude={key for key, value in self if value is None}), "") + "\n"


def _lines_of(value: Any, indent: str) -> str:
    if not (isinstance(value, dict) and value):
        return json.dumps(value)
    entries = (f"{indent}  {json.dumps(key)}: {_lines_of(item, indent + '  ')}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}"


def changed_conditions(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"{key} is {current.get(key)}, was {recorded.get(key)}"
        for key in recorded | current
        if recorded.get(key) != current.get(key)
    ]
