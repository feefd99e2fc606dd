"""What a running search says of each trial."""

from secateur.compress.frontier import recipe
from secateur.spec.events import Reporter
from secateur.spec.trials import TrialLog


def announce(log: TrialLog, unit: str, reporter: Reporter) -> None:
    """Report the log's last trial. `unit` is the one that it was meant to save."""
    trial = log.trials[-1]
    shares, what = trial.shares, " + ".join(recipe(trial)) or "the input"
    reporter.tried(log)
    if trial.divergence is None:
        names = " + ".join([*trial.design.levels, *filter(None, [trial.design.rounding])])
        if trial.stages:
            reporter.log(f"{names} is not built: it leaves {shares[unit]:.3f} of the {unit}")
        return
    drop = f", drop {trial.scored.drop:.4f}" if trial.scored else ""
    reporter.log(
        f"{what}: {1 / shares['latency']:.2f} times as fast, {shares['macs']:.2f} of the MACs, "
        f"divergence {trial.divergence:.3g}{drop}"
    )
    if trial.scored:
        place = sum(each.scored is not None for each in log.trials) - 1
        reporter.point(place, speedup=1 / shares["latency"], drop=trial.scored.drop)
