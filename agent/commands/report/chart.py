"""MFU by attempt, as SVG that goes into the page."""

import io
import re

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from agent.log.run_log import Attempt


def chart(attempts: list[Attempt], start_mfu: float | None) -> str:
    """Each mark links to its attempt. It holds no text of a model's."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots()
    steps = [(0, start_mfu or 0), *((each.number, each.mfu or 0) for each in attempts if each.promoted)]
    steps.append((max(len(attempts), 1), steps[-1][1]))
    axes.step(*zip(*steps, strict=True), where="post", color="#1a7f37", linewidth=1.5, label="incumbent", zorder=1)
    kinds = [
        ("promoted", [each for each in attempts if each.promoted], "o", "#1a7f37"),
        ("byte-equal, not faster", [each for each in attempts if each.mfu and not each.promoted], "s", "#bf8700"),
        ("rejected untimed", [each for each in attempts if not each.mfu], "X", "#cf222e"),
    ]
    for label, chosen, marker, color in kinds:
        places = [each.number for each in chosen], [each.mfu or 0 for each in chosen]
        size = 50 if len(attempts) < 80 else 14
        marks = axes.scatter(*places, s=size, marker=marker, color=color, label=label, clip_on=False, zorder=3)
        marks.set_urls([f"#attempt-{each.number}" for each in chosen])
    axes.set(xlabel="Attempt", ylabel="MFU %", ylim=(0, 1.15 * max(axes.get_ylim()[1], 0.01)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # HTML needs no prologue and no namespaces, and a link must open in the page itself.
    return re.sub(r' (xmlns(:\w+)?|target)="[^"]*"', "", svg.getvalue()[svg.getvalue().index("<svg") :])
