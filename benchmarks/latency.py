"""The cost model's error, and latency budgets as a separate script times them.

    python -m benchmarks.latency resnet18 mobilenet_v2 resnet50 [--runs 5] [--runtime openvino]

Latency does not depend on the weights, so these are random, and each run has other ones.
"""

import argparse
import subprocess
import sys
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch

import secateur

BUDGET, WINDOW = 0.6, (0.52, 0.62)


def shares(
    dense: secateur.Model, models: list[secateur.Model], runtime: str = "onnxruntime"
) -> list[float]:
    """Of the dense model's latency, by a process that knows only the files."""
    with tempfile.TemporaryDirectory() as folder:
        files = [
            model.save(Path(folder, f"{index}{'.int8' * bool(model.int8)}.onnx"))
            for index, model in enumerate([dense, *models])
        ]
        return file_shares(files, runtime)


def file_shares(files: list[Path], runtime: str = "onnxruntime") -> list[float]:
    script = Path(__file__).with_name("time_onnx.py")
    command = [sys.executable, script, "--runtime", runtime, *files]
    return [*map(float, subprocess.check_output(command).split())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="+", help="torchvision architectures")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--runtime", default="onnxruntime")
    arguments = parser.parse_args()
    missed, run = 0, partial(secateur.run, target={"runtime": arguments.runtime})
    for name in arguments.names:
        dense = secateur.load_model(architecture=f"torchvision:{name}")
        (profile,) = run([{"type": "profile", "refresh": True}], model=dense).steps
        print(
            f"{name}: multiples of {profile.align}; error on unseen widths "
            f"{profile.fits[0].error:.1%}, from MACs {profile.fits[0].macs_error:.1%}",
            flush=True,
        )
        for _ in range(arguments.runs):
            step = {"type": "prune", "budget": {"latency": BUDGET}}
            result = run([step], model=shuffled(dense))
            (share,) = shares(dense, [result.model], arguments.runtime)
            missed += not WINDOW[0] <= share <= WINDOW[1]
            print(
                f"  {share:.3f} by the script, {result.speed.latency.ratio:.3f} by the job, "
                f"at {result.after.macs / result.before.macs:.3f} of the MACs",
                flush=True,
            )
    if missed:
        raise SystemExit(f"{missed} runs fell outside {WINDOW}")


def shuffled(model: secateur.Model) -> secateur.Model:
    """With its channels' importance drawn afresh, so that each run plans other widths."""
    copy = deepcopy(model)
    for module in copy.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(torch.rand(()).item(), 1)
    return copy


if __name__ == "__main__":
    main()
