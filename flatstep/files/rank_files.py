"""The files of one workload in one folder: a rank file for each rank, and what lies beside them."""

import difflib
import math
import re
import zlib
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

from flatstep.errors import FlatstepError
from flatstep.files.writing import write_files

FORMAT = 2
UNVERIFIED = "# Unverified: a dry run wrote this. It has not been compared with eager."
CONSTANTS_BEGIN = "# Rank constants: the only lines that differ between ranks. Do not edit."
CONSTANTS_END = "# End of rank constants."

_CONSTANTS = re.compile(rf"^{re.escape(CONSTANTS_BEGIN)}\n.*?^{re.escape(CONSTANTS_END)}$", re.M | re.S)
_HEADER = re.compile(r"(# MFU: .*\n)*")


def estimate_tokens(text: str) -> int:
    """Rank files are dense with digits and brackets, so this is on the high side for prose."""
    return math.ceil(len(text) / 2.3)


def rank_file_name(name: str, rank: int) -> str:
    return f"{name}_rank{rank}.py"


def manifest_name(name: str) -> str:
    return f"{name}_manifest.json"


def kit_name(name: str) -> str:
    return f"{name}_kit.py"


def kit_header_name(name: str) -> str:
    return f"{name}_kit.h"


def constants_name(name: str) -> str:
    return f"{name}_constants.pt"


def tape_name(name: str) -> str:
    return f"{name}_tape.json"


def support_names(name: str) -> list[str]:
    """Of the files that may lie beside the rank files."""
    return [spell(name) for spell in (manifest_name, kit_name, kit_header_name, constants_name, tape_name)]


def kit_beside(rank_file: str) -> str:
    """The name of the kit that belongs to a rank file of this name."""
    return kit_name(rank_file.rpartition("_rank")[0])


def manifest_beside(rank_file: Path) -> Path:
    return rank_file.with_name(manifest_name(rank_file.name.rpartition("_rank")[0]))


def tape_beside(rank_file: Path) -> Path:
    return rank_file.with_name(tape_name(rank_file.name.rpartition("_rank")[0]))


def read_source(path: Path) -> tuple[str, str]:
    """A rank file's MFU header and the code below it."""
    try:
        return split_header(path.read_text("utf-8-sig"))
    except OSError as error:
        raise FlatstepError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise FlatstepError(f"{path} is not UTF-8 text.") from None


def split_header(text: str) -> tuple[str, str]:
    header = _HEADER.match(text)
    assert header
    return header[0], text[header.end() :]


def checksum_of_body(path: Path) -> int:
    """It is the same for the files of all ranks."""
    return zlib.crc32(_CONSTANTS.sub("", read_source(path)[1]).encode())


@dataclass(frozen=True)
class RankFiles:
    """The contents of one such folder."""

    name: str
    sources: tuple[str, ...]
    """Each rank's code, without the header."""
    support: dict[str, bytes]
    """The manifest, the kernel kit, and any tensor constants and tape, by file name."""
    header: str = ""
    """One MFU line for each promotion, newest first."""

    @classmethod
    def read(cls, folder: Path, name: str, world_size: int) -> "RankFiles":
        parts = [read_source(folder / rank_file_name(name, rank)) for rank in range(world_size)]
        beside = [folder / file for file in support_names(name)]
        support = {path.name: path.read_bytes() for path in beside if path.exists()}
        return cls(name, tuple(source for _, source in parts), support, header=parts[0][0])

    def contents(self, folder: Path) -> dict[Path, bytes]:
        files = {folder / file: data for file, data in self.support.items()}
        for rank, source in enumerate(self.sources):
            files[folder / rank_file_name(self.name, rank)] = (self.header + source).encode()
        return files

    def write(self, folder: Path) -> Path:
        write_files(self.contents(folder))
        return folder

    @property
    def text(self) -> str:
        """Rank 0's file, which is the one that people and models edit."""
        return self.header + self.sources[0]

    @property
    def digest(self) -> str:
        """Names the code of all ranks, whatever the header says."""
        return sha256("\0".join(self.sources).encode()).hexdigest()[:16]

    def diff(self, other: "RankFiles") -> str:
        """The unified diff of rank 0's file that leads to `other`."""
        file = rank_file_name(self.name, 0)
        old, new = (files.text.removesuffix("\n").split("\n") for files in (self, other))
        return "\n".join(difflib.unified_diff(old, new, file, file, lineterm="")) + "\n"

    def edits_constants(self, edited: str) -> bool:
        """Whether `edited` changes what `carry_over` would overwrite."""
        theirs, ours = _CONSTANTS.search(edited), _CONSTANTS.search(self.sources[0])
        return bool(theirs and ours and theirs[0] != ours[0])

    def carry_over(self, edited: str) -> "RankFiles":
        """These files with an edited copy of rank 0's code on every rank, each with its own constants."""

        def for_rank(source: str) -> str:
            theirs, ours = _CONSTANTS.search(edited), _CONSTANTS.search(source)
            return edited[: theirs.start()] + ours[0] + edited[theirs.end() :] if theirs and ours else edited

        return replace(self, sources=(edited, *map(for_rank, self.sources[1:])))
