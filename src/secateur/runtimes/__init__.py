"""The runtimes that models are timed in, and the files that they load."""

from pkgutil import resolve_name

from secateur.runtimes.base import Runtime
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.speed import Target


def runtime_of(target: Target) -> Runtime:
    return resolve_name(RUNTIMES[target.runtime].implementation)(target)
