"""Feedback that locates a mismatch: which results, how they differ, and where the two files first part."""

import contextlib
from collections import Counter
from typing import Any

from bench.side import Draw, Side
from flatstep.errors import some_of
from flatstep.files.results import LEFT_OUT, LOSS, Digests, differing, is_gradient
from flatten.workers.team import TeamFailure

_DETAILED = 4


def explain_mismatch(
    reference: Side, candidate: Side, draw: Draw, expected: Digests, found: Digests, at_once: bool
) -> str:
    """With `at_once`, the two sides may step at the same time."""
    wrong = differing(expected, found)
    ranks = sorted({rank for ranks in wrong.values() for rank in ranks})
    rank = ranks[0]
    lines = [
        f"{len(wrong)} of {len(expected[0])} results differ, on rank{'s' if len(ranks) > 1 else ''} "
        f"{', '.join(map(str, ranks))}, in call {candidate.calls}. {draw.describe()}".strip()
    ]
    if candidate.is_short:
        lines[0] += " The call ran one layer of each kind."
    # A changed input explains all else, and backward reaches the last gradients first.
    names = [name for name in reversed(wrong) if rank in wrong[name]]
    names.sort(key=lambda name: (is_gradient(name), name != LOSS))
    details = {name: _layout_problem(expected[rank].get(name), found[rank].get(name)) for name in names[:_DETAILED]}
    parting = None
    with contextlib.suppress(TeamFailure):  # a candidate that breaks while it is examined is still a mismatch
        details |= _compare(reference, candidate, draw, rank, [name for name in details if not details[name]])
        parting = _first_differing_value(reference, candidate, draw, rank, at_once)
    lines += [f"- {name} (rank {rank}): {detail or 'differs'}" for name, detail in details.items()]
    if rest := [name for name in wrong if name not in details]:
        lines.append(f"- also: {some_of(rest, 6)}")
    return "\n".join([*lines, *filter(None, [parting])])


def differs_in_values_alone(expected: Digests, found: Digests) -> bool:
    """Otherwise the feedback quotes names or shapes that the candidate has chosen."""
    wrong = differing(expected, found).items()
    return not any(_layout_problem(expected[x].get(name), found[x].get(name)) for name, ranks in wrong for x in ranks)


def _layout_problem(expected: str | None, found: str | None) -> str | None:
    if expected is None or found is None:
        return "it is missing" if found is None else "the reference has no such result"
    if expected == LEFT_OUT:
        return "the incumbent leaves it out of this call, so it must be None here too"
    ours, theirs = expected.rpartition(" ")[0], found.rpartition(" ")[0]
    return f"wrong shape, dtype or strides: expected {ours}, got {theirs}" if ours != theirs else None


def _compare(reference: Side, candidate: Side, draw: Draw, rank: int, names: list[str]) -> dict[str, str]:
    assert candidate.folder
    with candidate.pool.shared({}) as path:
        folder = str(path)
        if candidate.draw != draw:
            candidate.call(draw)
        candidate.team.call("dump", candidate.allowance.setup_s, folder=folder, names=names, rank=rank)
        candidate.release()
        if reference.draw != draw:
            reference.call(draw)
        details: dict[str, str] = reference.team.call("compare", folder=folder, rank=rank)[rank]
    return details


def _first_differing_value(reference: Side, candidate: Side, draw: Draw, rank: int, at_once: bool) -> str | None:
    """Compares the values that both files bind once, under one name, in the same call of one function."""
    if reference.folder is None or draw.part == "update":
        return None

    def start(side: Side) -> None:
        side.team.call("prepare", side.allowance.setup_s, **draw._replace(part="model")._asdict())
        side.team.send("named_values")

    def named_values(side: Side) -> dict[tuple[Any, ...], tuple[int, str]]:
        if not at_once:
            start(side)
        values = side.team.receive(side.allowance.setup_s)[rank]
        side.release()
        keys = [(function, call, name, layout) for (function, call, _), name, layout, _ in values]
        counts = Counter(keys)
        return {key: (value[0][2], value[3]) for key, value in zip(keys, values, strict=True) if counts[key] == 1}

    for side in (reference, candidate) if at_once else ():
        start(side)
    expected = named_values(reference)
    for key, (line, digest) in named_values(candidate).items():
        if key in expected and expected[key][1] != digest:
            function, call, name, _ = key
            return f"The first named value that differs is `{name}`, line {line}, in call {call + 1} of {function}."
    return None
