"""A job: its steps, where it runs, and its outcome."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from secateur.spec.acceptance import Requirements
from secateur.spec.base import Record, Seed, Spec
from secateur.spec.compression import Compress, CompressResult
from secateur.spec.condensation import Condense, CondenseResult
from secateur.spec.decomposition import Decompose, DecomposeResult
from secateur.spec.errors import InvalidRequestError
from secateur.spec.evaluation import Evaluate, EvaluateResult, Measures
from secateur.spec.language import DECODER_RUNTIMES, LLAMA_CPP
from secateur.spec.masking import Mask, MaskResult
from secateur.spec.metrics import MetricName
from secateur.spec.profiling import Profile, ProfileResult
from secateur.spec.projection import Project, ProjectResult
from secateur.spec.pruning import Analyze, AnalyzeResult, Prune, PruneResult
from secateur.spec.quantization import Quantize, QuantizeResult
from secateur.spec.speed import Metric, Speed, Target
from secateur.spec.structure import DropBlocks, MergeTokens, Resize, StructureResult
from secateur.spec.training import Distill, Train, TrainResult

MAX_STEPS = 64

Step = Annotated[
    Evaluate
    | Analyze
    | Prune
    | Project
    | Mask
    | Train
    | Distill
    | Profile
    | Decompose
    | Resize
    | DropBlocks
    | MergeTokens
    | Quantize
    | Compress
    | Condense,
    Field(discriminator="type"),
]
StepResult = Annotated[
    EvaluateResult
    | AnalyzeResult
    | PruneResult
    | ProjectResult
    | MaskResult
    | TrainResult
    | ProfileResult
    | DecomposeResult
    | StructureResult
    | QuantizeResult
    | CompressResult
    | CondenseResult,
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
    metric: MetricName | None = None
    """What `max_drop`, the best epoch and the report go by. By default the task's own."""
    require: Requirements | None = None
    """What the result must show for `accepted` to be true."""

    @field_validator("steps")
    @classmethod
    def _needs_a_step(cls, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        if not steps:
            raise ValueError('give at least one step, such as {"type": "evaluate"}')
        return steps

    @model_validator(mode="after")
    def _int8_comes_last(self) -> Self:
        for index, step in enumerate(self.steps[:-1]):
            if isinstance(step, Quantize):
                raise ValueError(f"steps[{index}]: quantize must be the last step; move it there")
            if isinstance(step, Compress) and step.int8 and self._may_quantize(step):
                raise ValueError(
                    f"steps[{index}]: compress may quantize, so it must be the last step; "
                    'move it there, or add "int8": false'
                )
        if not self.takes_decoders:  # otherwise it depends on the model
            self._check_precision()
        return self

    def _check_precision(self) -> None:
        last, runs = self.steps[-1], self.target.precisions
        if isinstance(last, Quantize) and last.precision not in runs:
            raise InvalidRequestError(
                f"target: {self.target.runtime} on the {self.target.device} runs no "
                f"{last.precision} file. That is timed in onnxruntime on the cpu; use that"
                + (f', or write "precision": "{runs[0]}"' if runs else "")
            )

    @property
    def takes_decoders(self) -> bool:
        """Whether its target runs language models."""
        return self.target.runtime in DECODER_RUNTIMES

    def _may_quantize(self, step: Compress) -> bool:
        """For speed it takes int8, or fp16 on a GPU, and for a size any precision."""
        sized = bool(step.budget and step.budget.limits().keys() & {"size", "size_mb"})
        timed = step.budget is None or bool(step.budget.metrics)
        return self.target.runs_int8 or ((sized or timed) and bool(self.target.precisions))

    @model_validator(mode="after")
    def _condenses_once(self) -> Self:
        if sum(isinstance(step, Condense) for step in self.steps) > 1:
            raise ValueError("steps: a job can condense only once; make a job for each")
        return self

    def readings_before(self, index: int) -> Profile | None:
        """The latest step before this place that supplies costs measured elsewhere."""
        earlier = reversed(self.steps[:index])
        return next((s for s in earlier if isinstance(s, Profile) and s.supplied), None)

    @property
    def meters(self) -> set[Metric]:
        """What the job has to measure on its target."""
        needed: set[Metric] = {"latency"} if self.require and self.require.speedup else set()
        for index, step in enumerate(self.steps):
            if isinstance(step, Profile) and not (step.export or step.supplied):
                needed.add(step.metric)
            elif step.compresses:
                given, budget = self.readings_before(index), getattr(step, "budget", None)
                asked = set(budget.metrics if budget else ())
                # Without llama.cpp its file is still written, and goes untimed.
                needed |= {"latency"} if self.target.runtime != LLAMA_CPP else set()
                needed |= asked.difference(given.supplied if given else ())
        return needed

    @property
    def teachers(self) -> set[str]:
        """The models, other than its input, that the job needs."""
        return {name for step in self.steps if (name := getattr(step, "teacher", None))}

    @property
    def continued(self) -> set[str]:
        """The earlier searches that the job goes on with."""
        return {name for step in self.steps if (name := getattr(step, "continue_from", None))}

    @property
    def changes_model(self) -> bool:
        return any(step.changes_model for step in self.steps)

    def check_inputs(
        self, *, has_model: bool, has_dataset: bool, generates: bool | None = None
    ) -> None:
        """Refuse a job that lacks something which one of its steps needs.

        `generates` says whether the model is a language model, where that is known yet.
        """
        if not has_model and not all(isinstance(step, Condense) for step in self.steps):
            raise InvalidRequestError("model: these steps need a model; give one as `model`")
        if generates or (generates is None and self.takes_decoders):
            return  # it writes its own data
        if generates is not None:
            self._check_target_of_graph()
        if self.require and self.require.max_drop is not None and not has_dataset:
            raise InvalidRequestError(
                "dataset: require.max_drop needs data; give some as `dataset`"
            )
        for index, step in enumerate(self.steps):
            if step.needs_data and not has_dataset:
                raise InvalidRequestError(
                    f"dataset: steps[{index}] ({step.type}) needs data; give some as `dataset`"
                )

    def _check_target_of_graph(self) -> None:
        if self.target.runtime == LLAMA_CPP:
            raise InvalidRequestError(
                f"target.runtime: {LLAMA_CPP} is for models that write text; leave it out"
            )
        self._check_precision()
        for index, step in enumerate(self.steps):
            if isinstance(step, Quantize) and step.types:
                raise InvalidRequestError(
                    f"steps[{index}].types: those are for a language model; use `spare`"
                )
            if isinstance(step, Resize | MergeTokens | Decompose) and self.target.from_config:
                raise InvalidRequestError(
                    f"steps[{index}] ({step.type}): {self.target.runtime} cannot load such a "
                    "model; use prune, drop_blocks or compress, or the runtime torch"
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
    warnings: tuple[str, ...] = ()
    """What the verdict starts with: a large loss, a guess, or something left unmeasured."""
    verdict: str | None = None
    """The warnings, and then the result in one sentence."""
    plan: list[dict[str, Any]] = Field(default_factory=list)
    """The steps that make this model again, and the same shapes from a retrained one."""
    accepted: bool | None = None
    """Whether the result meets the job's `require`. None where there is none."""
    unmet: tuple[str, ...] = ()
    """Why not."""
