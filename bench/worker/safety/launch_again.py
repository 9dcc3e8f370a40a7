"""`python launch_again.py FOLDER` repeats the launches that `cuda_sanitizer.py` has saved there."""

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch


def launch_again(folder: Path) -> Iterator[Any]:
    """Gives the results of each launch. All are from one source."""
    library = None
    for file in sorted(folder.iterdir()):
        launch = torch.load(file)
        if launch["device"] is not None:
            torch.cuda.set_device(launch["device"])
        library = library or runpy.run_path(launch["kit"])["CudaLibrary"](launch["source"])
        yield library.kernel(*launch["args"], **launch["kwargs"])(*launch["inputs"])


if __name__ == "__main__":
    for _ in launch_again(Path(sys.argv[1])):
        torch.cuda.synchronize()
