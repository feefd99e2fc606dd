"""The runtimes that models are timed in, and the files that they load."""

import os
from pkgutil import resolve_name

from secateur.runtimes.base import Runtime
from secateur.spec.errors import MeterError
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.speed import Target

# Merely importing OpenVINO would otherwise report to its makers.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


def runtime_of(target: Target) -> Runtime:
    info = RUNTIMES[target.runtime]
    # Without its program a runtime can still write its files. It refuses when asked to time them.
    if not (info.installed or info.program):
        raise MeterError(
            f"target.runtime: {target.runtime} is not installed here; run pip install "
            f'"secateur[{info.extra}]", or write "runtime": "{Target().runtime}"'
        )
    return resolve_name(info.implementation)(target)
