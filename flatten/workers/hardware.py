"""Refuse a target on any hardware but the one that its label names."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

from flatstep.errors import FlatstepError
from flatstep.files.cards import Card
from flatstep.files.target import Target

# torch is asked, because it alone knows what it can use; in a process of its own, to keep it out of ours.
_LIST_CARDS = """
import json, torch
cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
def architecture(card):
    return card.gcnArchName.split(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"
print(json.dumps([torch.__version__, [[card.name, architecture(card)] for card in cards]]))
"""


def require_hardware(target: Target, cards: int | None = None) -> None:
    """`cards` is how many are needed, if not one for each rank."""
    if target.device_type != "cpu":
        check_cards(target, *_visible_cards(), cards)


def first_label() -> str:
    """The target for the first card alone, such as h100-sm90."""
    cards, torch_version = _visible_cards()
    if not cards:
        raise FlatstepError(f"This needs a GPU, and torch {torch_version} sees none.")
    return cards[0].label


def _visible_cards() -> tuple[list[Card], str]:
    """With torch's version."""
    listing = subprocess.run([sys.executable, "-P", "-c", _LIST_CARDS], capture_output=True, text=True)
    if listing.returncode:
        raise FlatstepError(f"torch could not list this machine's GPUs:\n{listing.stderr[-500:]}")
    torch_version, found = json.loads(listing.stdout.splitlines()[-1])
    return [Card(*card) for card in found], torch_version


def check_cards(target: Target, cards: list[Card], torch_version: str, needed: int | None = None) -> None:
    """Rank i runs on card i, so the first `world_size` visible cards must all be the named one."""
    needed = 1 if target.one_card else needed or target.world_size
    used = cards[:needed]
    if len(used) == needed and all(card.has_label(target.hardware) for card in used):
        return
    found = ", ".join(f"{n} x {card.name} ({card.architecture})" for card, n in Counter(cards).items())
    model, architecture = target.hardware.split("-")
    on_cpu = replace(target, hardware="cpu", one_card=False)
    raise FlatstepError(
        f"Target {target} needs {needed} x {model.upper()} ({architecture}); "
        f"found {found or 'no GPU'} with torch {torch_version}. "
        f"To run the same parallelism on this machine's CPU, try --target {on_cpu}."
    )
