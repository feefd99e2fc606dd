"""What the client raises."""

from secateur.spec.errors import SecateurError
from secateur.spec.service import Failure


class ServiceError(SecateurError):
    """A problem that the server answered with. `status` is None where no answer came."""

    def __init__(self, code: str, detail: str, status: int | None = None, wait: float = 0) -> None:
        super().__init__(detail)
        self.code, self.status, self.retry_after = code, status, wait


class FailedError(SecateurError):
    """A job that failed or was cancelled, or an upload that is invalid."""

    def __init__(self, id: str, failure: Failure) -> None:
        super().__init__(failure.detail)
        self.id, self.code = id, failure.code
