"""How a command ends: with one line that says why, and a status for scripts."""

from collections.abc import Iterator
from contextlib import contextmanager

from secateur.spec.errors import SecateurError

FAILED, BAD_INPUT, OUT_OF_REACH, NO_SERVER, NOT_ACCEPTED, INTERRUPTED = 1, 2, 3, 4, 5, 130

_STATUSES = {
    BAD_INPUT: ("invalid_request", "invalid_model", "invalid_dataset", "mismatch", "not_found"),
    OUT_OF_REACH: ("budget_unreachable",),
    NO_SERVER: (
        "unreachable",
        "unavailable",
        "bad_answer",
        "unauthorized",
        "forbidden_host",
        "read_only",
    ),
    INTERRUPTED: ("interrupted",),
}


class InterruptedCommandError(SecateurError):
    code = "interrupted"


def status_of(error: SecateurError) -> int:
    return next((status for status, codes in _STATUSES.items() if error.code in codes), FAILED)


@contextmanager
def interruptible(fate: str) -> Iterator[None]:
    """Have Ctrl-C say what became of the job."""
    try:
        yield
    except KeyboardInterrupt:
        raise InterruptedCommandError(f"interrupted. {fate}") from None
