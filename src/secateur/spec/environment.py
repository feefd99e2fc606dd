"""Settings that the operator of a machine gives the engine, as `SECATEUR_*` variables."""

from typing import Self

from pydantic import ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from secateur.spec.base import describe
from secateur.spec.errors import InvalidRequestError


class Environment(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SECATEUR_", env_ignore_empty=True, frozen=True)

    @classmethod
    def read(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            problem = describe(error.errors())
            raise InvalidRequestError(f"a SECATEUR_* variable is invalid: {problem}") from None
