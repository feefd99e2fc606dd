"""Evaluating a condensed set: train fresh networks on it, and score them on real images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev

import numpy as np
from torch import Tensor

from secateur.condense.networks import initialized, train_network
from secateur.condense.originals import RealImages, as_samples
from secateur.condense.phases import Phases
from secateur.condense.picks import random_picks
from secateur.condense.plan import Plan
from secateur.condense.pools import options_of
from secateur.cost.macs import count_macs, count_params
from secateur.data.samples import Samples
from secateur.evaluation.measures import measure
from secateur.spec.condensation import ArchitectureScore, Evaluation, Spread
from secateur.spec.distortions import Augment, DcAugmentation, DsaAugmentation
from secateur.spec.errors import DivergedError
from secateur.spec.events import Reporter
from secateur.spec.training import Train

_SHORT_IMAGES = 40_000  # that a network sees in the short protocol
_SHORT_EPOCHS = 20, 200


@dataclass(frozen=True)
class CondensedEvaluator:
    """Compares a condensed set with random real images. Each training run is a resumable phase."""

    options: Evaluation
    plan: Plan
    originals: RealImages
    seed: int

    def efforts(self) -> dict[str, float]:
        """The rough length of each phase, in images trained on, for the progress bar."""
        whole = len(self.originals.members) * self.plan.images_per_class
        scoring = len(self.originals.feed.report) / 3
        return {
            name: self._epochs * whole * tiles + scoring
            for architecture in self.plan.judges
            for source, tiles in (("condensed", self.plan.tiles), ("random", 1))
            for name in self._phase_names(architecture, source)
        }

    def trials(self, tiles: Tensor, phases: Phases) -> Iterator[ArchitectureScore]:
        """One trial for each architecture, on the 8-bit `tiles` that are delivered."""
        seeds = range(self.options.seeds)
        condensed = [as_samples(tiles) for _ in seeds]
        picks = [self._baseline(n) for n in seeds]
        for architecture in self.plan.judges:
            network = initialized(architecture, self.originals.card, 0)
            yield ArchitectureScore(
                architecture=architecture,
                macs=count_macs(network),
                params=count_params(network),
                epochs=self._epochs,
                condensed=self._scores(architecture, "condensed", condensed, phases),
                random=self._scores(architecture, "random", picks, phases),
            )

    def training(self, architecture: str, images: int) -> Train:
        """The protocol, as a `train` step on this many images."""
        published = self.options.protocol == "published"
        shared = {
            "epochs": self._epochs,
            # Equal batches, since the training loop leaves out a last one that is not full.
            "batch_size": images // math.ceil(images / (256 if published else 32)),
            "augment": self._augment(architecture),
            "keep": "last",
        }
        if not published:
            return Train.parse(shared | {"optimizer": "adamw", "lr": 2e-3, "weight_decay": 0.05})
        schedule = {"schedule": "step", "milestones": [0.5], "gamma": 0.1, "warmup": 0}
        return Train.parse(
            shared | schedule | {"optimizer": "sgd", "lr": 0.01, "weight_decay": 5e-4}
        )

    @property
    def _epochs(self) -> float:
        if self.options.epochs or self.options.protocol == "published":
            return self.options.epochs or 1000
        least, most = _SHORT_EPOCHS
        return min(
            max(_SHORT_IMAGES // (len(self.originals.members) * self.plan.count), least), most
        )

    def _augment(self, architecture: str) -> Augment:
        """The augmentation to train with. As in its paper, DC's images mostly get none."""
        if self.options.augment is not None:
            return self.options.augment
        if self.plan.method == "expert" and (own := self.plan.augment) and own.operations:
            # Colour jitter keeps a network from memorising so few tiles.
            operations = tuple(dict.fromkeys(("color", *own.operations)))
            return own.model_copy(update={"operations": operations})
        if self.plan.method != "dc":
            return self.plan.augment or DsaAugmentation(type="dsa")
        if options_of(architecture).get("norm") == "batch":
            return DcAugmentation(type="dc", operations=("crop", "noise"))
        return False

    def _phase_names(self, architecture: str, source: str) -> list[str]:
        seeds = self.options.seeds
        return [f"{architecture} on {source} images, {n + 1} of {seeds}" for n in range(seeds)]

    def _baseline(self, number: int) -> Samples:
        random = np.random.default_rng([self.seed, number])
        picks = random_picks(self.originals, self.plan.images_per_class, random)
        return self.originals.split.samples.take(np.concatenate(picks))

    def _scores(
        self, architecture: str, source: str, sets: list[Samples], phases: Phases
    ) -> Spread:
        runs = [
            phases.run(name, partial(self._score, architecture, sets[number], number))
            for number, name in enumerate(self._phase_names(architecture, source))
        ]
        return Spread(mean=fmean(runs), std=stdev(runs) if len(runs) > 1 else None, runs=runs)

    def _score(self, architecture: str, samples: Samples, number: int, reporter: Reporter) -> float:
        originals, options = self.originals, self.training(architecture, len(samples))
        try:
            model = train_network(
                architecture, samples, options, originals, self.seed + number, reporter
            )
        except DivergedError:  # a poor score, but no reason to lose the condensed images
            reporter.warn("its training diverged, and it is scored as 0")
            return 0.0
        scores = measure(model, originals.feed.report, device=originals.device, reporter=reporter)
        reporter.log(f"top-1 {scores.top1:.4f}")
        return scores.top1 or 0.0
