"""The folder in which `attach` leaves a model and its first calls. It holds the user's data, so git never gets it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from flatstep.errors import FlatstepError
from flatstep.files.damage import require_format
from flatstep.files.size import Point
from flatstep.files.sizes import Form
from flatstep.files.update import Update

FORMAT = 2
FACTS_FILE = "recording.json"
RECORD_AGAIN = "Run your training script with FLATSTEP=record to make it again."


def model_file(rank: int) -> str:
    """Each rank that takes part in a call saves its own part of the model, and of the calls."""
    return f"model_rank{rank}.pt" if rank else "model.pt"


def calls_file(rank: int) -> str:
    return f"calls_rank{rank}.pt" if rank else "calls.pt"


class Recording(BaseModel):
    """What can be known of one without torch."""

    format: int = FORMAT
    conditions: dict[str, Any]
    python: str | None = None
    """Its version, since the script's own classes are saved as bytecode. Older recordings lack this and the next."""
    subject: str | None = None
    """A checksum of what tells this model and its calls from those of another script."""
    import_path: list[str]
    """Where the script found its own modules. A relative path starts at the recording's folder."""
    modules: list[str]
    """Those that define the model's classes."""
    form: Form | None = None
    """If the calls differed in size."""
    seen: list[tuple[Point, int]] = []
    """Those sizes, each with its number of calls."""
    update: Update | None = None
    """If the script has attached an optimizer."""

    @classmethod
    def read(cls, folder: Path) -> "Recording":
        try:
            recording = cls.model_validate_json((folder / FACTS_FILE).read_bytes())
        except (OSError, ValidationError):
            raise FlatstepError(f"The recording in {folder} is not whole. {RECORD_AGAIN}") from None
        require_format(folder / FACTS_FILE, recording.format, FORMAT)
        return recording

    def import_folders(self, folder: Path) -> list[str]:
        return [str((folder / each).resolve()) for each in self.import_path]
