import re

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from coordinator.control.engine.lines import Cursor, LineFormatter


def on_terminal(*writes):
    """Each write is a label and bytes."""
    cursor, formatters = Cursor(), {label: LineFormatter(label) for label, _ in writes}
    return "".join(formatters[label].for_terminal(data, cursor) for label, data in writes)


@pytest.mark.parametrize(
    ("writes", "shown"),
    [
        ([("a ", b"one"), ("a ", b" line\n")], "a one line\n"),
        ([("a ", b"one"), ("b ", b"two\n"), ("a ", b"\n")], "a one\nb two\n"),
        ([("a ", b"\r1%"), ("b ", b"\r2%"), ("a ", b"\r3%\n")], "a 1%\rb 2%\ra 3%\n"),
        ([("a ", b"kept"), ("b ", b"\r2%\n")], "a kept\nb 2%\n"),
        ([("a ", b"\x1b[31mred\n")], "a \x1b[31mred\x1b[0m\n"),
        ([("a ", b"\xe2\x82"), ("a ", b"\xac\n")], "a \u20ac\n"),
    ],
)
def test_a_terminal_shows_lines_bars_and_colours_under_their_writers_label(writes, shown):
    assert on_terminal(*writes) == shown


PIECES = st.sampled_from([b"\x1b", b"[", b"]", b"2", b"J", b"K", b"m", b"A", b"\r", b"\n", b"\x08"])
WRITES = st.lists(st.lists(PIECES | st.binary(max_size=2)).map(b"".join), max_size=4)


@seed(16)
@settings(max_examples=200, deadline=None, database=None)
@given(WRITES)
def test_no_output_can_leave_its_line_or_shed_its_label(writes):
    formatter = LineFormatter("a ")
    shown = re.sub(r"\x1b\[[\d;:]*m|\x1b\[K", "", on_terminal(*(("a ", each) for each in writes)))
    for text in (shown, "".join(map(formatter.for_log, writes))):
        for line in filter(None, re.split("[\r\n]", text)):
            assert line.startswith("a ")
            assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", line)
