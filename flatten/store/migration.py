"""Take out of stored manifests what earlier releases kept there and no step needs."""

import json
from collections.abc import Callable
from contextlib import suppress

from flatstep.errors import FlatstepError
from flatstep.files.manifest import Manifest
from flatstep.files.rank_files import manifest_name
from flatstep.files.stored import StoredWorkload
from flatten.store.repository import Repository


def conceal_values(stored: StoredWorkload, repository: Repository, say: Callable[[str], None]) -> None:
    """Reading a manifest conceals them. This commits the result, so it speaks only once."""
    migrated = {}
    for path in sorted(stored.folder.rglob(manifest_name(stored.name))):
        with suppress(FlatstepError):  # whoever needs that one reports it
            text = Manifest.read(path).text()
            if _values_in(text.encode()) != _values_in(path.read_bytes()):
                migrated[path] = text.encode()
    if migrated:
        repository.commit(migrated, f"Keep checksums in place of values in the manifests of {stored}")
        say(
            f"The manifests of {stored} held texts and entries of the model's configuration or its arguments, and now "
            "hold checksums. git's history and older folders in runs/ may still have those values, so replace any key "
            "that was among them."
        )


def _values_in(manifest: bytes) -> list[object]:
    fields = json.loads(manifest)
    assumed, halves = fields.get("assumed") or {}, fields.get("halves") or {}
    return [assumed.get("values"), halves.get("call"), fields["batch_constants"]]
