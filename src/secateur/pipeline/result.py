"""What a job leaves in memory."""

from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

from secateur.data.dataset import Dataset
from secateur.data.saving import deliver_dataset
from secateur.model.module import Model
from secateur.report.folder import write_report
from secateur.report.page import Report
from secateur.runtimes.export import deliver
from secateur.spec.evaluation import Measures
from secateur.spec.jobs import Outcome, StepResult
from secateur.spec.speed import Speed


@dataclass(frozen=True)
class Result:
    """The model that a job made, and the evidence."""

    model: Model | None = field(repr=False)
    """None for a job that had none, and only condensed a dataset."""
    outcome: Outcome
    _report: Report = field(repr=False)
    """The fields with an underscore are for Secateur's own library and workers."""
    models: tuple[Model, ...] = field(default=(), repr=False)
    """The frontier of a `compress` step, or the samples that `profile` exports, in order."""
    dataset: Dataset | None = None
    """What a `condense` step made."""
    _ancestor: Model | None = field(default=None, repr=False)
    """The trained model that `model` was compressed from."""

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
    def verdict(self) -> str:
        """Any warning of a large loss or a guess, and then the result in one sentence."""
        return self.outcome.verdict or ""

    def save(self, folder: str | PathLike[str], *, title: str | None = None) -> Path:
        """Write what the job made, `result.json` and `report.html`, and give the report's path."""
        files = deliver_dataset(self.dataset, Path(folder)) if self.dataset else {}
        outcome = self.outcome
        if self.model and self._report.job.changes_model:
            delivery = deliver(self.model, Path(folder))
            files |= delivery.files
            outcome = outcome.model_copy(update={"notes": self.notes + delivery.notes})
        return write_report(Path(folder), replace(self._report, title=title), outcome, files)
