"""Find the rows of one batch that the loss depends on. The `skip_rows` rewrite writes the calls of this."""

import math
from typing import Any

_HIDING_GAP = 2.0**110  # a key whose bias is this far below another's has a weight of 0, whatever their scores
_LEAST_TERM = 2.0**-100  # all of whose bits a float can hold
_LEAST_SAVING = 0.05  # of the products' work, or the checks would cost as much


class Rows:
    """Named sets of rows. Until `settle` has found them worth it, and in a set that was never named, all are live.

    The other rows get made-up values. Eager's own values there change no result as long as they are finite, and that
    has been proven for weights up to `most_value` and gradients up to `most_gradient`.
    """

    def __init__(self, most_value: float = math.inf, most_gradient: float = math.inf) -> None:
        self._most_value, self._most_gradient, self._is_skipping = most_value, most_gradient, False
        self._live: dict[str, Any] = {}
        self._attentions: list[tuple[str | None, str, Any]] = []
        self._factors: dict[tuple[Any, ...], Any] = {}

    def need(self, name: str, rows: Any) -> None:
        """Add these rows, given as booleans, to the set."""
        self._live[name] = rows.reshape(-1) | self._live.get(name, False)

    def attend(self, queries: str | None, keys: str, shape: list[int], bias: Any, is_causal: bool) -> None:
        """The set `keys` must hold all that the live `queries` see. `shape` is that of the scores, which get `bias`."""
        import torch

        texts, _, *square = shape
        nothing = torch.zeros(1, 1, *square, dtype=torch.float32, device="cpu")
        bias = nothing + bias + (torch.full_like(nothing, -math.inf).triu(1) if is_causal else 0)
        is_hidden = bias <= bias.amax(-1, keepdim=True) - _HIDING_GAP
        self._attentions.append((queries, keys, (~is_hidden.all(1)).expand(texts, *square)))
        self.need(keys, nothing.new_zeros(texts, square[1], dtype=torch.bool))

    def settle(self, work: dict[str, int], checks_zeros: bool = False) -> None:
        """Follow the attentions through any number of layers. `work` has the multiplications for a row of each set.

        On a BLAS that keeps -0, only a file that `checks_zeros` with the last two methods below may skip.
        """
        live, count = self._live, -1
        while count < (count := sum(int(rows.sum()) for rows in live.values())):
            for queries, keys, sees in self._attentions:
                self.need(keys, (sees & live[queries].view(len(sees), -1, 1) if queries else sees).any(1))
        spared = sum(each * int((~live[name]).sum()) for name, each in work.items())
        is_worth_it = spared > _LEAST_SAVING * sum(each * len(live[name]) for name, each in work.items())
        has_sums = min(map(len, live.values())) > 1  # a product of a single term keeps a -0 on any BLAS
        self._is_skipping = is_worth_it and has_sums and (checks_zeros or blas_drops_minus_zero())
        self._attentions.clear()

    def of(self, name: str, shape: list[int], strides: list[int] | None = None) -> Any:
        """1 for each live row, and 0 for the others. `strides` say how the set lies in a shape of another order."""
        import torch

        if (key := (name, *shape, *(strides or ()))) not in self._factors:
            self._factors[key] = factors = torch.ones(shape, dtype=torch.float32, device="cpu")
            if self._is_skipping and (rows := self._live.get(name)) is not None:
                factors.copy_(rows.as_strided(shape, strides) if strides else rows.view(shape))
        return self._factors[key]

    def if_whole(self, output: Any) -> Any:
        """None, if the output may have made-up rows."""
        return None if self._is_skipping else output

    def require_small(self, *tensors: Any) -> None:
        self._require(tensors, self._most_value)

    def require_small_gradients(self, *tensors: Any) -> None:
        self._require(tensors, self._most_gradient)

    def require_no_zeros(self, *outputs: Any) -> None:
        if self._is_skipping and any(each.count_nonzero() < each.numel() for each in outputs):
            raise OverflowError("the sign of a zero might follow the rows that were left out")

    def require_no_underflow(self, *products: tuple[Any, Any, Any]) -> None:
        """Each is a result and its two factors. A zero in it is +0, unless its terms have underflowed."""
        for result, a, b in products if self._is_skipping else ():
            if result.count_nonzero() < result.numel():
                of_a, of_b = (x.abs().masked_fill_(x == 0, math.inf).amin(dim, True) for x, dim in ((a, -1), (b, -2)))
                self.require_no_zeros(result[of_a < _LEAST_TERM / of_b])

    def _require(self, tensors: tuple[Any, ...], most: float) -> None:
        for tensor in tensors if self._is_skipping else ():
            if tensor.numel() and not all(abs(end.item()) <= most for end in tensor.aminmax()):
                raise OverflowError("a row that was left out might not be finite")


def blas_drops_minus_zero() -> bool:
    """Where it does not, a sum that underflows gets its sign from the terms of zero, and so from the dead rows."""
    import torch

    tiny = torch.full((24, 24), 2.0**-100, dtype=torch.float32, device="cpu")
    return not torch.mm(tiny.t(), -tiny).signbit().any()
