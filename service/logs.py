"""Logs on standard error: one JSON object a line or, on a terminal, text."""

import json
import logging
import sys
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Json(logging.Formatter):
    """What a call gives as `extra` becomes fields."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD}
        line |= {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line, default=str)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record)} {record.levelname} {getattr(record, 'job', '')} {record.message}"
        return "".join(each if each.isprintable() else "?" for each in line)


def start_logging(form: str | None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Text() if (form or ("text" if sys.stderr.isatty() else "json")) == "text" else _Json())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("evoprune").setLevel(logging.INFO)
