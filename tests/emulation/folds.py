"""Reduce rows in an `Order` of the numerics table, with tensors that hold one column for each thread."""

import torch


def fma(a, b, c):
    """The product is exact in float64. The sum is rounded to odd there, so that rounding it again does no harm."""
    a, b, c = (torch.as_tensor(x, dtype=torch.float32).double() for x in (a, b, c))
    total = a * b + c
    error = (a * b - (total - (total - a * b))) + (c - (total - a * b))
    moves = (error != 0) & total.isfinite() & (total.view(torch.int64) % 2 == 0)
    return total.nextafter(error * torch.inf).where(moves, total).float()


class Sum:
    fields = 1

    def add(self, fold, *terms):
        return fold + terms[0] if len(terms) == 1 else fma(*terms, fold)

    def merge(self, own, other):
        return own + other


class Welford:
    """The mean, the sum of squared deviations, and the count."""

    fields = 3

    def add(self, fold, x):
        mean, squares, count = fold
        new_mean = fma(x - mean, 1 / (count + 1), mean)
        return torch.stack([new_mean, fma(x - mean, x - new_mean, squares), count + 1])

    def merge(self, own, other):
        count, delta = own[2] + other[2], own[0] - other[0]
        share, other_share = own[2] * (1 / count), other[2] * (1 / count)
        squares = fma(share, delta * delta * other[2], own[1] + other[1])
        return torch.stack([fma(other[0], other_share, share * own[0]), squares, count]).where(count > 0, own)


def reduce(kind, order, *terms):
    """The fields of each row's fold, each with a last dimension of 1."""
    terms = torch.broadcast_tensors(*terms)
    *shape, length = terms[0].shape
    terms = [term.reshape(-1, length) for term in terms]
    shifts = torch.arange(len(terms[0])) * length % order.width
    result = torch.empty(kind.fields, len(shifts))
    for shift in shifts.unique().tolist():
        result[:, shifts == shift] = _reduce_alike(kind, order, [term[shifts == shift] for term in terms], shift)
    return result.view(-1, *shape, 1)


def _turns(order, length, shift):
    """Which element each thread takes next, and its place in the thread's vector."""
    thread, begin, end = torch.arange(order.threads), 0, length
    if order.has_ragged_ends:
        if shift:
            yield thread - shift, 0
            begin = order.threads - shift
        end -= (length - begin) % (order.threads * order.width)
    for start in range(begin, end, order.threads * order.width):
        yield from ((start + order.width * thread + place, place) for place in range(order.width))
    yield from ((start + thread, 0) for start in range(end, length, order.threads))


def _reduce_alike(kind, order, terms, shift):
    rows, length = terms[0].shape
    folds = {}
    for elements, place in _turns(order, length, shift):
        key = place if order.sums_each_lane else 0
        fold = folds.get(key, torch.zeros(kind.fields, rows, order.threads))
        added = kind.add(fold, *(term[:, elements.clamp(0, length - 1)] for term in terms))
        folds[key] = added.where((elements >= 0) & (elements < length), fold)
    threads = _in_order(kind, torch.stack(list(folds.values()), -1))
    warps = _padded(threads, -(-order.threads // 32) * 32).unflatten(-1, (-1, 32))
    if not order.warps:
        return _in_order(kind, _in_order(kind, warps))
    return _as_a_tree(kind, _padded(_as_a_tree(kind, warps), order.warps))


def _padded(folds, count):
    return torch.nn.functional.pad(folds, (0, count - folds.shape[-1]))


def _in_order(kind, folds):
    total, *others = folds.unbind(-1)
    for other in others:
        total = kind.merge(total, other)
    return total


def _as_a_tree(kind, folds):
    while folds.shape[-1] > 1:
        folds = kind.merge(*folds.chunk(2, -1))
    return folds[..., 0]
