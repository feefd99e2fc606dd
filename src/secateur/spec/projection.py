"""The `project` step."""

from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, Field, StrictFloat, StrictInt

from secateur.spec.base import StepRecord, StepSpec


def _count_or_share(keep: int | float) -> int | float:
    if keep <= 0 or (isinstance(keep, float) and keep > 1):
        raise ValueError("write a count such as 16, or a share above 0 and at most 1 such as 0.5")
    return keep


class Project(StepSpec):
    """Keep the strongest input channels of some layers, and zero the weights that read the rest."""

    type: Literal["project"] = "project"
    keep: dict[str, Annotated[StrictInt | StrictFloat, AfterValidator(_count_or_share)]] = Field(
        min_length=1
    )
    """For each layer-name pattern, a count of input channels (16) or a share of them (0.5)."""
    zero_filters: bool = False
    """Also zero the filters that then feed nothing."""

    learns: ClassVar[bool] = False


class ProjectResult(StepRecord):
    type: Literal["project"] = "project"
    columns: dict[str, int]
    """The columns kept in each layer."""
    zeroed_filters: dict[str, int]
