"""The `flatstep` command, and the way in for the workers, which run this file by its path."""

import runpy
import sys
from importlib import import_module
from pathlib import Path


def main() -> None:
    runpy.run_path(str(Path(__file__).with_name("home.py")))["pin_packages"]()
    if sys.argv[1:2] == ["-m"]:  # as Python's own flag
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    elif sys.argv[1:] == ["--version"]:
        print(f"flatstep {import_module('flatstep').__version__}")
    else:
        import_module("agent.commands.main").main()


if __name__ == "__main__":
    main()
