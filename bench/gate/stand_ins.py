"""A second session on a recorded workload, whose processes never hold the user's data or weights.

Any text that a candidate makes may spell out what it holds. So all such text that flatstep keeps comes from here.
"""

import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench.side import SIDE_MODULE
from flatstep.files.model_names import RECORDED
from flatstep.files.recording import FACTS_FILE, FORMAT, Recording
from flatten.control.launcher import ignore
from flatten.control.session import Session
from flatten.workers.pool import Sandbox

_JOB = "flatten.jobs.stand_in_data:StandInMaker"


def open_stand_in(real: Session) -> Session:
    """It has workers of its own, so it shares no folder and no build cache with those of `real`. It ends with that."""
    real.status("Making stand-ins for the recorded data, which an LLM must not see")
    stored, source = real.stored, Path(real.model.removeprefix(RECORDED))
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="flatstep-stand-in-"))).resolve()
        with real.pool.shared({}) as written, real.start(_JOB) as maker:
            maker.call("write", folder=str(written))
            folder = Path(shutil.copytree(written, root / "recording"))
        recording = Recording.read(source)
        recording = recording.model_copy(update={"format": FORMAT, "import_path": recording.import_folders(source)})
        (folder / FACTS_FILE).write_text(recording.model_dump_json())
        settings = stored.settings.model_copy(update={"model": f"{RECORDED}{folder}"})
        own = replace(stored, root=root, settings=settings)
        session = stack.enter_context(Session(own, ignore, (SIDE_MODULE,), own_repository=True, status=real.status))
        session.sandbox = real.sandbox and _with_recording(real.sandbox, source, folder)
        real.close_with(stack.pop_all())
    return session


def _with_recording(sandbox: Sandbox, real: Path, stand_in: Path) -> Sandbox:
    needed = [str(stand_in), *(path for path in sandbox.needed[0] if Path(path) != real)]
    return replace(sandbox, needed=[needed])
