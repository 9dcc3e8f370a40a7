"""Take layers out of a tape, as a short step takes them out of a file's loops; see `flatstep.files.layer_loops`."""

from collections.abc import Collection, Sequence
from itertools import groupby

from flatstep.files.tape import Key, TapedCall
from flatstep.training.witnessing.keys import WEIGHT, texts_in


def shortened(
    calls: Sequence[TapedCall], layers: Sequence[str], skipped: Collection[str]
) -> tuple[dict[int, TapedCall], dict[str, str]]:
    """The calls that remain, by their number, and what stands for each tensor that is no longer made.

    The layers of a loop make the same calls. So a run of skipped ones is cut out from the place where the layer before
    them ends, and what they would have made is that layer's. A tape shows only where a layer last uses a weight.
    If the cut is wrong, the short steps differ, and the whole step is checked instead.
    """
    weights = [[text.removeprefix(WEIGHT) for text in texts_in(call.key) if text.startswith(WEIGHT)] for call in calls]
    ends = {layer: at for at, used in enumerate(weights) for x in used for layer in layers if x.startswith(layer)}
    kept, names, end = dict(enumerate(calls)), dict[str, str](), 0
    for is_skipped, group in groupby(sorted(ends, key=ends.__getitem__), skipped.__contains__):
        run = list(group)
        start, end = end + 1, ends[run[-1]]
        if not is_skipped:
            continue
        length = end + 1 - start
        while not (weights[start] or weights[start + length]) and calls[start].key[0] == calls[start + length].key[0]:
            start += 1
        for at in range(start, start + length):
            twin = calls[at - length // len(run)].described
            names |= {name: names.get(x, x) for (name, _), (x, _) in zip(kept.pop(at).described, twin, strict=False)}
    return {at: TapedCall(*_renamed(call, names)) for at, call in kept.items()}, names


def _renamed(key: Key, names: dict[str, str]) -> Key:
    if isinstance(key, tuple):
        return tuple(_renamed(item, names) for item in key)
    return names.get(key, key)
