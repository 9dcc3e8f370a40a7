"""The files of `prompts/`, or the user's own in their place."""

from pathlib import Path
from typing import Any

import jinja2

from flatstep.errors import FlatstepError

# By path and not by import: a user's project may well have a `prompts` of its own.
PROMPTS = Path(__file__).resolve().parents[2] / "prompts"


class Templates:
    """A `.jinja` file is a strict template. A `.md` file is plain text, which a template reads with `text(name)`."""

    def __init__(self, own: Path | None) -> None:
        self._own = own
        self._loader = jinja2.FileSystemLoader([*filter(None, [own]), PROMPTS], encoding="utf-8-sig")
        self._environment = jinja2.Environment(
            loader=self._loader, undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
        )
        self._environment.globals["text"] = lambda name: self._loader.get_source(self._environment, name)[0]
        if own:
            self._check(own)

    def render(self, name: str, **values: Any) -> str:
        try:
            return self._environment.get_template(name).render(values)
        except (jinja2.TemplateError, TypeError, UnicodeError) as error:
            raise FlatstepError(f"Cannot fill {name} from {self._own or PROMPTS}: {error}") from None

    def _check(self, own: Path) -> None:
        """Say what is wrong now, and not after flattening and the rewrites."""
        names = sorted(path.name for path in PROMPTS.iterdir())
        if not own.is_dir():
            raise FlatstepError(f"--prompts takes a folder, and {own} is none.")
        if not (replaced := [name for name in names if (own / name).exists()]):
            raise FlatstepError(f"{own} has none of {', '.join(names)}.")
        for name in replaced:
            try:
                source = self._loader.get_source(self._environment, name)[0]
                self._environment.parse(source if name.endswith(".jinja") else "")
            except (jinja2.TemplateError, UnicodeError) as error:
                line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
                raise FlatstepError(f"{own / name}{line}: {error}") from None
