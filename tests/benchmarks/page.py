"""Writes measured rows into the table in docs/performance.md, and draws its chart from that."""

import platform
import re
import statistics
from importlib.metadata import version
from pathlib import Path

import psutil

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
_SECTION = r"(?m)^\|\*\*({})\*\*\|\n((?:\|(?!\*\*).*\n)*)"


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def figure(samples, unit=""):
    spread = f"({number(min(samples))}\N{EN DASH}{number(max(samples))})" if samples[1:] else ""
    return " ".join(filter(None, (number(statistics.median(samples)), unit, spread)))


def line(row):
    other = row.peer and f"{row.peer_name}: {figure(row.peer)}"
    floor = row.floor and f"{row.floor_name}: {number(statistics.median(row.floor))}"
    ratio = f"{number(row.ratio)}x" if row.peer else ""
    cells = row.name, figure(row.ours, row.unit), other or "", ratio, floor or ""
    return f"|{'|'.join(cells)}|\n"


def section(name, rows):
    return f"|**{name}**|\n" + "".join(map(line, rows))


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {psutil.cpu_count()} cores ({model[1] if model else platform.machine()}) "
        f"with {psutil.virtual_memory().total / 2**30:.0f} GiB of memory, on CPU: Python "
        f"{platform.python_version()}, torch {version('torch')}, Ray {version('ray')}."
    )


def write(name, rows):
    text = re.sub(r"(?m)^Measured on .*", lambda _: machine(), PAGE.read_text())
    text, found = re.subn(_SECTION.format(name), lambda _: section(name, rows), text)
    assert found, f"the table has no section named {name}"
    PAGE.write_text(text)
    draw(text)


def draw(text):
    """One bar for each row that has a peer."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    with_peer = re.compile(r"(?m)^\|([^|]+)\|[^|]+\|([^|]+): [^|]+\|([\d.,]+)x\|")
    bars = [
        (f"{title}: {name}, vs {peer}".replace("`", ""), ratio)
        for title, rows in re.findall(_SECTION.format(r"\w+"), text)
        for name, peer, ratio in with_peer.findall(rows)
    ]
    ratios = [float(ratio.replace(",", "")) for _, ratio in bars]
    chart = Figure(figsize=(10, 0.24 * len(bars) + 0.8), layout="constrained")
    axes, places = chart.subplots(), range(len(bars))
    drawn = axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color="#2a7ab0")
    axes.bar_label(drawn, [f"{ratio}x" for _, ratio in bars], padding=3, fontsize=8)
    axes.set_yticks(places, [label for label, _ in bars], fontsize=8)
    axes.set(xscale="log", xlabel="times better than the peer")
    axes.margins(x=0.1, y=0.01)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.invert_yaxis()
    chart.savefig(PAGE.with_suffix(".png"), dpi=90)
