"""Errors that a user can act on. Each message names the cause and the fix."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


class SecateurError(Exception):
    """The base of every user error. `code` is stable, and is the `code` of the HTTP problem."""

    code = "error"


class InvalidRequestError(SecateurError, ValueError):
    """Steps or options that are malformed, or that do not suit the model or the data."""

    code = "invalid_request"


class InvalidModelError(SecateurError):
    """A file or module that cannot be read as a model."""

    code = "invalid_model"


class InvalidDatasetError(SecateurError):
    """Files that cannot be read as a dataset."""

    code = "invalid_dataset"


class MismatchError(SecateurError):
    """A model and a dataset, or a student and a teacher, that do not belong together."""

    code = "mismatch"


class BudgetError(SecateurError):
    """A budget that cannot be met. The message says how close the model can get."""

    code = "budget_unreachable"


class MeterError(SecateurError):
    """A target or an energy meter that is not there."""

    code = "no_meter"


class NoiseError(SecateurError):
    """A machine whose measurements vary too much to decide a budget."""

    code = "too_noisy"


class DivergedError(SecateurError):
    """Training reached a loss that is not finite."""

    code = "diverged"


class ExportError(SecateurError):
    """A model that cannot be written in a format, or whose file computes something else."""

    code = "export_failed"


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in a job that already had something to deliver."""

    def __init__(self, model: Any, save: Callable[[Path], Iterable[str]]) -> None:
        super().__init__()
        self.model = model
        """The best `Model` so far."""
        self.save = save
        """Writes its files into a folder, and gives their names."""
