"""Rank file -> program -> fusion groups -> expression trees. None of that knows a device.

`cpu` and `cuda` are the back ends. Each holds ATen's numerics on its device as a table, renders the trees as
source, and times the result.
"""


class NotApplicable(Exception):
    """The rewrite has nothing to offer this file. The message says why."""
