"""Writes measured rows into the table in docs/performance.md."""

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
    """Renews the rows that the page has. It leaves out those that help nobody to choose."""

    def renewed(match):
        cells = (each.split("|") for each in match[2].splitlines())
        shown = {(each[1], each[3].partition(":")[0]) for each in cells}
        kept = [row for row in rows if (row.name, row.peer_name if row.peer else "") in shown]
        assert len(kept) == len(shown), f"{name} has not measured all of {shown}"
        return section(name, kept)

    text = re.sub(r"(?m)^Measured on .*", lambda _: machine(), PAGE.read_text())
    PAGE.write_text(re.sub(_SECTION.format(name), renewed, text))
