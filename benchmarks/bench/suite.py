"""Which trials there are. Asking for a result runs whatever it needs that has not run yet."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, stdev

from benchmarks.bench import imagenet, overhead, pruning, scaling, throughput
from benchmarks.bench.ledger import Ledger

TOOLS = ("Secateur", "Torch-Pruning")


@dataclass(frozen=True)
class Size:
    budgets: dict[int, tuple[float, ...]]
    """By the ResNet's depth, the shares of its MACs to prune to with no training."""
    seeds: int
    trained: tuple[int, float]
    """The depth and the budget that distillation follows."""
    epochs: float
    ladder: tuple[float, ...]
    """The lengths of training that the peer tries in turn, to match our score with none."""
    rounds: int
    images: int
    job_epochs: float
    minutes: float
    """For `compress` on ImageNet, as a share of each job's own."""
    scored: int
    """ImageNet's images."""


FULL = Size({20: (0.7, 0.5), 56: (0.5, 0.473)}, 3, (56, 0.473), 12, (0.75,), 7, 1024, 0.6, 1, 1300)
QUICK = Size({20: (0.5,)}, 1, (20, 0.5), 0.25, (0.25,), 3, 128, 0.12, 0.07, 128)


@dataclass(frozen=True)
class Suite:
    size: Size
    run: Ledger

    def imagenet(
        self, name: str, trial: Callable[..., dict], label: str = "", **case: object
    ) -> dict:
        """A trial that is scored against the dense model's outputs, which are computed once."""
        file = str(self.run.folder / f"{name}.pt")
        self.run(f"{name}-dense", imagenet.dense, name=name, save=file, images=self.size.scored)
        key = f"{name}-{trial.__name__}{label}"
        return self.run(key, trial, name=name, reference=file, **case)

    def dense(self, depth: int) -> dict:
        return self.run(f"dense-{depth}", pruning.dense, depth=depth)

    def peer_setting(self, depth: int) -> dict:
        found = self.run(f"setting-{depth}", pruning.peer_setting, depth=depth, macs=0.5)
        return {key: found[key] for key in ("criterion", "ranking")}

    def pruned(self, tool: str, depth: int, macs: float, seed: int) -> dict:
        name = f"{tool}-{depth}-{macs}-{seed}"
        file = str(self.run.folder / f"{name}.safetensors")
        case = {"depth": depth, "macs": macs, "seed": seed, "save": file}
        if tool == TOOLS[0]:
            return self.run(name, pruning.ours, **case) | {"file": file}
        return self.run(name, pruning.peer, **case, **self.peer_setting(depth)) | {"file": file}

    def untrained(self, tool: str, depth: int, macs: float) -> dict:
        """Means over the seeds."""
        runs = [self.pruned(tool, depth, macs, seed) for seed in range(self.size.seeds)]
        means = {key: fmean(run[key] for run in runs) for key in runs[0] if key != "file"}
        return means | {"spread": stdev(run["top1"] for run in runs) if runs[1:] else 0.0}

    def trained(self, tool: str, epochs: float) -> dict:
        """Its seconds include the pruning."""
        depth, macs = self.size.trained
        start = self.pruned(tool, depth, macs, 0)
        case = {"depth": depth, "pruned": start["file"], "epochs": epochs}
        end = self.run(f"{tool}-distilled-{epochs}", pruning.distilled, **case)
        return end | {"epochs": epochs, "seconds": start["seconds"] + end["seconds"]}

    def chase(self) -> list[dict]:
        """The peer's ever longer runs, up to the first that reaches our score with no training."""
        goal, runs = self.untrained(TOOLS[0], *self.size.trained)["top1"], []
        for epochs in self.size.ladder:
            runs.append(self.trained(TOOLS[1], epochs))
            if runs[-1]["top1"] >= goal:
                break
        return runs

    def dense_epoch(self) -> dict:
        return self.run("epoch", pruning.dense_epoch, depth=self.size.trained[0])

    def throughput(self) -> dict:
        return self.run("throughput", throughput.throughput, depth=20, rounds=self.size.rounds)

    def overhead(self) -> dict:
        case = {"epochs": self.size.job_epochs, "rounds": min(2, self.size.seeds)}
        return self.run("overhead", overhead.overhead, **case)

    def depths(self) -> list[dict]:
        case = {"images": self.size.images // 4}
        return [self.run(f"depth-{n}", scaling.depth, blocks=n, **case) for n in (2, 20)]

    def memories(self) -> list[dict]:
        counts = self.size.images, 10 * self.size.images
        return [self.run(f"memory-{n}", scaling.memory, images=n) for n in counts]
