"""A job: its steps, where it runs, and its outcome."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from secateur.spec.base import Record, Seed, Spec
from secateur.spec.errors import InvalidRequestError
from secateur.spec.evaluation import Evaluate, EvaluateResult, Measures
from secateur.spec.masking import Mask, MaskResult
from secateur.spec.projection import Project, ProjectResult
from secateur.spec.pruning import Analyze, AnalyzeResult, Prune, PruneResult
from secateur.spec.speed import Speed, Target
from secateur.spec.training import Distill, Train, TrainResult

MAX_STEPS = 64

Step = Annotated[
    Evaluate | Analyze | Prune | Project | Mask | Train | Distill, Field(discriminator="type")
]
StepResult = Annotated[
    EvaluateResult | AnalyzeResult | PruneResult | ProjectResult | MaskResult | TrainResult,
    Field(discriminator="type"),
]


class Job(Spec):
    """Steps to run in order, each on the model that the one before it left."""

    steps: tuple[Step, ...] = Field(max_length=MAX_STEPS)
    seed: Seed = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to compute. `auto` takes a GPU where there is one."""
    devices: int = Field(default=1, ge=1, le=64)
    """How many GPUs, or CPU processes, share the training."""
    target: Target = Target()

    @field_validator("steps")
    @classmethod
    def _needs_a_step(cls, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        if not steps:
            raise ValueError('give at least one step, such as {"type": "evaluate"}')
        return steps

    @property
    def teachers(self) -> set[str]:
        """The models, other than its input, that the job needs."""
        return {name for step in self.steps if (name := getattr(step, "teacher", None))}

    @property
    def changes_model(self) -> bool:
        return any(step.changes_model for step in self.steps)

    def check_inputs(self, *, has_model: bool, has_dataset: bool) -> None:
        """Refuse a job that lacks something which one of its steps needs."""
        if not has_model:
            raise InvalidRequestError("model: these steps need a model; give one as `model`")
        for index, step in enumerate(self.steps):
            if step.needs_data and not has_dataset:
                raise InvalidRequestError(
                    f"dataset: steps[{index}] ({step.type}) needs data; give some as `dataset`"
                )


class Outcome(Record):
    """The evidence that a finished job leaves."""

    before: Measures
    after: Measures
    steps: tuple[StepResult, ...]
    speed: Speed | None = None
    """Where the job compresses."""
    notes: tuple[str, ...] = ()
    """Every warning that the job gave."""
