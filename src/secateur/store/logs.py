"""The service's own log: JSON lines that carry the ids of their request and job."""

import logging
import sys
import textwrap
from contextvars import ContextVar
from datetime import UTC, datetime

import pydantic_core

from secateur.store.settings import ServiceSettings

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
job_id: ContextVar[str | None] = ContextVar("job_id", default=None)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": printable(record.getMessage()),
            "request_id": request_id.get(),
            "job_id": job_id.get(),
            "exception": record.exc_info and printable(self.formatException(record.exc_info)),
            **getattr(record, "fields", {}),
        }
        return pydantic_core.to_json({k: v for k, v in line.items() if v is not None}).decode()


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """The line, and under it what a failed job process printed, less any control codes."""
        output = getattr(record, "fields", {}).get("output") or ""
        shown = "".join(c for c in output if c.isprintable() or c == "\n")
        return f"{super().format(record)}\n{textwrap.indent(shown, '    ')}".rstrip()


def printable(text: str) -> str:
    """Escape NULs and surrogates, as from an undecodable file name, which JSON and SQL refuse."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def configure(settings: ServiceSettings) -> None:
    """Log to standard error: plain lines on a terminal, JSON anywhere else."""
    handler = logging.StreamHandler()
    if settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty()):
        handler.setFormatter(_TextFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    else:
        handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in ("secateur", "secateur_app", "secateur_workers"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
