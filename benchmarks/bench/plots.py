"""Accuracy against MACs, measured latency and wall time, in one picture."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.bench.suite import TOOLS, Suite

COLOURS = dict(zip(TOOLS, ("#1b7f4c", "#b3541e"), strict=True))


def draw(suite: Suite, path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    by_macs, by_latency, by_time = figure.subplots(1, 3)
    for (depth, budgets), marker in zip(suite.size.budgets.items(), "os", strict=False):
        for tool, colour in COLOURS.items():
            runs = [suite.dense(depth), *(suite.untrained(tool, depth, macs) for macs in budgets)]
            style = {"color": colour, "marker": marker, "label": f"{tool}, ResNet-{depth}"}
            for axes, key in ((by_macs, "macs"), (by_latency, "latency")):
                axes.plot([run[key] for run in runs], [100 * run["top1"] for run in runs], **style)
    depth, macs = suite.size.trained
    for tool, colour in COLOURS.items():
        runs = [suite.untrained(tool, depth, macs), *(suite.chase() if tool == TOOLS[1] else ())]
        runs.append(suite.trained(tool, suite.size.epochs))
        seconds, scores = [run["seconds"] for run in runs], [100 * run["top1"] for run in runs]
        by_time.plot(seconds, scores, color=colour, marker="s", label=tool)
    by_time.axhline(100 * suite.dense(depth)["top1"], color="grey", linestyle=":", label="Dense")

    by_macs.set(title="No training", xlabel="Share of the MACs", ylabel="Top-1, %")
    by_latency.set(title="No training", xlabel="Share of the measured latency")
    title = f"ResNet-{depth} at {macs} MACs, distilled"
    by_time.set(title=title, xlabel="Wall seconds", xscale="log")
    for axes in (by_macs, by_latency, by_time):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    for axes in (by_macs, by_time):
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
