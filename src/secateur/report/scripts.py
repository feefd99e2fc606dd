"""The files that a report holds inline, and that the service's pages fetch."""

import base64
import gzip
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

ASSETS = Path(__file__).with_name("assets")


def shipped(package: str, name: str) -> Path:
    """A file of another package, which is not imported for it."""
    spec = find_spec(package)
    assert spec and spec.origin, f"{package} is not installed"
    return Path(spec.origin).parent / name


def plotly() -> Path:
    return shipped("plotly", "package_data/plotly.min.js")


@cache
def packed_plotly() -> str:
    """At 40% of its size. The report's own script unpacks it."""
    return base64.b64encode(gzip.compress(plotly().read_bytes(), 6, mtime=0)).decode()


def read(*names: str) -> str:
    return "".join((ASSETS / name).read_text("utf-8") for name in names)


@cache
def report_script() -> str:
    return read("charts.js", "report.js")


def script_sources() -> str:
    """For a Content-Security-Policy: the report's script, and what it unpacks."""
    digest = base64.b64encode(hashlib.sha256(report_script().encode()).digest()).decode()
    return f"'sha256-{digest}' blob:"
