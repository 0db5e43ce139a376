"""Writes measured rows into docs/performance.md, and draws its chart from the tables there."""

import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

import psutil

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
HEADER = "| | Ours | Peer | Ratio | Target | Floor |\n|---|---|---|---|---|---|\n"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def figure(samples, unit):
    spread = f" ({number(min(samples))} to {number(max(samples))})" if len(samples) > 1 else ""
    return f"{number(statistics.median(samples))} {unit}{spread}"


def cells(row):
    goal = ""
    if row.met is not None:
        wanted = f"{number(row.target)}x" if row.target else f"at most {number(row.limit)}"
        goal = f"{wanted}: {'met' if row.met else '**missed**'}"
    return [
        row.name,
        figure(row.ours, row.unit),
        f"{row.peer_name}: {figure(row.peer, row.unit)}" if row.peer else "",
        f"{number(row.ratio)}x" if row.peer else "",
        goal,
        f"{row.floor_name}: {figure(row.floor, row.unit)}" if row.floor else "",
    ]


def table(rows):
    return HEADER + "".join(f"| {' | '.join(cells(row))} |\n" for row in rows)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {psutil.cpu_count()} cores ({model[1] if model else platform.machine()}) "
        f"with {psutil.virtual_memory().total / 2**30:.0f} GiB of memory, on CPU: Python "
        f"{platform.python_version()}, torch {version('torch')}, Ray {version('ray')}.\n"
    )


def write(name, rows):
    text = PAGE.read_text()
    for key, body in ((name, table(rows)), ("machine", machine())):
        before, rest = text.split(f"<!-- {key} -->\n")
        text = f"{before}<!-- {key} -->\n{body}{rest[rest.index('<!-- end -->') :]}"
    PAGE.write_text(text)
    draw(text)


def draw(text):
    """One bar for each row that has a target ratio."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    pattern = r"^\| (.+?) \| .+? \| ([^|]+?): [^|]+ \| ([\d.,]+)x \| ([\d.,]+)x: "
    bars = re.findall(pattern, text, re.MULTILINE)
    ratios, targets = ([float(bar[i].replace(",", "")) for bar in bars] for i in (2, 3))
    chart = Figure(figsize=(11, 0.26 * len(bars) + 1), layout="constrained")
    axes, places = chart.subplots(), range(len(bars))
    colours = ["#2a7ab0" if r >= t else "#d9822b" for r, t in zip(ratios, targets, strict=True)]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter(targets, places, marker="|", color="black", label="target", zorder=3)
    axes.set_yticks(places, [f"{name}, vs {peer}" for name, peer, *_ in bars], fontsize=8)
    axes.set(xscale="log", xlabel="times better than the peer (orange: target missed)")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.invert_yaxis()
    axes.legend()
    chart.savefig(PAGE.with_suffix(".png"), dpi=90)
