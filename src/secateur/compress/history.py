"""The log that a search starts with: a new one, or that of the search which it goes on with."""

from collections.abc import Collection

import torch

from secateur.compress.builder import Builder, BuiltModel
from secateur.compress.judge import Judge
from secateur.context import Context, EarlierJob
from secateur.data.fingerprint import dataset_fingerprint
from secateur.formats.fingerprint import fingerprint
from secateur.host import cpu_name
from secateur.model.module import Model
from secateur.model.quantization import checksum
from secateur.spec.compression import Compress, CompressResult
from secateur.spec.errors import InvalidRequestError
from secateur.spec.trials import Design, Trial, TrialLog

_FIXES = {
    "model": "give the one that it searched, or run its `plan` on this one",
    "dataset": "give the one that it had",
    "seed": "give the same",
    "target": "give the same, since its timings hold for no other",
    "scope": "give the same `include`, `exclude` and `align`",
}


def new_log(
    dense: Model, step: Compress, context: Context, judge: Judge, units: Collection[str]
) -> TrialLog:
    # These show how the samples are prepared, which the dataset itself does not.
    first = next(context.data.train.subset(8, 0).batches(8))
    inputs = {
        "model": fingerprint(dense),
        "dataset": f"{dataset_fingerprint(context.data.dataset)} {checksum(first.inputs):08x}",
        "seed": str(context.seed),
        "target": context.bench.target.model_dump_json(),
        "scope": step.model_dump_json(include={"include", "exclude", "align"}),
    }
    unchanged = Trial(
        asked=Design(),
        design=Design(),
        shares=dict.fromkeys(units, 1.0),
        careful=True,
        divergence=0.0,
        scored=judge.score(dense),
    )
    budget = step.model_dump_json(include={"budget"})
    return TrialLog(
        inputs=inputs,
        scoring=judge.scoring,
        metric=judge.evaluator.metric,
        against_input=judge.evaluator.against_input,
        split=judge.split.name,
        samples=judge.split.count,
        timed_on=_hardware(context),
        budget=budget,
        trials=(unchanged,),
    )


def _hardware(context: Context) -> str:
    gpus = [torch.cuda.get_device_name()] if context.bench.target.device == "cuda" else []
    return ", ".join([cpu_name(), *gpus])


def earlier_log(name: str, context: Context) -> TrialLog:
    """Refuses a job that was no search."""
    if (job := context.earlier.get(name)) is None:
        raise InvalidRequestError(
            f"continue_from: no job called {name!r} is known; give a job's id, or a Result"
        )
    searches = [result for result in job.outcome.steps if isinstance(result, CompressResult)]
    if not (searches and searches[-1].log):
        raise InvalidRequestError(
            "continue_from: that job holds no log of a search; name one with a `compress` step "
            "that has a `plan`, or leave this out to search afresh"
        )
    return searches[-1].log


def resumed(new: TrialLog, earlier: TrialLog) -> TrialLog:
    """The earlier log. Trials that other hardware timed only steer, until they are judged again."""
    if earlier.timed_on == new.timed_on:
        return earlier
    stale = (t.model_copy(update={"careful": False, "scored": None}) for t in earlier.trials[1:])
    return earlier.model_copy(update={"timed_on": new.timed_on, "trials": (new.trials[0], *stale)})


def continued(new: TrialLog, earlier: TrialLog) -> TrialLog:
    """The new log with the earlier one's trials, as far as they hold under the new goal."""
    for name, value in new.inputs.items():
        if earlier.inputs.get(name) != value:
            raise InvalidRequestError(
                f"continue_from: that search had another {name}; {_FIXES[name]}"
            )
    earlier = resumed(new, earlier)
    units, places, trials = new.trials[0].shares.keys(), {0: 0}, list(new.trials)

    def moved(design: Design) -> Design:
        base = None if design.base is None else places.get(design.base)
        return design.model_copy(update={"base": base})

    same_aim = earlier.budget == new.budget
    for place, trial in enumerate(earlier.trials[1:], 1):
        # One that was abandoned is tried again, and one that was only timed may be worth more now.
        known = trial.divergence is not None or (same_aim and trial.stages)
        if not (known and units <= trial.shares.keys()):
            continue
        places[place], design = len(trials), moved(trial.design)
        changes = {
            # Where it landed says nothing of where it would land in another budget.
            "asked": moved(trial.asked) if same_aim else design.model_copy(update={"land": False}),
            "design": design,
            "scored": trial.scored if earlier.scoring == new.scoring else None,
        }
        trials.append(trial.model_copy(update=changes))
    known_of_model = {"ladders": earlier.ladders, "inapplicable": earlier.inapplicable}
    return new.model_copy(update={"trials": tuple(trials), **known_of_model})


def adopt_models(job: EarlierJob, log: TrialLog, builder: Builder) -> None:
    """Spare the builder the trials whose models were delivered, and have not been changed since."""
    delivered = {fingerprint(model): model for model in job.models}
    for trial in log.trials:
        if trial.weights in delivered:
            builder.keep(BuiltModel(delivered[trial.weights], trial.plan, trial.changes))
