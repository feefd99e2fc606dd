"""Export many architectures with torch's own exporter, read each file, prune it and export again.

python -m benchmarks.onnx_architectures [--torchscript] [--fixed] [--opset N] [NAME ...]
"""

import argparse
import os
import tempfile
import time
import warnings
from pathlib import Path

import torch

import secateur
from benchmarks.architectures import BUDGET, LISTED, assert_same, build, flatten, load_and_run


@torch.no_grad()
def check(name: str, folder: Path, arguments: argparse.Namespace) -> float:
    """The share of the MACs that is left. Raises where any part fails."""
    module, inputs = build(name)
    free = {"dynamic_shapes": ({0: "batch"},)}
    if arguments.torchscript:
        free = {"dynamic_axes": {"input": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (inputs[: 1 if arguments.fixed else 2],),
            source := folder / "source.onnx",
            input_names=["input"],
            opset_version=arguments.opset,
            dynamo=not arguments.torchscript,
            verbose=False,
            **{} if arguments.fixed else free,
        )
    model = secateur.load_model(source)
    assert_same(flatten(model(inputs)), flatten(module(inputs)))

    with torch.enable_grad():
        result = secateur.run([{"type": "prune", "budget": {"macs": BUDGET}}], model=model)
    share = result.after.macs / result.before.macs
    assert share <= BUDGET
    pruned = result.model.save(folder / "pruned.onnx")
    assert_same(load_and_run(pruned, inputs), flatten(result.model(inputs)))
    return share


def main() -> None:
    os.environ.setdefault("SECATEUR_TIMING_SECONDS", "0")  # speed is not what this table shows
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=LISTED, help="by default the 50")
    parser.add_argument("--torchscript", action="store_true", help="torch's older exporter")
    parser.add_argument("--fixed", action="store_true", help="with a fixed batch of one")
    parser.add_argument("--opset", type=int)
    arguments = parser.parse_args()

    print("| Architecture | MACs left | CPU s |\n|---|---|---|")
    passed = 0
    for name in arguments.names:
        start = time.process_time()
        try:
            with tempfile.TemporaryDirectory() as folder:
                outcome = f"{check(name, Path(folder), arguments):.3f}"
            passed += 1
        except Exception as error:
            outcome = f"FAILED: {error!r:.400}"
        print(f"| {name} | {outcome} | {time.process_time() - start:.0f} |", flush=True)
    print(f"\n{passed} of {len(arguments.names)} passed")
    raise SystemExit(passed < len(arguments.names))


if __name__ == "__main__":
    main()
