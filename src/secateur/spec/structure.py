"""The steps that take away pixels, tokens or whole blocks."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from secateur.spec.base import StepRecord, StepSpec
from secateur.spec.pruning import Passes, Remaining

Side = Annotated[int, Field(ge=1, le=65_536)]


class Resize(StepSpec):
    """Shrink the image inside the model, which still takes and gives the shapes that it did."""

    type: Literal["resize"] = "resize"
    size: Side | tuple[Side, Side]
    """What the layers see: [height, width], or the shorter side."""
    crop: Side | tuple[Side, Side] | None = None
    """First keep only a centre of this size. The model is then blind to the edges."""

    learns: ClassVar[bool] = False


class DropBlocks(StepSpec):
    """Remove residual branches: convolutional blocks, attentions or MLPs."""

    type: Literal["drop_blocks"] = "drop_blocks"
    blocks: tuple[str, ...] = Field(min_length=1)
    """Layer patterns. Each branch that holds a matching layer goes."""
    images: int | None = Field(default=None, ge=1, le=1_000_000)
    """Training samples to repair the rest on, as for `prune`."""
    passes: Passes | None = None
    """Over those samples, as for `prune`."""

    learns: ClassVar[bool] = False


class MergeTokens(StepSpec):
    """Merge similar patches of a vision transformer, some after each attention."""

    type: Literal["merge_tokens"] = "merge_tokens"
    keep: Remaining | tuple[Annotated[int, Field(ge=0)], ...]
    """The share of the work to keep, or the patches that are left after each attention."""

    learns: ClassVar[bool] = False


class StructureResult(StepRecord):
    type: Literal["resize", "drop_blocks", "merge_tokens"]
    change: str
    """What was done, in words."""
    remaining: dict[str, float]
    """The fractions of `macs` and `params` that are left."""
