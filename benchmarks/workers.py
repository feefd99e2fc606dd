"""One search on one worker, and the same search on two. Each worker is held to a core of its own.

    python -m benchmarks.workers [--minutes 2] [--goal max_drop|latency] [--depth 56]
                                 [--setup embedded|distributed]

It needs two idle cores. The model is a CIFAR ResNet, and the data CIFAR-10.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack

from benchmarks.cases import SHARED, cifar_checkpoint
from tests.service.deployment import Deployment
from tests.service.servers import Servers, until

GOALS = {"max_drop": {"max_drop": 0.01}, "latency": {"budget": {"latency": 0.3}}}


def start(deployment):
    """A process keeps the cores that its parent had when it was started."""
    deployment.start_api("--no-worker")
    cores = sorted(os.sched_getaffinity(0))
    for core in (cores[0], cores[-1]):
        os.sched_setaffinity(0, {core})
        deployment.start_worker()
    os.sched_setaffinity(0, cores)
    until(lambda: len(list(deployment.client.workers())) == 2, 300)


def search(client, step, inputs):
    job = client.submit([step], **inputs)
    result = client.wait(job)
    (found,), before, after = result.steps, result.before, result.after
    built = sum(trial.divergence is not None for trial in found.log.trials[1:])
    lines = [event.message for event in client.events(job)]
    print(*lines, sep="\n")
    print(
        f"== workers: {step['workers']}: {len(found.log.trials) - 1} trials in "
        f"{found.seconds:.0f} s, {built} of them built, and "
        f"{sum('by a child' in line for line in lines)} run by a child. "
        f"{' + '.join(found.chosen.recipe)}: {result.speed.speedup:.2f} times as fast, "
        f"{before.score:.2%} to {after.score:.2%}, divergence {found.chosen.divergence:.3g}",
        flush=True,
    )
    return built


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--goal", choices=GOALS, default="max_drop")
    parser.add_argument("--depth", type=int, choices=[20, 56], default=56)
    parser.add_argument("--setup", choices=["embedded", "distributed"], default="embedded")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        servers = stack.enter_context(Servers()) if arguments.setup == "distributed" else None
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        deployment = stack.enter_context(Deployment(folder, servers))
        del deployment.environment["SECATEUR_TIMING_SECONDS"]  # which tests set to none
        start(deployment)
        client, depth = deployment.client, arguments.depth
        inputs = {
            "model": client.add_model(cifar_checkpoint(depth), architecture=f"cifar_resnet{depth}"),
            "dataset": client.add_dataset(SHARED / "data" / "cifar10.zip"),
        }
        step = {"type": "compress", **GOALS[arguments.goal], "minutes": arguments.minutes}
        # Two go first, so that it is not they who gain from images that are decoded already.
        two, one = (search(client, {**step, "workers": count}, inputs) for count in (2, 1))
        print(f"== two workers built {two / one:.2f} times the trials of one")


if __name__ == "__main__":
    main()
