"""Tell quickly whether many containers still hold the very same objects."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat
from operator import getitem, is_
from typing import Any

import torch

# It grows whenever a dict changes. After a step the caches are cold, and this reads one line where a lookup reads four.
_version_of = torch._C._dynamo.guards.dict_version


@dataclass
class _Container:
    table: Any
    length: int | None = None
    keys: list[Any] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)

    def is_current(self) -> bool:
        try:
            is_as_long = self.length is None or len(self.table) == self.length
            return is_as_long and all(map(is_, map(getitem, repeat(self.table), self.keys), self.values))
        except (LookupError, AttributeError, ValueError):  # an entry is gone, or a closure's variable was deleted
            return False


class Watchlist:
    """Of some `entries`, each a container and a key, and of the lengths of some containers."""

    def __init__(self, entries: Iterable[tuple[Any, Any]], sized: Iterable[Any]) -> None:
        containers = {id(table): _Container(table, len(table)) for table in sized}
        for table, key in entries:
            container = containers.setdefault(id(table), _Container(table))
            container.keys.append(key)
            container.values.append(table[key])
        self._empty = [each.table for each in containers.values() if each.length == 0]  # most are, and this is quickest
        changeable = [x for x in containers.values() if x.length != 0 and not isinstance(x.table, tuple | frozenset)]
        self._looked_into = [each for each in changeable if not isinstance(each.table, dict)]
        self._trust([each for each in changeable if isinstance(each.table, dict)])

    def is_current(self) -> bool:
        if sum(map(_version_of, self._dicts)) != self._total:
            # One that has changed may well change on each step, as a script's globals do.
            pairs = list(zip(self._quiet, self._versions, strict=True))
            self._looked_into += [each for each, version in pairs if _version_of(each.table) != version]
            self._trust([each for each, version in pairs if _version_of(each.table) == version])
        return not any(self._empty) and all(map(_Container.is_current, self._looked_into))

    def _trust(self, quiet: list[_Container]) -> None:
        self._quiet, self._dicts = quiet, [each.table for each in quiet]
        self._versions = list(map(_version_of, self._dicts))
        self._total = sum(self._versions)
