"""Errors of the service. `status` is the HTTP status of each one's problem."""

from secateur.spec.errors import SecateurError


class StoreError(SecateurError):
    status = 500


class NotFoundError(StoreError):
    code = "not_found"
    status = 404


class InUseError(StoreError):
    code = "in_use"
    status = 409


class TooLargeError(StoreError):
    code = "too_large"
    status = 413


class KeyReusedError(StoreError):
    code = "idempotency_key_reused"
    status = 422


class QueueFullError(StoreError):
    code = "queue_full"
    status = 429


class UnavailableError(StoreError):
    """A dependency is down. The same call may work later."""

    code = "unavailable"
    status = 503


class StorageFullError(StoreError):
    code = "storage_full"
    status = 507


class QuotaError(StoreError):
    code = "quota_exceeded"
    status = 507


class SettingsError(StoreError):
    code = "invalid_settings"
