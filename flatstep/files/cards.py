"""The label by which a target names a kind of GPU."""

import re
from typing import NamedTuple


class Card(NamedTuple):
    """A GPU, as torch names it."""

    name: str
    architecture: str

    @property
    def label(self) -> str:
        words = name_words(self.name)
        return f"{next((word for word in words if re.search('[0-9]', word)), words[-1])}-{self.architecture}"

    def has_label(self, label: str) -> bool:
        model, architecture = label.split("-")
        words = name_words(self.name)
        spellings = {*words, *map(str.__add__, words, words[1:])}  # "RTX 4090" is 4090 or rtx4090
        return model in spellings and architecture == self.architecture


def name_words(device_name: str) -> list[str]:
    """Cards are matched on whole words, or an H20 would pass for an H200."""
    return re.findall(r"[a-z0-9]+", device_name.lower())
