"""The `train` and `distill` steps: choosing the teacher and the holdout, then running the loop."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from secateur.context import Context
from secateur.evaluation.chance import chance_score, is_untrained
from secateur.evaluation.holdout import Holdout, merit
from secateur.evaluation.teacher import alignment
from secateur.formats.fingerprint import fingerprint
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.span import Span
from secateur.spec.errors import MismatchError
from secateur.spec.training import Distill, Review, Train, Training, TrainResult
from secateur.train.hints import Hint, find_hint, has_other_positions
from secateur.train.learner import Mode
from secateur.train.loop import Loop
from secateur.train.plan import Hook, TrainingPlan, plan_training
from secateur.train.settling import settle

_RECOVERABLE = 0.5  # a student with more of its answers wrong has to learn anew
_SATURATED = 0.97  # a holdout score that suggests images which the model was trained on


@dataclass(frozen=True)
class Teaching:
    """The teacher, and its term's share of the loss."""

    name: str | None = None
    model: Model | None = None
    weight: float = 0.0


def train(model: Model, step: Train, context: Context) -> tuple[Model, TrainResult]:
    """Train on labels: from the start if the weights are random, and gently if not."""
    return fit(model, step, context)


def distill(model: Model, step: Distill, context: Context) -> tuple[Model, TrainResult]:
    """Train against a teacher."""
    return fit(model, step, context)


def fit(
    model: Model, step: Train | Distill, context: Context, hook: Hook | None = None
) -> tuple[Model, TrainResult]:
    """Run a training step, with a method's `hook` after each optimiser step."""
    began, gpus = time.perf_counter(), [context.device.index or 0] * (context.device.type == "cuda")
    with torch.random.fork_rng(gpus, device_type="cuda"), torch.enable_grad(), reusing_memory():
        untrained = is_untrained(model, context)
        # A hook is about to damage the model, which can then learn from what it was.
        student = model if hook is None else None
        teaching = _teaching(model, student, step, context)
        guide = None if untrained and not teaching.weight else _guide(student, teaching, context)
        augment, brief = (
            guide is not None or not untrained,
            step.keep == "last" and not step.patience,
        )
        holdout = Holdout(context, guide=guide, augment=augment, brief=brief)
        start = holdout.review(model, 0, Span(context.reporter, "checking"))
        damage = None if untrained else _damage(start) if hook is None else 1.0
        # A method that takes weights away must be free to give up features.
        taught = bool(teaching.weight) and teaching.model is not model and hook is None
        if state := context.reporter.resumed():
            step = step.parse(state["options"]) if "options" in state else step
        elif isinstance(step, Distill) and step.recovery is None:
            sound = taught and damage is not None and damage < _RECOVERABLE
            step = step.model_copy(update={"recovery": sound})
        if isinstance(step, Distill):
            step = _with_weights(step, has_other_positions(model, teaching.model or model))
        planned = partial(
            plan_training,
            model,
            context=context,
            teacher=teaching.model,
            teacher_weight=teaching.weight,
            hook=hook or Hook(),
            damage=damage,
            hint=_hint(model, teaching.model, step, context) if taught else None,
        )
        if not state:
            step = settle(model, step, planned, context, began, holdout.seconds)
        plan = planned(step)
        loop = Loop(model, plan, Mode.of(step), holdout, context)
        _announce(plan, loop, context)
        loop.run()
    return _deliver(loop, plan, teaching, start, holdout, context)


def settled(step: Training | None, result: TrainResult | None) -> dict[str, Any] | None:
    """A training step as a plan holds it: with all that was timed or tried written out."""
    if step is None or result is None:
        return None
    return result.plan[0] if result.plan else step.plain()


def _with_weights(step: Distill, coarser: bool) -> Distill:
    """The teacher term's defaults. A student with fewer pixels learns most from pooled features."""
    temperature, feature_weight = (2, 5) if step.recovery and not coarser else (4, 80)
    usual = {"temperature": temperature, "feature_weight": feature_weight}
    return step.model_copy(update={k: v for k, v in usual.items() if getattr(step, k) is None})


def _hint(model: Model, teacher: Model | None, step: Training, context: Context) -> Hint | None:
    if not (isinstance(step, Distill) and teacher):
        return None
    split = context.data.train.subset(step.images or len(context.data.train), context.seed)
    weight, brief = step.feature_weight or 0, bool(step.recovery)
    return find_hint(model, teacher, weight, split, context.seed, context.device, brief=brief)


def _teaching(
    model: Model, student: Model | None, step: Train | Distill, context: Context
) -> Teaching:
    if isinstance(step, Train) or step.teacher_weight == 0:
        return Teaching()
    labelled = context.data.train.labelled
    weight = step.teacher_weight or (0.9 if labelled else 1.0)
    if step.teacher is not None:
        return Teaching(step.teacher, context.teachers[step.teacher], weight)
    if candidates := _teacher_candidates(student, context):
        name = next(iter(candidates))
        if len(candidates) > 1:
            reviews = {name: _holdout_review(each, context) for name, each in candidates.items()}
            name = min(reviews, key=lambda n: (reviews[n].loss or 0, -(reviews[n].score or 0)))
        return Teaching(name, candidates[name], weight)
    if student is not None:
        context.reporter.warn(
            "the model is its own teacher, so only the labels can teach it anything new; name "
            "the uncompressed model as `teacher`"
        )
    return Teaching("itself", model, step.teacher_weight or (0.5 if labelled else 1.0))


def _teacher_candidates(student: Model | None, context: Context) -> dict[str, Model]:
    """The job's input and its ancestor, unless they are the student or have nothing to teach."""
    candidates: dict[str, Model] = {}
    known = set() if student is None else {fingerprint(student)}
    for name, model in (("input", context.source), ("ancestor", context.ancestor)):
        if model is None or model.card.weights == "random" or fingerprint(model) in known:
            continue
        known.add(fingerprint(model))
        try:
            alignment(model.card, context.data.card)
        except MismatchError:
            continue
        if chance_score(model, context) is None:
            candidates[name] = model
    return candidates


def _guide(student: Model | None, teaching: Teaching, context: Context) -> Model | None:
    """The model whose outputs the holdout judges by, where they say more than the labels do."""
    if teaching.weight >= 0.5 and (teaching.name != "itself" or student is None):
        return teaching.model
    candidates = reversed(_teacher_candidates(student, context).values())
    return next(
        (m for m in candidates if (_holdout_review(m, context).score or 0) >= _SATURATED), None
    )


def _holdout_review(model: Model, context: Context) -> Review:
    holdout = Holdout(context, guide=None, augment=True)
    return holdout.review(model, 0, Span(context.reporter, "checking")) or Review(iteration=0)


def _damage(start: Review | None) -> float:
    """The share of a trained model's answers that training has to change."""
    if start is None:
        return 0.0
    if start.agreement is not None:
        return 1 - start.agreement
    if start.divergence is not None:
        return min(1.0, start.divergence)
    # A moderate error is mostly the task's own, and no rate would remove it.
    return (1 - (start.score or 0.0)) ** 3


def _announce(plan: TrainingPlan, loop: Loop, context: Context) -> None:
    mode = loop.learner.mode
    context.reporter.log(
        f"training for {plan.iterations} steps of {plan.step_size} images with "
        f"{plan.options.optimizer} at {plan.lr:g}, in {mode.precision} and {mode.layout}"
        + ", matching the teacher's features too"
        * bool(plan.hint)
    )


def _deliver(
    loop: Loop,
    plan: TrainingPlan,
    teaching: Teaching,
    start: Review | None,
    holdout: Holdout,
    context: Context,
) -> tuple[Model, TrainResult]:
    learner = loop.learner
    best = plan.options.keep == "best" and loop.best is not None
    kept = loop.best if best else loop.latest
    model = loop.model(best=best)
    if best and start and kept and _start_competes(plan) and merit(start) > merit(kept):
        context.reporter.warn(
            "distilling did not improve the model on the holdout, so it keeps the weights that it "
            f"came with; try more images or epochs, or an `lr` below {plan.lr:g}"
        )
        model, kept = loop.unchanged(), start
    if start and kept and _got_worse(start, kept, plan):
        context.reporter.warn(
            f"training lowered the holdout score from {start.score:.3f} to {kept.score:.3f}; "
            f"try an `lr` below {plan.lr:g}, or more epochs"
        )
    return model, TrainResult(
        type=plan.options.type,
        epochs=learner.iteration / plan.per_epoch,
        iterations=learner.iteration,
        stopped_early=learner.iteration < plan.iterations,
        loss=loop.series.loss,
        chosen_by=holdout.criterion if best else None,
        start=start,
        kept=kept,
        images=len(plan.split),
        batch_size=-(-plan.step_size // learner.passes),
        accumulate=learner.passes,
        lr=plan.lr,
        weight_decay=plan.weight_decay,
        precision=learner.mode.precision,
        layout=learner.mode.layout,
        teacher=teaching.name,
        teacher_weight=teaching.weight,
        recovery=plan.recovery,
        plan=(plan.options.plain(),),
    )


def _start_competes(plan: TrainingPlan) -> bool:
    """Recovery must not harm. Training on labels, or under a method's hook, has other aims."""
    return isinstance(plan.options, Distill) and type(plan.hook) is Hook


def _got_worse(start: Review, kept: Review, plan: TrainingPlan) -> bool:
    """Whether training did clear harm, which is no surprise where a method was at work too."""
    fell = (start.score or 0) - (kept.score or 0) > 0.05
    return fell and merit(kept) < merit(start) and type(plan.hook) is Hook
