"""Throughput against memory."""

from pathlib import Path

from matplotlib.figure import Figure

from bench.sweep.results import Point, best, label

_MOST_LABELS = 16


def plot(points: list[Point], keys: list[str], title: str, file: Path) -> None:
    """A line joins the points that none beats in both. Among many points, only those have labels."""
    fitting, winner = [point for point in points if point.status == "ok"], best(points)
    places = sorted(
        (((each.peak_memory_bytes or 0) / 2**20, each.throughput or 0, each) for each in fitting),
        key=lambda p: (p[0], -p[1]),
    )
    front = [place for n, place in enumerate(places) if all(place[1] > other[1] for other in places[:n])]
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([x for x, _, _ in front], [y for _, y, _ in front], color="0.75", zorder=1)
    for x, y, point in places:
        axes.scatter(x, y, s=90 if point is winner else 30, color="tab:green" if point is winner else "tab:blue")
    for x, y, point in places if len(places) <= _MOST_LABELS else front:
        text = label(point, keys) + (" (best)" if point is winner else "")
        axes.annotate(text, (x, y), (0, 7), textcoords="offset points", ha="center", fontsize=8, parse_math=False)
    if points and (cap := points[0].method.max_memory) and any(point.status == "oom" for point in points):
        axes.axvline(cap / 2**20, color="tab:red", linestyle=":", label="--max-memory")
        axes.legend(loc="lower right")
    missing = len(points) - len(fitting)
    axes.set_title(title + (f"; {missing} of {len(points)} points did not run" if missing else ""), parse_math=False)
    axes.set(xlabel="Peak memory of the worst rank, MiB", ylabel=f"{(winner and winner.unit) or 'tokens'} a second")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    figure.savefig(file, dpi=120)
