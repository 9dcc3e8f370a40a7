"""Give every machine the model, with no shared file system."""

import os
from itertools import compress
from pathlib import Path

from flatstep.errors import FlatstepError
from flatstep.files.model_names import HF
from flatstep.files.presets import DEFAULTS
from flatstep.files.stored import StoredWorkload
from flatten.workers.pool import Pool

_MOST_BYTES, _MOST_FILE_BYTES = 64 << 20, 1 << 20
_SUFFIXES = (".py", ".json", ".toml", ".yaml", ".yml")
_NOT_CODE = ("targets", "runs", "sweeps", "profiles", "node_modules")


def model_by_machine(located: str, stored: StoredWorkload, pool: Pool) -> list[str]:
    """The model's located name on each machine, from the controller's. Code and configs are sent; weights are not."""
    machines = stored.machines.nnodes
    if machines == 1 or located in DEFAULTS:
        return [located] * machines
    if located.startswith(HF):
        path = Path(located.removeprefix(HF))
        if path.is_dir() and any(path.glob("*.safetensors")):
            return [located, *pool.ask_machines(do="locate", model=stored.settings.model, target=str(stored.target))]
        files, name = {"config.json": (path if path.is_file() else path / "config.json").read_bytes()}, f"{HF}{{}}"
    else:
        file, _, function = located.rpartition(":")
        files, name = _code_beside(Path(file)), f"{{}}/{Path(file).name}:{function}"
    return [located, *[name.replace("{}", str(pool.share(files)), 1)] * (machines - 1)]


def _code_beside(file: Path) -> dict[str, bytes]:
    """The modules and the small configs in its folder and below, without environments and flatstep's own files."""
    folder, paths = file.parent, []
    for inner, folders, names in os.walk(folder):
        is_code = (name.isidentifier() and name not in _NOT_CODE for name in folders)
        folders[:] = [name for name in compress(folders, is_code) if not Path(inner, name, "pyvenv.cfg").exists()]
        found = (Path(inner, name) for name in names if name.endswith(_SUFFIXES) and not name.startswith("."))
        paths += [path for path in found if path.is_file() and path.stat().st_size < _MOST_FILE_BYTES]
    if sum(path.stat().st_size for path in paths) > _MOST_BYTES:
        raise FlatstepError(
            f"The code in {folder} is too much to send to other machines. Move {file.name} to its own folder."
        )
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
