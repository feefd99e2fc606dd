"""What a finished search has to say beside its model: of its time, its doubts and unused cuts."""

from collections.abc import Iterator
from functools import partial

from secateur.compress.cuts import LADDERS
from secateur.compress.session import SearchSession
from secateur.data.split import Split
from secateur.spec.compression import Compress
from secateur.spec.events import Reporter
from secateur.spec.metrics import describe_drop
from secateur.spec.trials import Trial, TrialLog

_LATE, _EARLY = 1.15, 0.6  # shares of the allowance, at which the search's end is worth a note


def notes_on_time(session: SearchSession, step: Compress) -> Iterator[str]:
    taken, best = session.runner.deadline.elapsed / 60, session.strategy.best
    if taken > _LATE * step.minutes:
        yield (
            f"the search ran over its {step.minutes:g} minutes, since it had no sound model by "
            "then; allow more `minutes`"
        )
    if session.hurried:
        yield (
            f"the search was cut short at {step.minutes:g} minutes; to find a better model, go on "
            "with `continue_from`"
        )
    elif taken < _EARLY * step.minutes and best and best.plan:
        helps = ["more training samples, which need no labels"]
        helps += ["`int8`"] * (not step.int8) + ["more `cuts`"] * (step.cuts is not None)
        helps += ["more `epochs`"] * (step.epochs is not None)
        yield f"the search ended early, since more time would buy little; try {', or '.join(helps)}"


def notes_on_doubt(log: TrialLog, chosen: Trial, max_drop: float) -> Iterator[str]:
    assert chosen.scored
    spelt, (low, high) = partial(describe_drop, log.metric), chosen.scored.interval
    if not chosen.plan:
        yield (
            f"no faster model was found within a drop of {spelt(max_drop)}, so the model is "
            "unchanged; the search's other candidates show what a larger drop would give"
        )
    intervals = (trial.scored.interval for trial in log.trials[1:] if trial.scored)
    error = max(high - low, min((most - least for least, most in intervals), default=0)) / 2
    if error > max_drop:
        yield (
            f"{_samples(log)} are too few to judge a drop of {spelt(max_drop)}, which they measure "
            f"to ±{spelt(error)}; give a larger validation split"
        )
    elif high > max_drop:
        yield (
            f"on {_samples(log)} the drop is {spelt(chosen.scored.drop)}, but may be as much as "
            f"{spelt(high)}; set `confidence` to hold that bound to `max_drop`"
        )


def note_of_rejection(log: TrialLog, trial: Trial, drop: float, report: Split) -> str:
    return (
        f"a model that was {1 / trial.shares['latency']:.2f} times as fast kept to `max_drop` on "
        f"{_samples(log)}, but lost {describe_drop(log.metric, drop)} on the report's "
        f"{report.count:,} of {report.name}. Those were used to reject it, and a safer one is "
        "delivered"
    )


def unused_cuts(
    session: SearchSession, chosen: Trial, step: Compress, reporter: Reporter
) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for kind in (kind for kind in LADDERS if kind not in chosen.design.levels):
        tried = [t for t in session.log.trials if kind in t.design.levels and t.stages]
        if reason := step.ruled_out.get(kind) or session.log.inapplicable.get(kind):
            if kind in (step.cuts or ()):
                reporter.warn(f"`cuts` names {kind}, which went unused: {reason}")
        elif any(trial.divergence is not None for trial in tried):
            reason = "it was tried, and lost too much for what it saved"
        elif tried:
            reason = "it saves too little"
        reasons[kind] = reason or "the search ended before it was tried"
    return reasons


def _samples(log: TrialLog) -> str:
    return f"the search's {log.samples:,} samples of {log.split}"
