"""The `condense` step: find an expert, pick a start, synthesise, and evaluate."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from secateur.condense import expert as experts
from secateur.condense.embeddings import EmbeddingMatcher
from secateur.condense.evaluation import CondensedEvaluator
from secateur.condense.expert import Expert, ExpertMatcher
from secateur.condense.gradients import GradientMatcher
from secateur.condense.networks import check_architecture, fastest_mode, initialized, train_network
from secateur.condense.originals import RealImages
from secateur.condense.phases import Phases
from secateur.condense.picks import central_rows, random_picks
from secateur.condense.plan import Plan, write_plan
from secateur.condense.synthesis import Matcher, synthesise
from secateur.context import Context
from secateur.data.dataset import Dataset
from secateur.evaluation.chance import chance_score, is_untrained
from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.spec.condensation import Condense, CondenseResult
from secateur.spec.evaluation import Measures
from secateur.spec.events import Reporter
from secateur.spec.jobs import Job

_CLUSTERED = 2048  # real images of a class that k-means clusters, or four for each tile if more
_EXPERT_SPEED = 5  # of the narrow expert against the published ConvNet, for the progress


def condense(model: Model, step: Condense, context: Context) -> tuple[Tensor, CondenseResult]:
    """Return 8-bit tiles, (classes, count, C, h, w). A trained `model` serves as the expert."""
    dataset = context.data.dataset
    plan = write_plan(step, dataset)
    originals = RealImages(dataset, plan.card, context.device)
    if step.image_size is None and originals.split.samples.shape != plan.card.input_size:
        context.reporter.warn(
            f"the images are large or of mixed sizes, so they are condensed at "
            f"{list(plan.card.input_size[1:])}; `image_size` sets another size"
        )
    given = plan.needs_expert and _is_expert(model, context)
    condenser = _Condenser(plan, originals, context.seed)
    evaluator = step.evaluation and CondensedEvaluator(
        step.evaluation, plan, originals, context.seed
    )
    efforts = condenser.efforts(training=plan.needs_expert and not given)
    phases = Phases(context.reporter, efforts | (evaluator.efforts() if evaluator else {}))
    with torch.enable_grad(), reusing_memory():
        expert = condenser.adopt(model, context) if given else condenser.train_expert(phases)
        start = phases.run("picking", partial(condenser.start, expert))
        tiles = phases.run("condensing", partial(condenser.synthesise, start, expert), series=True)
        trials = tuple(evaluator.trials(tiles, phases)) if evaluator else ()
    return tiles, CondenseResult(
        method=plan.method,
        images_per_class=plan.images_per_class,
        tiles=plan.tiles,
        image_size=plan.card.input_size[1:],
        tile_size=plan.tile_size,
        architecture=plan.architecture,
        expert=None if expert is None else "model" if given else "trained",
        iterations=plan.steps,
        split=originals.feed.report.name,
        images=len(originals.feed.report),
        trials=trials,
    )


def check_condense(step: Condense, dataset: Dataset) -> None:
    """Refuse now what would otherwise fail after hours."""
    plan = write_plan(step, dataset)
    for architecture in dict.fromkeys([plan.architecture, *plan.judges]):
        check_architecture(architecture, plan.card)


def stand_in(job: Job, dataset: Dataset | None) -> Model:
    """A placeholder for a job that only condenses and has no model: the untrained architecture."""
    (step,) = job.steps
    assert isinstance(step, Condense) and dataset is not None
    check_condense(step, dataset)
    plan = write_plan(step, dataset)
    return initialized(plan.architecture, plan.card, 0)


def headline(result: CondenseResult) -> tuple[Measures, Measures]:
    """`before` and `after` of a job with no model: the first trial's random and condensed means."""
    if not result.trials:
        return Measures(macs=0, params=0), Measures(macs=0, params=0)
    trial = result.trials[0]
    before, after = (
        Measures(
            macs=trial.macs,
            params=trial.params,
            split=result.split,
            images=result.images,
            top1=spread.mean,
        )
        for spread in (trial.random, trial.condensed)
    )
    return before, after


def _is_expert(model: Model, context: Context) -> bool:
    """Whether the job's model can be the expert: it is trained, and scores above chance."""
    if is_untrained(model, context):
        return False
    if model.card.num_classes is None or chance_score(model, context) is not None:
        context.reporter.warn(
            "the model cannot tell these classes apart, so an expert is trained in its place; "
            "if it should, check its `mean`, `std` and `classes`"
        )
        return False
    return True


@dataclass(frozen=True)
class _Condenser:
    """The phases that make the tiles."""

    plan: Plan
    originals: RealImages
    seed: int

    def efforts(self, *, training: bool) -> dict[str, float]:
        """The rough length of each phase, in images that the published ConvNet would train on."""
        plan, real = self.plan, len(self.originals.split)
        per_class = {
            "dm": (plan.real_images + 2 * plan.count) / 3,
            "expert": (plan.real_images / 2 + plan.count) / _EXPERT_SPEED,
        }.get(plan.method, plan.real_images + (3 + plan.network_steps) * plan.count)
        learning = (experts.training(real).epochs or 0) * real
        return {
            "training an expert": training * learning / _EXPERT_SPEED,
            "picking": 1 + (plan.start == "kmeans") * real / 3 / _EXPERT_SPEED,
            "condensing": plan.steps * len(self.originals.members) * per_class,
        }

    def adopt(self, model: Model, context: Context) -> Expert:
        outputs = context.data.split("train").outputs
        assert outputs is not None
        return self._expert(deepcopy(model), outputs)

    def train_expert(self, phases: Phases) -> Expert | None:
        if not self.plan.needs_expert:
            return None
        originals, architecture = self.originals, self.plan.expert_architecture

        def train(reporter: Reporter) -> dict[str, Tensor]:
            samples, options = originals.split.samples, experts.training(len(originals.split))
            return train_network(
                architecture, samples, options, originals, self.seed, reporter
            ).state_dict()

        model = initialized(architecture, originals.card, 0)
        model.load_state_dict(phases.run("training an expert", train))
        return self._expert(model, torch.arange(len(originals.members)))

    def start(self, expert: Expert | None, reporter: Reporter) -> Tensor:
        plan, originals = self.plan, self.originals
        random, classes = np.random.default_rng([self.seed, 0, 3]), len(originals.members)
        if plan.start == "noise":
            shape = classes, plan.count, plan.card.input_size[0], *plan.tile_size
            return torch.from_numpy(random.standard_normal(shape, np.float32))
        if plan.start == "random":
            return originals.shrink(random_picks(originals, plan.count, random), plan.tile_size)
        assert expert is not None
        picks = []
        for label in range(classes):
            reporter.progress("picking", label / classes)
            chosen = originals.choose(label, max(_CLUSTERED, 4 * plan.count), random)
            features, _ = expert.outputs_on_real(chosen)
            picks.append(chosen[central_rows(features.cpu(), plan.count)])
        return originals.shrink(picks, plan.tile_size)

    def synthesise(self, start: Tensor, expert: Expert | None, reporter: Reporter) -> Tensor:
        tiles = start.to(self.originals.device)
        if self.plan.steps:
            matcher = self._matcher(expert, reporter)
            tiles = synthesise(tiles, matcher, self.originals, self.seed, reporter)
        return self.originals.to_bytes(tiles)

    def _matcher(self, expert: Expert | None, reporter: Reporter) -> Matcher:
        plan, originals = self.plan, self.originals
        if plan.method == "expert":
            assert expert is not None
            return ExpertMatcher(plan, expert, self.seed)
        network = initialized(plan.architecture, originals.card, 0)
        mode = fastest_mode(network, originals, plan.steps, reporter)
        return (EmbeddingMatcher if plan.method == "dm" else GradientMatcher)(plan, originals, mode)

    def _expert(self, model: Model, outputs: Tensor) -> Expert:
        device = self.originals.device
        model.to(device).eval().requires_grad_(False)
        return Expert(model, outputs.to(device), self.originals)
