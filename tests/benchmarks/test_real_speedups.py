import json
import os
import subprocess
import sys
from importlib import import_module

import pytest

from flatstep.errors import FlatstepError
from flatstep.training.runtime.ledger import Counts
from tests.commands import PROJECT

BENCHMARKS = PROJECT / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("real_speedups")


def test_a_row_counts_recompiling_and_can_be_plotted(script):
    def steps(warm_up, usual_s):
        return [script.Step(*each, 0.01) for each in [*warm_up, *[(usual_s, False)] * 6]]

    times = {
        "eager": steps([(3, False), (2, False), (2, False)], 2),
        "compile": steps([(41.5, True), (2, False), (21.5, True)], 1.5),
        "flatstep": steps([(4, False), (3, False), (1, False)], 1),
    }
    cells = script.Figures(100, [20.2, 9.9], 3, times).cells(with_sums=True)
    assert cells[:5] == ["2000", "1500", "1000", "2.00x (2.00 to 2.00)", "1.50x (1.50 to 1.50)"]
    assert cells[5:] == ["1.0%", "100", "50", "60", "20 + 10", "7.0 / 5.0 / 8.0"]

    del times["compile"]
    rows = [["`both`", *cells[:-1]], ["`one`", *script.Figures(100, [], 3, times).cells(with_sums=False)]]
    plotting, table = import_module("plot_figures"), [script.table_head(script._HEADINGS), *map(script.table_row, rows)]
    (axes,) = plotting.plot(plotting.first_table("\n".join(table))).axes
    assert [bar.get_width() for bar in axes.patches] == [2, 2, 1.5]


class Finished:
    def __init__(self, checksum, calls, updates):
        self.answers = {"checksum": checksum, "counts": (Counts(flat=calls), Counts(flat=updates))}

    def call(self, method):
        return self.answers[method.__name__]


@pytest.mark.parametrize(
    ("ours", "problem"), [(("b", 5, 4), "weights differ"), (("a", 4, 4), "5 calls"), (("a", 5, 3), "optimizer")]
)
def test_other_weights_or_an_eager_call_fail_a_row(script, ours, problem):
    with pytest.raises(FlatstepError, match=problem):
        script.require_flat_and_equal(Finished("a", 0, 0), Finished(*ours), steps=5)


@pytest.mark.slow
def test_a_row_goes_from_nothing_to_a_result_after_one_that_fails(tmp_path):
    rows = ["tests.benchmarks.stand_in:missing", "tests.benchmarks.stand_in:classifier"]
    command = [sys.executable, BENCHMARKS / "real_speedups.py", *rows, "--no-compile", "--keep", tmp_path]
    process = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(PROJECT)}, capture_output=True, text=True)
    assert process.returncode == 1 and process.stderr.endswith(f"have failed: {rows[0]}\n"), process.stderr
    _, _, row = process.stdout.splitlines()
    (folder,) = tmp_path.glob("classifier-*")
    figures = json.loads((folder / "figures.json").read_text())
    assert row.startswith(f"| `{rows[1]}` |") and list(map(len, figures["steps"].values())) == [20, 20]
    assert float((folder / "loop.txt").read_text().splitlines()[-1].split()[0]) == round(figures["loop_s"], 1)
