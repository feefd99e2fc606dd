"""`require`: what a result must show to be accepted."""

from collections.abc import Iterator
from typing import Self

from pydantic import Field, model_validator

from secateur.spec.base import Spec
from secateur.spec.evaluation import Measures
from secateur.spec.quantization import Drop
from secateur.spec.speed import Speed


class Requirements(Spec):
    """Checked on the report's samples and the last timing. A job that misses one still succeeds."""

    max_drop: Drop | None = None
    """The most of the job's metric that the result may lose."""
    speedup: float | None = Field(default=None, gt=0)
    """How many times as fast it must be, at least."""
    size_mb: float | None = Field(default=None, gt=0)
    """The most that the file to deploy may take, in millions of bytes."""

    @model_validator(mode="after")
    def _needs_a_limit(self) -> Self:
        if not self.model_dump(exclude_none=True):
            raise ValueError('give max_drop, speedup or size_mb, as in {"max_drop": 0.01}')
        return self

    def unmet(self, after: Measures, speed: Speed | None) -> Iterator[str]:
        """A sentence for each that is missed. What was not measured counts as missed."""
        for name, limit, found, sign in (
            ("max_drop", self.max_drop, after.drop, 1),
            ("speedup", self.speedup, speed.speedup if speed else None, -1),
            ("size_mb", self.size_mb, after.size_mb, 1),
        ):
            if limit is None:
                continue
            if found is None:
                yield f"{name}: {limit:g} is required, and it could not be measured"
            elif not sign * (found - limit) <= 1e-9:  # a difference of two scores is not exact
                yield f"{name}: {limit:g} is required, and the result has {found:.4g}"
