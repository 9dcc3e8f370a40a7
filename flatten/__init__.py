"""Turn a workload into rank files that have been checked against eager.

The manual shows the library's names under this package too.
"""

from typing import TYPE_CHECKING, Any

import flatstep

if TYPE_CHECKING:
    from flatstep import FlatstepError, Workload, attach, counts, load_step, load_workload

__all__ = ["FlatstepError", "Workload", "attach", "counts", "load_step", "load_workload"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(flatstep, name)
