"""What the operator of a machine decides about measuring, through `SECATEUR_*` variables."""

from pathlib import Path

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from secateur.spec.base import describe
from secateur.spec.errors import InvalidRequestError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SECATEUR_", env_ignore_empty=True, frozen=True)

    timing_seconds: float = Field(default=4, ge=0, le=3600)
    """How long a comparison may go on while its ratio is unsure. 0 leaves results untimed."""
    energy_seconds: float = Field(default=1, gt=0, le=60)
    """The window over which an energy counter is read."""
    powercap_dir: Path = Path("/sys/class/powercap")
    """Where RAPL's counters are, which a container has to mount elsewhere."""


def read_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = describe(error.errors())
        raise InvalidRequestError(f"a SECATEUR_* variable is invalid: {problem}") from None
