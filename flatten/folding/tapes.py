"""Make one tape with named sizes of the tapes that were made at several sizes."""

import copy
from collections.abc import Sequence
from typing import Any

from flatstep.files.fitting import Fitter
from flatstep.files.tape import FORMULA, Key, Tape, TapedCall
from flatten.folding.sizes import formula_for


def joined_tape(variants: Sequence[Sequence[Any]], fitter: Fitter | None = None) -> Tape | str:
    """For each variant, `Taper.result` at each of the fitter's samples. A text says why there is no tape."""
    if reason := next((each for samples in variants for each in samples if isinstance(each, str)), None):
        return reason
    fitter, places = copy.deepcopy(fitter), dict[Key, int]()
    try:
        fitted = [_fitted(samples, fitter) for samples in variants]
    except ValueError:
        return "Its torch calls do not follow simply from the named sizes."

    def listed(key: Key, role: Any, result: Key, described: Key) -> TapedCall:
        return TapedCall(key, role, result, [(name, places.setdefault(x, len(places))) for name, x in described])

    calls = [[listed(*call) for call in variant] for variant in fitted]
    return Tape(derived=fitter.derived if fitter else {}, tensors=list(places), variants=calls)


def _fitted(samples: Sequence[Key], fitter: Fitter | None) -> Key:
    """Raises `ValueError`."""
    if all(isinstance(each, list) for each in samples):
        return tuple(_fitted(items, fitter) for items in zip(*samples, strict=True))
    if all(each == samples[0] for each in samples):
        return samples[0]
    assert fitter
    if all(isinstance(each, str) for each in samples):
        samples = list(map(float, samples))
    if not all(isinstance(each, int | float) for each in samples):
        raise ValueError
    return FORMULA, formula_for(samples, fitter)
