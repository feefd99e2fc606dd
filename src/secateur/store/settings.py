"""The service's settings, read from `SECATEUR_*` variables."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from secateur.spec.base import describe
from secateur.store.errors import SettingsError

GIB = 2**30
DAY = 24 * 3600


def _split(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value


def _url_prefix(prefix: str) -> str:
    address = urlsplit(prefix)
    is_whole = address.hostname and address.port != 0 and not address.query
    if address.scheme not in ("http", "https", "s3") or not is_whole:
        raise ValueError(f"{prefix!r} is no prefix like https://HOST/FOLDER or s3://BUCKET/FOLDER")
    return prefix


UrlPrefix = Annotated[str, AfterValidator(_url_prefix)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class ServiceSettings(BaseSettings):
    """docs/deployment.md and docs/limits.md explain each of these."""

    model_config = SettingsConfigDict(env_prefix="SECATEUR_", env_ignore_empty=True, frozen=True)

    home: Folder = Path("~/.local/share/secateur")
    database_url: str | None = None
    broker_url: str | None = None
    storage_url: str | None = None
    data_roots: Annotated[tuple[Folder, ...], NoDecode, BeforeValidator(_split)] = ()
    hub_names: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)] = ()
    allowed_urls: Annotated[tuple[UrlPrefix, ...], NoDecode, BeforeValidator(_split)] = ()
    log_format: Literal["auto", "json", "text"] = "auto"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    max_upload_size: ByteSize = ByteSize(200 * GIB)
    max_json_size: ByteSize = ByteSize(4 * 2**20)
    max_queued_jobs: PositiveInt = 10_000
    max_event_streams: PositiveInt = 500
    max_download_seconds: PositiveFloat = 3600
    max_job_seconds: PositiveFloat = 14 * DAY
    max_job_memory: ByteSize | None = None
    stall_seconds: PositiveFloat = 3600
    stuck_seconds: PositiveFloat = 90
    turn_seconds: PositiveFloat = 600

    cpu_slots: PositiveInt = 1
    input_cache_size: ByteSize = ByteSize(50 * GIB)
    lease_seconds: float = Field(default=30, ge=1)
    snapshot_seconds: PositiveFloat = 30
    drain_seconds: PositiveFloat = 20
    abandoned_seconds: PositiveFloat = 6 * 3600
    backup_seconds: NonNegativeFloat = DAY
    cache_days: PositiveFloat = 30
    checkpoint_days: NonNegativeFloat | None = None

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Read the environment. Those of `overrides` that are not None take precedence."""
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})
        except ValidationError as error:
            named = [{**e, "loc": [f"SECATEUR_{e['loc'][0]}".upper()]} for e in error.errors()]
            raise SettingsError(describe(named)) from None

    @property
    def tick_seconds(self) -> float:
        """The period of renewals and sweeps: several to a lease, and prompt for a cancellation."""
        return min(2.0, self.lease_seconds / 5)
