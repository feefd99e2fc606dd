"""The `mask` step."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from secateur.spec.base import Record, StepRecord, StepSpec
from secateur.spec.training import Distill, Train, TrainResult


def _n_of_m(pattern: str) -> tuple[int, int] | None:
    n, _, m = pattern.partition(":")
    return (int(n), int(m)) if n.isdecimal() and m.isdecimal() else None


def _known(pattern: str) -> str:
    n, m = _n_of_m(pattern) or (0, 0)
    if pattern not in ("unstructured", "columns", "zeros") and not 0 < n < m:
        raise ValueError(
            "a pattern is unstructured, columns, zeros, or N:M with 0 < N < M, such as 2:4"
        )
    return pattern


def _zeroed(share: float) -> float:
    if not 0 <= share < 1:
        example = f"{share / 100:g} for {share:g}%" if 1 < share < 100 else "0.5 for half"
        raise ValueError(f"sparsity is the fraction to zero, from 0 to below 1; write {example}")
    return share


class Mask(StepSpec):
    """Zero weights, and hold them at zero through later training. No layer changes its shape."""

    type: Literal["mask"] = "mask"
    pattern: Annotated[str, Field(max_length=16), AfterValidator(_known)] | None = None
    """`unstructured`, `columns`, N:M such as `2:4`, or `zeros` for the present ones.

    By default `unstructured` with a `sparsity` and `zeros` without.
    """
    sparsity: Annotated[float, AfterValidator(_zeroed)] | None = None
    """The share of weights, or of each layer's columns, to zero."""
    scope: Literal["global", "layer"] | None = None
    """Whether `unstructured` ranks all weights together (the default) or each layer's apart."""
    include: tuple[str, ...] | None = None
    """Mask only the layers that match these patterns."""
    exclude: tuple[str, ...] = ()
    during: Annotated[Train | Distill, Field(discriminator="type")] | None = None
    """A training step during which the mask grows. By default it is applied at once."""
    ramp: float = Field(default=0.6, gt=0, le=1)
    """The share of that training after which the mask is complete."""

    @model_validator(mode="after")
    def _options_suit_the_pattern(self) -> Self:
        by_share = self.kind in ("unstructured", "columns")
        if by_share and self.sparsity is None:
            raise ValueError(f'the pattern {self.kind} needs a share; add "sparsity": 0.5 for half')
        if not by_share and self.sparsity is not None:
            raise ValueError(f"the pattern {self.kind} fixes the sparsity; leave `sparsity` out")
        if self.scope == "global" and self.kind != "unstructured":
            raise ValueError("only the pattern unstructured ranks globally; leave `scope` out")
        return self

    @property
    def kind(self) -> str:
        """The pattern, with its default filled in."""
        return self.pattern or ("zeros" if self.sparsity is None else "unstructured")

    @property
    def n_of_m(self) -> tuple[int, int] | None:
        return _n_of_m(self.kind)

    @property
    def training(self) -> Train | Distill | None:
        return self.during

    @property
    def teacher(self) -> str | None:
        return self.during.teacher if isinstance(self.during, Distill) else None

    @property
    def needs_data(self) -> bool:
        return self.during is not None

    @property
    def effort(self) -> float:
        return super().effort if self.during is None else self.during.effort


class MaskedWeight(Record):
    name: str
    size: int
    masked: int
    """Elements held at zero, by this step or an earlier one."""


class MaskResult(StepRecord):
    type: Literal["mask"] = "mask"
    pattern: str
    sparsity: float
    """The share that is held at zero, of the weights listed in `weights`."""
    weights: tuple[MaskedWeight, ...]
    skipped: tuple[str, ...] = ()
    """Weights that the pattern does not fit, such as three input channels under 2:4."""
    training: TrainResult | None = None
