"""From a design to a plan: which sizes, blocks, widths and ranks, and what they cost."""

from collections.abc import Iterable, Sequence

from secateur.compress.builder import Builder
from secateur.compress.cuts import LADDERS
from secateur.compress.cuts.base import REFINING_PASSES, CutContext, Ladder
from secateur.compress.rounding import rounded_sketch, rounding_step
from secateur.compress.strategies import Move
from secateur.cost.landing import land
from secateur.model.module import Model
from secateur.prune.resizing import InapplicableError
from secateur.spec.base import Plan
from secateur.spec.quantization import Quantize
from secateur.spec.training import Distill
from secateur.spec.trials import REPAIRED, CutKind, Design, Rounding, Stage, Trial
from secateur.train.plan import recovery_batch


class Planner:
    """Outlines a trial: its plan and its costs, found from sketches before anything is scored."""

    def __init__(self, shared: CutContext, builder: Builder) -> None:
        self._shared, self._builder, self._meter = shared, builder, shared.meter
        self.ladders: dict[CutKind, tuple[float, ...]] = {}
        self.inapplicable: dict[CutKind, str] = {}
        """What has been learnt of the input model, for the log."""

    def outline(self, move: Move, trials: Sequence[Trial]) -> Trial:
        """The plan is of the float model. `finished` adds the recovery and the rounding."""
        design = move.design
        if design.base is None:
            trial, sketch = self._cuts(design)
        else:
            trial, sketch = self._like(trials[design.base], design), None
        rounding = design.rounding
        if rounding and not any(stage.kind == rounding for stage in trial.stages):
            sketch = sketch or self._builder.build(trial.plan).model
            shares = self._meter.shares(rounded_sketch(sketch, rounding, self._shared))
            stages = (*trial.stages, Stage(kind=rounding, shares=shares))
            trial = trial.model_copy(update={"stages": stages, "shares": shares})
        return trial

    def finished(self, trial: Trial, move: Move, trials: Sequence[Trial], simulate: bool) -> Plan:
        """With `simulate`, a recovery trains with the rounding, and otherwise before it."""
        design, plan = trial.design, trial.plan
        base = None if design.base is None else trials[design.base]
        if base and base.design.model_copy(update={"base": design.base}) == design:
            return base.plan
        recovery = self._recovery(trial, move.seconds) if move.seconds else None
        if design.rounding is None:
            return (*plan, recovery.plain()) if recovery else plan
        if base and base.design.rounding == design.rounding:
            rounding = Quantize.parse(base.plan[-1])
        else:
            rounding = rounding_step(self._builder.build(plan).model, design.rounding, self._shared)
        if recovery and simulate:
            return (*plan, rounding.plain(during=recovery))
        return (*plan, *([recovery.plain()] if recovery else []), rounding.plain(during=None))

    def smallest(self, kinds: Iterable[CutKind], rounding: Rounding | None) -> Model:
        """A sketch with each of these kinds at its deepest, unless that costs more."""
        meter, model = self._meter, self._shared.dense

        def finish(each: Model) -> Model:
            return rounded_sketch(each, rounding, self._shared) if rounding else each

        for kind in kinds:
            try:
                smaller = LADDERS[kind](model, self._shared, Design()).smallest()
            except InapplicableError:
                continue
            model = min(model, smaller, key=meter.excess)
            if meter.excess(model) <= 1:
                return model
        return min(model, finish(model), key=meter.excess)

    def _cuts(self, design: Design) -> tuple[Trial, Model]:
        """Each cut is chosen on the model that the ones before it leave, so those are built."""
        plan: Plan = ()
        sketch, levels, stages = self._shared.dense, {}, []
        kinds = [kind for kind in LADDERS if kind in design.levels]
        for kind in kinds:
            try:
                ladder = LADDERS[kind](self._builder.build(plan).model, self._shared, design)
                level = ladder.nearest(design.levels[kind])
            except InapplicableError as reason:
                if not plan:  # and otherwise an earlier cut has taken all that it could
                    self.inapplicable[kind] = str(reason)
                continue
            if not plan:
                self.ladders[kind] = tuple(ladder.levels)
            if design.land and kind == kinds[-1]:
                level = self._land(ladder, level, margin=kind in REPAIRED)
            plan, sketch, levels[kind] = (*plan, ladder.step(level)), ladder.sketch(level), level
            stages.append(Stage(kind=kind, shares=self._meter.shares(sketch)))
        made = design.model_copy(update={"levels": levels})
        shares = self._meter.shares(sketch)
        return Trial(asked=design, design=made, plan=plan, stages=stages, shares=shares), sketch

    def _like(self, base: Trial, design: Design) -> Trial:
        """The base's float model, or where that is to be refined or recovered anew, its cuts."""
        plan = [step for step in base.plan if step["type"] != "quantize"]
        if design.refined != base.design.refined:
            plan = [s | {"passes": REFINING_PASSES} if _repairs(s) else s for s in plan]
        if design.recovery != base.design.recovery:
            plan = [step for step in plan if step["type"] != "distill"]
        return Trial(asked=design, design=design, plan=plan, stages=base.stages, shares=base.shares)

    def _recovery(self, trial: Trial, seconds: float) -> Distill:
        """It competes with its start as a trial, on more samples than its own holdout has."""
        shared, images = self._shared, max(2, self._shared.learnable)
        # One pass of the teacher, and the student's forward and backward.
        each = shared.seconds_per_sample * (1 + 3 * trial.shares["macs"])
        samples = trial.design.recovery
        batch = recovery_batch(images, min(samples, seconds / each), shared.context)
        return Distill(
            minutes=seconds / 60,
            steps=max(1, samples // batch),
            batch_size=batch,
            images=images,
            teacher_weight=1,
            keep="last",
        )

    def _land(self, ladder: Ladder, level: float, *, margin: bool) -> float:
        """The mildest level whose sketch is measured within the budget, or else the deepest."""
        rounding, meter = ladder.design.rounding, self._meter

        def excess(level: float) -> float:
            sketch = ladder.sketch(level)
            sketch = rounded_sketch(sketch, rounding, self._shared) if rounding else sketch
            return meter.excess(sketch, decide=True, margin=margin)

        return land(ladder.levels, level, excess, exact=not meter.timed)


def _repairs(step: dict[str, object]) -> bool:
    return step["type"] in ("drop_blocks", "prune", "decompose")
