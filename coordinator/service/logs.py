"""The service's log: ours, the library's and uvicorn's, as text or as JSON on standard error."""

import io
import logging
import re
import sys
from typing import TextIO

import structlog
from structlog.typing import EventDict, Processor

from ..control.engine.printer import say
from ..diagnosis.report.data import traceback_in
from ..model.text import plain
from .config.schema import LogTable

log = structlog.stdlib.get_logger("coordinator")
_LABEL = re.compile(r"\[rank (\d+)\] ")


def configure_logs(options: LogTable) -> None:
    stamps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    as_json = options.format == "json"
    render: list[Processor] = [
        structlog.stdlib.ProcessorFormatter.remove_processors_meta,
        structlog.processors.format_exc_info,
        _drop_empty,
        structlog.processors.JSONRenderer() if as_json else _as_text,
    ]
    handler = _Handler(sys.stderr)
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processors=render, foreign_pre_chain=stamps)
    )
    level = logging.getLevelNamesMapping()[options.level.upper()]
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("coordinator").setLevel(level)
    structlog.configure(
        processors=[*stamps, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        wrapper_class=structlog.stdlib.BoundLogger,
    )
    if as_json:
        logging.captureWarnings(True)
        logging.raiseExceptions = False  # It would report them on sys.stderr, and so to itself.
        logging.getLogger("output").setLevel(logging.INFO)  # As in text, whatever the level.
        sys.stdout, sys.stderr = _Records("stdout", sys.stdout), _Records("stderr", sys.stderr)


def _drop_empty(logger: object, level: str, record: EventDict) -> EventDict:
    return {key: value for key, value in record.items() if value is not None}


def _as_text(logger: object, level: str, record: EventDict) -> str:
    head = f"{record.pop('timestamp')[:23]}Z {record.pop('level'):<7} {record.pop('event')}"
    record.pop("kind", None)  # The library's event starts with it.
    report = record.pop("report", None)
    below = f"{traceback_in(report)}{report['text']}" if report else record.pop("exception", "")
    line = "  ".join([head, *(f"{key}={value}" for key, value in record.items())])
    return plain(f"{line}\n{below}".rstrip().replace("\n", "\n    "))


class _Handler(logging.Handler):
    """Queues its lines, so that a slow reader holds up no request, probe or restart."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        try:
            say(self.format(record), self._stream, wait=False)
        except Exception:
            self.handleError(record)


class _Records(io.TextIOBase):
    """Stands in for a standard stream, so that what the ranks print becomes records too."""

    def __init__(self, name: str, real: TextIO) -> None:
        self._real = real
        self._log = structlog.stdlib.get_logger("output", stream=name)

    def write(self, text: str) -> int:
        for line in filter(None, text.split("\n")):
            if label := _LABEL.match(line):
                self._log.info(line[label.end() :], rank=int(label[1]))
            else:
                self._log.info(line)
        return len(text)

    def fileno(self) -> int:
        return self._real.fileno()
