"""`flatstep skill`."""

from pathlib import Path
from typing import Annotated

import typer

from flatstep.errors import FlatstepError
from flatstep.files.writing import write_files
from flatten.control import command_line as flags

_FOLDERS = (".agents/skills", ".claude/skills")  # Claude Code looks in the second, and most other agents in the first


def skill_command(
    to: Annotated[
        list[Path] | None, typer.Option(help=f"A folder of skills. Default: {' and '.join(_FOLDERS)}.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a SKILL.md that differs.")] = False,
    root: flags.RootFlag = Path(),
) -> None:
    """Put the instructions for a coding agent into this project, in the Agent Skills format."""
    from agent.llm.templates import Templates

    text = Templates(None).render("SKILL.md.jinja").encode()
    files = [root.expanduser() / Path(folder).expanduser() / "flatstep/SKILL.md" for folder in to or _FOLDERS]
    for file in files:
        if file.exists() and file.read_bytes() != text and not force:
            raise FlatstepError(f"{file} has been edited, or is from another version. --force replaces it.")
    write_files(dict.fromkeys(files, text))
    for file in files:
        print(f"Wrote {file}")
