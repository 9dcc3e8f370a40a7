"""The files that exist in a sandbox, as bubblewrap's arguments or as Landlock's rules. Whatever is not named is out."""

import functools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlparse

from flatstep import home
from flatten.kit.library import find_compiler

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/opt", "/nix/store", "/sys")
# Not all of /etc: root owns the keys and passwords there, and can read them with no capability.
_ETC = ("ld.so.cache", "alternatives", "passwd", "hosts", "resolv.conf", "nsswitch.conf", "nccl.conf", "libibverbs.d")
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "LIBRARY_PATH", "CPATH", "CPLUS_INCLUDE_PATH", "CUDA_HOME")
_TOOLS = ("sh", "sleep", "cc", "as", "ld", "ninja", "nvcc", "compute-sanitizer")
_PARTS_OF_A_TOOL = ("bin", "lib", "lib64", "libexec", "include", "nvvm", "targets", "*-linux-*")

_Paths = tuple[Path, ...]
_Kind = Literal["empty", "hidden", "link", "readable", "writable"]


def mounts(needed: Iterable[Path], granted: Iterable[Path], writable: Mapping[Path, Path], empty: Path) -> list[str]:
    """`needed` and `granted` can be read, but of a `needed` folder such as the home folder, only the Python code.

    `writable` maps places in the sandbox to the real folders behind them. `empty` is hidden, wherever it lies.
    """
    private, hidden, readable = _chosen(needed, granted, empty)
    sources = {str(_real(place)): str(source) for place, source in writable.items()}
    arguments: list[str] = []
    for option, *paths in _steps(private, hidden, readable, tuple(writable)):
        arguments += [option, *([sources[paths[0]]] if option == "--bind" else []), *paths]
    return [*arguments, "--dir", str(Path.cwd())]


def allowed(needed: Iterable[Path], granted: Iterable[Path], empty: Path) -> tuple[list[Path], list[Path]]:
    """The same files for Landlock: those that can be read with all below them, and the folders that can be listed.

    Its rules cannot take anything back. So of a folder that holds a hidden path, each other entry is allowed.
    """
    private, hidden, chosen = (set(map(_real, each)) for each in _chosen(needed, granted, empty))
    holes = (private | hidden) - chosen
    around_holes = {parent for hole in holes for parent in hole.parents}
    readable, listable, waiting = [], [], list(chosen)
    for path in waiting:
        if path in around_holes:
            listable.append(path)
            waiting += [each for each in path.iterdir() if each not in holes and not each.is_symlink()]
        else:
            readable.append(path)
    return readable, listable


def _chosen(needed: Iterable[Path], granted: Iterable[Path], empty: Path) -> tuple[_Paths, _Paths, _Paths]:
    """The folders that are the user's own, the secrets within what is readable, and what is readable."""
    private = (Path.home(), Path("/tmp"), Path("/var/tmp"), Path(tempfile.gettempdir()), empty)
    too_wide = {_real(each) for each in (*private, Path("/"), Path("/home"), Path.home() / ".local")}
    readable = list(granted)
    for path in (*_installed(), *needed):
        readable += _python_code_in(path) if _real(path) in too_wide else [path]
    readable = [path for path in dict.fromkeys(readable) if os.path.exists(path)]  # noqa: PTH110 (Path's can raise)
    return private, tuple(path for folder in readable for path in _secrets_in(folder)), tuple(readable)


@functools.lru_cache(maxsize=4)  # it takes as long as bubblewrap does, and seldom changes from team to team
def _steps(private: _Paths, hidden: _Paths, readable: _Paths, writable: _Paths) -> list[list[str]]:
    """Each is an option with its paths, except that `--bind` lacks its source."""
    kinds: dict[Path, _Kind] = {_real(path): "empty" for path in private}
    kinds |= {_real(path): "hidden" for path in hidden}
    kinds |= {link: "link" for path in (*readable, *private, *writable) for link in _links_to(path)}
    kinds |= {_real(path): "readable" for path in readable}
    kinds |= {_real(path): "writable" for path in writable}
    kinds.pop(Path("/"), None)

    steps: list[list[Path | str]] = []
    for path, kind in sorted(kinds.items()):  # a folder comes before what is in it
        is_there = next((kinds[each] for each in path.parents if each in kinds), "empty") == "readable"
        match kind, is_there:
            case "writable", _:
                steps.append(["--bind", path])
            case "readable", False:
                steps.append(["--ro-bind", path, path])
            case "link", False:
                steps.append(["--symlink", path.readlink(), path])
            case "empty", False:
                steps.append(["--dir", path])
            case "empty" | "hidden", True if path.exists():
                steps.append(["--tmpfs", path] if path.is_dir() else ["--ro-bind", os.devnull, path])
    return [list(map(str, step)) for step in steps]


@functools.cache
def _real(path: Path) -> Path:
    return path.resolve()


@functools.cache
def _installed() -> list[Path]:
    """The system, Python with its packages, and the compilers, wherever they lie."""
    names = [*_SYSTEM, *(f"/etc/{name}" for name in _ETC), sys.prefix, sys.base_prefix, *sys.path]
    names += [name for variable in _SEARCH_PATHS for name in os.environ.get(variable, "").split(os.pathsep)]
    paths = [home.HOME, *(Path(name).absolute() for name in names if name), *_editable_packages()]
    for found in filter(None, map(shutil.which, (sys.executable, *_TOOLS, *(find_compiler() or ())))):
        paths.append(tool := Path(found).absolute())
        if (folder := tool.resolve().parent).name == "bin" and not folder.is_relative_to("/usr"):
            paths += [part for pattern in _PARTS_OF_A_TOOL for part in folder.parent.glob(pattern)]
    return paths


def _editable_packages() -> Iterator[Path]:
    """`pip install -e` does not always put the folder on `sys.path`."""
    for record in (each for folder in sys.path for each in Path(folder).glob("*.dist-info/direct_url.json")):
        origin = json.loads(record.read_bytes())
        if origin.get("dir_info", {}).get("editable"):
            yield Path(unquote(urlparse(origin["url"]).path))


def _python_code_in(folder: Path) -> list[Path]:
    return [*folder.glob("*.py"), *(file.parent for file in folder.glob("*/__init__.py"))]


def _secrets_in(folder: Path) -> list[Path]:
    """git's config can hold a token, and so can a project's .env. A folder of that name is a virtual environment.

    Recordings hold the user's data, and a team gets only the one that it runs on.
    """
    try:
        names = os.listdir(folder)  # noqa: PTH208 (Path's is slower)
    except OSError:  # it is a file, or cannot be listed
        return []
    found = [folder / name for name in names if name == ".git" or (name[:4] == ".env" and (folder / name).is_file())]
    return [*found, *(folder.glob("targets/*/recordings") if "targets" in names else ())]


def _links_to(path: Path) -> Iterator[Path]:
    """The symbolic links on the way to `path`. Folders are mounted where they really lie, and these lead there."""
    for step in (path, *path.parents):
        if step.is_symlink():
            yield (link := step.parent.resolve() / step.name)
            yield from _links_to(link.parent / link.readlink())
