"""Turns what a process wrote into lines that are marked with their writer, and do no harm."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...model.text import printable

_LINE_END = re.compile(r"(\r\n|\n|\r)")
#: Colours and the like, and erasing the line. Neither reaches beyond the writer's own line.
_STYLE = re.compile(r"(\x1b\[[\d;:]{0,64}m|\x1b\[[02]?K)")
_PLAIN_STYLE, _ERASE_REST = "\x1b[0m", "\x1b[K"


@dataclass
class Cursor:
    """Where a terminal's cursor is. All who write to the terminal share one."""

    #: Whose line it is on, if that has not ended.
    writer: object = None
    #: That line is a progress bar's, which the next update may replace.
    is_update: bool = False

    def end_line(self) -> str:
        ending, self.writer = "" if self.writer is None else "\n", None
        return ending


class LineFormatter:
    """For one stream of one process."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        #: The last bytes did not end with a newline.
        self._unended = False
        #: There has been a carriage return in this line; and nothing since the last one.
        self._updating = self._returned = False

    def _split(self, data: bytes) -> Iterator[tuple[str, str]]:
        parts = _LINE_END.split(self._decoder.decode(data))
        return zip(parts[::2], [*parts[1::2], ""], strict=True)

    def for_log(self, data: bytes) -> str:
        """Whole lines without colours, one for each update of a progress bar."""
        lines = []
        for text, end in self._split(data):
            if text or (end.endswith("\n") and not self._unended):
                lines.append(f"{self._label}{printable(_STYLE.sub('', text))}\n")
            if end.endswith("\n") or text:
                self._unended = not end.endswith("\n")
        return "".join(lines)

    def for_terminal(self, data: bytes, cursor: Cursor) -> str:
        """A line may stay open, for its writer to go on with or to replace."""
        out: list[str] = []
        for text, end in self._split(data):
            self._updating |= end == "\r"
            if text or (end.endswith("\n") and not self._unended):
                out += self._move_to_line(cursor), _styled(text)
                cursor.writer, cursor.is_update = self, self._updating
                self._unended, self._returned = True, False
            self._returned |= end == "\r"
            if end.endswith("\n"):
                out.append(cursor.end_line() if cursor.writer is self else "")
                self._unended = self._updating = self._returned = False
        return "".join(out)

    def _move_to_line(self, cursor: Cursor) -> str:
        if cursor.writer is self and not self._returned:
            return ""
        replaces = cursor.writer is self or (cursor.writer and cursor.is_update and self._returned)
        return ("\r" if replaces else cursor.end_line()) + self._label


def _styled(text: str) -> str:
    parts = _STYLE.split(text)
    parts[::2] = map(printable, parts[::2])
    parts[1::2] = [_ERASE_REST if code.endswith("K") else code for code in parts[1::2]]
    colours = [code for code in parts[1::2] if code != _ERASE_REST]
    return "".join(parts) + (_PLAIN_STYLE if colours and colours[-1] != _PLAIN_STYLE else "")
