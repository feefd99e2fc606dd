"""What a job leaves in memory."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from secateur.data.dataset import Dataset
from secateur.data.saving import deliver_dataset
from secateur.evaluation.scoring import checksum
from secateur.model.module import Model
from secateur.native.hub_onnx import ONNX_FILES
from secateur.native.model_card import attach_evidence
from secateur.pipeline.models import AnyModel, deliver, deliver_layout
from secateur.report.folder import RESULT_FILE, write_report
from secateur.report.page import Report
from secateur.runtimes.export import MODEL_FILES
from secateur.spec.errors import InvalidRequestError
from secateur.spec.evaluation import Measures
from secateur.spec.jobs import Outcome, StepResult
from secateur.spec.language import GGUF_FILE
from secateur.spec.speed import Speed

_WEIGHT_FILES = {*MODEL_FILES, *ONNX_FILES.values(), "transformers.safetensors", GGUF_FILE}


@dataclass(frozen=True)
class Result:
    """The model that a job made, and the evidence."""

    model: AnyModel | None = field(repr=False)
    """None for a job that had none, and only condensed a dataset."""
    outcome: Outcome
    _report: Report = field(repr=False)
    """The fields with an underscore are for Secateur's own library and workers."""
    models: tuple[AnyModel, ...] = field(default=(), repr=False)
    """The frontier of a `compress` step, or the samples that `profile` exports, in order."""
    dataset: Dataset | None = None
    """What a `condense` step made."""
    _ancestor: AnyModel | None = field(default=None, repr=False)
    """The trained model that `model` was compressed from."""
    _scored: int | None = field(init=False, repr=False)
    """The checksum of the weights that the evidence is about."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "_scored", self._checksum())
        if isinstance(self.model, Model):
            attach_evidence(self.model, self.outcome)

    @property
    def before(self) -> Measures:
        return self.outcome.before

    @property
    def after(self) -> Measures:
        return self.outcome.after

    @property
    def steps(self) -> tuple[StepResult, ...]:
        return self.outcome.steps

    @property
    def speed(self) -> Speed | None:
        return self.outcome.speed

    @property
    def notes(self) -> tuple[str, ...]:
        return self.outcome.notes

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why the result should not be taken at its word. A good one has none."""
        return self.outcome.warnings

    @property
    def plan(self) -> list[dict[str, Any]]:
        """The steps that make this model again: `secateur.run(result.plan, ...)`."""
        return deepcopy(self.outcome.plan)

    @property
    def accepted(self) -> bool | None:
        """Whether the result meets the job's `require`. None where there was none."""
        return self.outcome.accepted

    @property
    def unmet(self) -> tuple[str, ...]:
        return self.outcome.unmet

    @property
    def verdict(self) -> str:
        """The warnings, and then the result in one sentence."""
        return self.outcome.verdict or ""

    def save(self, folder: str | PathLike[str], *, title: str | None = None) -> Path:
        """Write what the job made, its plan and its evidence, and give the report's path."""
        if self._checksum() != self._scored:
            raise InvalidRequestError(
                "the weights of `result.model` have changed since the job scored them, so its "
                "report would be untrue of them; write them alone with result.model.save(path), "
                'or score them in a new job, such as [{"type": "evaluate"}] or a `quantize`'
            )
        folder, outcome = Path(folder), self.outcome
        files = deliver_dataset(self.dataset, folder) if self.dataset else {}
        if self.model and self._report.job.changes_model:
            delivery, layout = deliver(self.model, folder), deliver_layout(self.model, folder)
            files |= delivery.files
            notes = self.notes + delivery.notes + layout.notes
            outcome = outcome.model_copy(update={"notes": notes})
            if (folder / RESULT_FILE).exists():  # an earlier result's, which this one replaces
                for stale in _WEIGHT_FILES - {*files, *layout.files}:
                    (folder / stale).unlink(missing_ok=True)
        return write_report(folder, replace(self._report, title=title), outcome, files)

    def _checksum(self) -> int | None:
        """A language model cannot be changed in place."""
        return checksum(self.model) if isinstance(self.model, Model) else None
