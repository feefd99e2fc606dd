"""The training loop. Every step that trains runs this one."""

import copy
import math
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

from torch import Tensor

from secateur.context import Context
from secateur.data.batch import Batch
from secateur.evaluation.holdout import Holdout, merit
from secateur.evaluation.inference import Predictor
from secateur.model.graph import main_output
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.errors import DivergedError
from secateur.spec.training import Review
from secateur.train.learner import Learner, Mode
from secateur.train.plan import TrainingPlan
from secateur.train.replicas import replicas
from secateur.train.series import Series


@dataclass(frozen=True)
class Weights:
    """A copy, on the CPU, of all that training changes in a model."""

    tensors: dict[str, Tensor]
    masks: dict[str, Tensor]

    @classmethod
    def of(cls, model: Model) -> "Weights":
        return cls(
            {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()},
            {name: mask.to("cpu", copy=True) for name, mask in model.masks.items()},
        )


class Loop:
    """A run of training, from the start or from the reporter's snapshot."""

    def __init__(
        self, model: Model, plan: TrainingPlan, mode: Mode, holdout: Holdout, context: Context
    ) -> None:
        self._start, self._plan, self._holdout = model, plan, holdout
        self._reporter, self._world = context.reporter, context.devices
        state = context.reporter.resumed()
        if state is not None:
            mode = Mode(**state["mode"])
        self.learner = Learner(model, plan, mode, context.device, (0, context.devices))
        self.series = Series(plan, context.reporter, scaled=mode.precision == "float16")
        self.latest: Review | None = None
        self.best: Review | None = None
        self._best_weights: Weights | None = None
        self._stale = 0  # reviews since the best one
        self._checkpointed = False
        self._passes = plan.passes  # as the user was last told
        if state is not None:
            self._load_state_dict(state)

    def run(self) -> None:
        if self.finished:
            return
        with replicas(self._start, self.learner, self._world):
            for batch in self.learner.batches():
                self._step(batch)
                self._after_step(batch)
                self._reporter.progress("training", self._done)
                self._reporter.snapshot(self.learner.iteration, self._state_dict)
                if self.finished:
                    break
                self.series.start_clock()

    @property
    def finished(self) -> bool:
        patience = self._plan.options.patience
        return self._done == 1 or (patience is not None and self._stale >= patience)

    def model(self, *, best: bool) -> Model:
        """The best or the latest weights, as a model on the CPU."""
        kept = self._best_weights if best else None
        return self._with(kept or Weights.of(self.learner.model))

    def unchanged(self) -> Model:
        """The starting weights, as such a model."""
        return self._with(Weights.of(self._start))

    def _with(self, weights: Weights) -> Model:
        model = copy.deepcopy(self._start).cpu().eval()
        model.load_state_dict(weights.tensors)
        model.masks = dict(weights.masks)
        model.card = self._plan.card.model_copy(update={"weights": "derived"})
        return model

    @property
    def _done(self) -> float:
        return self.learner.iteration / self._plan.iterations

    def _step(self, batch: Batch) -> None:
        mode = self.learner.mode
        self.series.add(self.learner.step(batch))
        if self.learner.mode != mode:
            self._reporter.warn(
                f"{mode.precision} gave a gradient that is not finite at step "
                f"{self.learner.iteration}, so training went on in {self.learner.mode.precision}"
            )
        if self.learner.passes > self._passes:
            self._passes = self.learner.passes
            self._reporter.warn(
                f"memory ran out, so each step's {self._plan.step_size} images are now taken "
                f"in {self._passes} passes and their gradients added"
            )

    def _check_steps(self) -> None:
        """Wait for the steps since the last check, and stop if one of them was not finite."""
        steps = self.series.read()
        for iteration, values in enumerate(steps, self.learner.iteration - len(steps) + 1):
            for name, what in (("loss", "the loss"), ("grad_norm", "the gradient")):
                if not math.isfinite(values.get(name, 0)):
                    self._diverge(what, iteration)

    def _after_step(self, batch: Batch) -> None:
        """Review, checkpoint and report, where each is due."""
        iteration, per_epoch = self.learner.iteration, self._plan.per_epoch
        epoch_over = iteration % per_epoch == 0 or self._done == 1
        every = self._plan.options.checkpoint_every
        checkpoint = every is not None and iteration % max(1, round(every * per_epoch)) == 0
        due = epoch_over or self.series.due(iteration)
        if checkpoint or due or self.learner.device.type == "cpu":
            self._check_steps()
        if checkpoint or epoch_over:
            # A step can ruin the weights although its own loss was finite.
            output = Predictor(self.learner.model, self.learner.device)(batch[:2])
            if not main_output(output).isfinite().all():
                self._diverge("the model's output")
        review = self._review() if epoch_over else None
        if checkpoint:
            self._reporter.checkpoint(iteration, self.model(best=False))
            self._checkpointed = True
        if due:
            self.series.emit(iteration, review)

    def _review(self) -> Review | None:
        span = Span(self._reporter, "training", self._done, self._done)
        review = self._holdout.review(self.learner.model, self.learner.iteration, span)
        if review is None:
            return None
        if not math.isfinite((review.loss or 0) + (review.divergence or 0)):
            self._diverge("the loss on the holdout")
        self.latest = review
        if self._plan.hook.settled(self._done):
            gain = math.inf if self.best is None else merit(review) - merit(self.best)
            self._stale = 0 if gain > 0 else self._stale + 1
            if gain >= 0:  # of equals, the one that has trained longer
                self.best, self._best_weights = review, Weights.of(self.learner.model)
        return review

    def _diverge(self, what: str, at: int | None = None) -> NoReturn:
        kept = "the checkpoints saved before it are kept"
        if not self._checkpointed:
            iteration = 0 if self.best is None else self.best.iteration
            self._reporter.checkpoint(
                iteration, self.model(best=True) if iteration else self._start
            )
            kept = f"the weights of step {iteration} are kept as a checkpoint"
        raise DivergedError(
            f"{what} is not finite at optimiser step {at or self.learner.iteration} of "
            f"{self._plan.iterations} in `{self._plan.options.type}`; {kept}. Lower `lr` "
            f"from {self._plan.lr:g}, or set `clip_grad_norm`"
        )

    def _state_dict(self) -> dict[str, Any]:
        self._check_steps()
        return {
            "options": self._plan.options.plain(),
            "mode": asdict(self.learner.mode),
            "learner": self.learner.state_dict(),
            "series": self.series.state_dict(),
            "latest": self.latest and self.latest.model_dump(),
            "best": self.best and self.best.model_dump(),
            "best_weights": self._best_weights and vars(self._best_weights),
            "stale": self._stale,
            "checkpointed": self._checkpointed,
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state["learner"])
        self.series.load_state_dict(state["series"])
        self.latest = state["latest"] and Review(**state["latest"])
        self.best = state["best"] and Review(**state["best"])
        self._best_weights = state["best_weights"] and Weights(**state["best_weights"])
        self._stale, self._checkpointed = state["stale"], state["checkpointed"]
