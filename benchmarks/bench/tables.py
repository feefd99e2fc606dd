"""The results as Markdown. Each part gives its rows, and runs the trials behind them."""

from collections.abc import Iterator

from benchmarks.bench.imagenet import ours, peer, resized
from benchmarks.bench.suite import QUICK, TOOLS, Suite

_HALF_THE_TIME = {"budget": {"latency": 0.5}, "int8": False}
_JOBS = {
    "resnet18": (_HALF_THE_TIME, 15),
    "resnet50": ({"max_drop": 0.02}, 30),
    "vit": (_HALF_THE_TIME, 30),
}
_COLUMNS = "| Latency | MACs | Points lost | 95% interval | KL | Seconds |\n" + "|---" * 8 + "|"


def imagenet(suite: Suite) -> Iterator[str]:
    yield f"| Model | Method {_COLUMNS}"
    for name, job in _jobs(suite):
        run = suite.imagenet(name, ours, **job)
        yield _row(name, f"`compress`: {'; '.join(run['changes'].values())}", run)
        if "budget" in job:
            run = suite.imagenet(name, resized, latency=0.5)
            yield _row("", f"A plain resize to {run['side']}", run)
        if name == "resnet18":
            run = suite.imagenet(name, peer, macs=0.5)
            yield _row("", "Torch-Pruning: `{criterion}`, `{ranking}`".format_map(run), run)


def kinds(suite: Suite) -> Iterator[str]:
    """Each kind of cut alone, on the jobs of `imagenet`."""
    yield f"| Model | `cuts` {_COLUMNS}"
    for name, job in _jobs(suite):
        for kind in ("resolution", "blocks", "channels", "tokens" if name == "vit" else "ranks"):
            run = suite.imagenet(name, ours, f"-{kind}", **job, cuts=[kind])
            yield _row(name, kind, run) if "lost" in run else f"| {name} | {kind}: out of reach |"


def _jobs(suite: Suite) -> Iterator[tuple[str, dict]]:
    for name, (goal, minutes) in list(_JOBS.items())[: 1 if suite.size is QUICK else None]:
        yield name, {**goal, "minutes": minutes * suite.size.minutes}


def _row(name: str, method: str, r: dict) -> str:
    low, high = (100 * end for end in r["interval"])
    seconds = f"{r['seconds']:.0f}" if "seconds" in r else ""
    return (
        f"| {name} | {method} | {r['latency']:.3f} | {r['macs']:.3f} | {100 * r['lost']:.1f} | "
        f"{low:.1f} to {high:.1f} | {r['kl']:.3f} | {seconds} |"
    )


def untrained(suite: Suite) -> Iterator[str]:
    yield "| Model | Tool | MACs | Latency | Top-1 | Seconds | Peak GB |"
    yield "|---|---|---|---|---|---|---|"
    for depth, budgets in suite.size.budgets.items():
        yield f"| ResNet-{depth} | | 1 | 1 | {100 * suite.dense(depth)['top1']:.2f} | | |"
        for macs in budgets:
            for tool in TOOLS:
                r = suite.untrained(tool, depth, macs)
                yield (
                    f"| | {tool} | {r['macs']:.3f} | {r['latency']:.2f} | {100 * r['top1']:.2f} ± "
                    f"{100 * r['spread']:.2f} | {r['seconds']:.0f} | {r['peak_gb']:.1f} |"
                )
    yield ""
    for depth in suite.size.budgets:
        setting = "`{criterion}`, ranked `{ranking}`".format_map(suite.peer_setting(depth))
        yield f"- Torch-Pruning's best setting on ResNet-{depth}: {setting}."


def trained(suite: Suite) -> Iterator[str]:
    yield "| Tool | Epochs | Latency | Top-1 | Seconds, with pruning | Peak GB |"
    yield "|---|---|---|---|---|---|"
    runs = [(TOOLS[0], suite.trained(TOOLS[0], suite.size.epochs))]
    runs += [
        (TOOLS[1], run) for run in (suite.trained(TOOLS[1], suite.size.epochs), *suite.chase())
    ]
    for tool, r in sorted(runs, key=lambda pair: (pair[0], pair[1]["epochs"])):
        yield (
            f"| {tool} | {r['epochs']:g} | {r['latency']:.2f} | {100 * r['top1']:.2f} | "
            f"{r['seconds']:.0f} | {r['peak_gb']:.1f} |"
        )


def costs(suite: Suite) -> Iterator[str]:
    yield "| Measure | Ratio | From |\n|---|---|---|"
    depth, macs = suite.size.trained
    seconds, epoch = (
        suite.untrained(TOOLS[0], depth, macs)["seconds"],
        suite.dense_epoch()["seconds"],
    )
    yield _ratio(f"Pruning ResNet-{depth}, against one dense training epoch", seconds, epoch, "s")
    speed = suite.throughput()
    source = f"{speed['images_per_second']:.0f} images/s, in {speed['mode']}"
    yield f"| Training ResNet-20, against the plain loop | {speed['plain']:.2f} | {source} |"
    yield f"| The same, against the bare model on ready batches | {speed['bare']:.2f} | |"
    job = suite.overhead()
    source = f"a job of {job['direct']:.0f} s"
    yield f"| A job through the service, against `secateur.run` | {job['ratio']:.2f} | {source} |"
    shallow, deep = (run["seconds"] for run in suite.depths())
    yield _ratio("Time to prune 60 blocks, against 6", deep, shallow, "s")
    few, many = (run["peak_gb"] for run in suite.memories())
    yield _ratio("Memory to prune with ten times the images", many, few, "GB")


def _ratio(name: str, one: float, other: float, unit: str) -> str:
    return f"| {name} | {one / other:.2f} | {one:.3g} {unit} and {other:.3g} {unit} |"
