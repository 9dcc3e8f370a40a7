"""The calls of one kind that a recording keeps, and which of their sizes change."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from flatstep.files.fitting import Fitter
from flatstep.files.layout import Layout
from flatstep.files.ranges import Range
from flatstep.files.size import Point
from flatstep.files.sizes import Form
from flatstep.files.uses import SEED
from flatstep.workloads.recorded import RecordedCall
from flatstep.workloads.resizing import uniform_integers

_NAMES = "TSUV"  # after B, which is for a first dimension
_MOST_SHAPES = 512
_LONG = 512
_SHORTEST = {"cpu": 4, "cuda": 16}  # below these ATen sums in other orders, and kernels that hold there would be few

Layouts = dict[str, Layout]
Kept = tuple[RecordedCall, dict[str, Tensor]]


@dataclass
class KeptCalls:
    """Calls that differ at most in their sizes."""

    may_name_sizes: bool
    calls: list[Kept] = field(default_factory=list)
    form: Form | None = None
    """None while no size has changed, or if too many have."""
    _layouts: list[Layouts] = field(default_factory=list)
    _counts: Counter[tuple[tuple[str, Layout], ...]] = field(default_factory=Counter)

    def add(self, call: RecordedCall, batch: dict[str, Tensor], keeps_values: bool) -> None:
        """Of a call whose backward pass has been watched."""
        self.calls += [(call, batch)] if keeps_values else []
        layouts = {name: Layout.of(tensor) for name, tensor in batch.items()}
        self.count({name: layout for name, layout in layouts.items() if not name.startswith(SEED)})
        if layouts not in self._layouts:
            self._layouts.append(layouts)
            self.form = _form_of(self._layouts) if self.may_name_sizes and not call.specs else None

    def count(self, arguments: Layouts) -> bool:
        """Whether such a call is new."""
        key = tuple(arguments.items())
        if key in self._counts or len(self._counts) < _MOST_SHAPES:
            self._counts[key] += 1
        return self._counts[key] == 1

    def foresees(self, arguments: Layouts) -> bool:
        """Whether the calls so far tell all of such a call's layouts."""
        point = self.form and self.form.sizes_in(arguments)
        known = [self.form.at(point)] if self.form and point else self._layouts
        return any(arguments.items() <= each.items() for each in known)

    def chosen(self) -> list[Kept]:
        """Those that take the commonest path through the model, without a rare inf. The first has the typical size."""
        paths = [(*uniform_integers(x), *(bool(each.isfinite().all()) for each in x.values())) for _, x in self.calls]
        commonest = Counter(paths).most_common(1)[0][0]
        calls = [each for each, path in zip(self.calls, paths, strict=True) if path == commonest]
        calls.sort(key=lambda each: sum(tensor.numel() for tensor in each[1].values()))
        texts, count = Counter(repr(call.texts) for call, _ in calls).most_common(1)[0]
        typical = next(x for x in calls if repr(x[0].texts) == texts) if count > 2 else calls[len(calls) // 2]
        others = (each for each in calls if each is not typical and (self.form or each[0].texts == typical[0].texts))
        return [typical, *others]

    def served_share(self) -> float:
        """Of the calls that were counted, those that one file can serve."""
        return 1 if self.form or not self._counts else max(self._counts.values()) / self._counts.total()

    def seen(self) -> list[tuple[Point, int]]:
        points = ((self.form and self.form.sizes_in(dict(key)), count) for key, count in self._counts.items())
        return [(point, count) for point, count in points if point and min(point.values()) > 0]


def ranges_for(seen: Sequence[tuple[Point, int]], device_type: str) -> dict[str, Range]:
    """With room to grow. Flattening ends them where the model does."""
    ranges = {}
    for name in seen[0][0] if seen else ():
        lowest, highest = (end(point[name] for point, _ in seen) for end in (min, max))
        room = min(16 * highest, max(4 * highest, _LONG))
        ranges[name] = Range(1, 2 * highest) if name == "B" else Range(min(lowest, _SHORTEST[device_type]), room)
    return ranges


def _form_of(batches: Sequence[Layouts]) -> Form | None:
    """A dimension of an argument gets a name unless it follows from those before it."""
    samples: list[Point] = [{} for _ in batches]
    for key in (key for key in batches[0] if not key.startswith(SEED)):
        for dim, values in enumerate(zip(*(each[key].shape for each in batches), strict=True)):
            if len(set(values)) == 1 or (samples[0] and _follows(values, samples)):
                continue
            names = [name for name in ("B" if dim == 0 else "") + _NAMES if name not in samples[0]]
            if not names:
                return None
            for sample, value in zip(samples, values, strict=True):
                sample[names[0]] = value
    if not samples[0]:
        return None
    fitter = Fitter([dict(sorted(sample.items())) for sample in samples])
    layouts: Layouts = {}
    for key in batches[0]:
        found = [each[key] for each in batches]
        is_sure = all(_follows(values, samples) for values in zip(*(each.shape for each in found), strict=True))
        if is_sure and (layout := fitter.layout(found)):
            layouts[key] = layout
        elif not key.startswith(SEED):  # a worker can find an output's shape by calling the model
            return None
    return Form.of(layouts, fitter.names, {})


def _follows(values: Sequence[int], samples: list[Point]) -> bool:
    """Any line goes through two samples, so with few of them only a product counts."""
    if len(set(values)) == 1:
        return True
    fitter = Fitter(samples)
    return (fitter.fit(values) if len(set(values)) > 3 else fitter.multiple(values)) is not None
