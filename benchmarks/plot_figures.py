"""Draw docs/figures.svg, the README's plot, from the table of docs/figures.md that `make bench` prints."""

import re
from itertools import dropwhile, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

# The table's column, its name in the legend, its colour, and how far its bar lies from the middle of the row.
_BARS = (("Over eager", "over eager", "#1f6fb2", -0.2), ("Over compile", "over torch.compile", "#f0a04b", 0.2))
_RATIO = re.compile(r"([\d.]+)x \(([\d.]+) to ([\d.]+)\)")


def first_table(page: str) -> list[dict[str, str]]:
    """Each row's cells, by heading."""
    lines = dropwhile(lambda line: not line.startswith("| Workload |"), page.splitlines())
    headings, _, *rows = (
        [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        for line in takewhile(lambda line: line.startswith("|"), lines)
    )
    return [dict(zip(headings, row, strict=True)) for row in rows]


def ratio_with_interval(cell: str) -> tuple[float, float, float]:
    if not (found := _RATIO.fullmatch(cell)):
        raise ValueError(f"{cell!r} is not a ratio such as 2.02x (1.99 to 2.05)")
    return float(found[1]), float(found[2]), float(found[3])


def plot(rows: list[dict[str, str]]) -> Figure:
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for column, name, colour, offset in _BARS:
        measured = {number + offset: row[column] for number, row in enumerate(rows) if row[column] != "-"}
        places, ratios = list(measured), list(map(ratio_with_interval, measured.values()))
        axes.barh(places, [ratio for ratio, _, _ in ratios], height=0.38, color=colour, label=name)
        for place, (ratio, low, high) in zip(places, ratios, strict=True):
            axes.plot([low, high], [place, place], color="black", linewidth=1)
            axes.annotate(f"{ratio:.2f}x", (high, place), (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.axvline(1, color="0.3", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(rows)), [row["Workload"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_title("flatstep's speed-up of whole fine-tuning steps on a CPU, with no LLM")
    axes.set_xlabel("Median speed-up and its 95% interval. The dotted line is equal speed.")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    # Text stays text, which keeps the file small. With fixed ids and no date, the same table gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "flatstep"}):
        plot(first_table((DOCS / "figures.md").read_text())).savefig(DOCS / "figures.svg", metadata={"Date": None})
