"""Prune many architectures, put each back into its own class, and print a table.

python -m benchmarks.own_class [--unlisted] [NAME ...]

Where a class cannot take the cut, the model is pruned again with the `exclude` in the error.
"""

import argparse
import io
import json
import os
import re
import time
import warnings

import torch
from torch import Tensor, nn

import secateur
from benchmarks.architectures import BUDGET, LISTED, UNLISTED, assert_same, build, flatten
from secateur.spec.errors import BudgetError, ExportError

ROUNDS_OF_ADVICE = 3
SIDE = 64


def check(name: str) -> tuple[int | None, str]:
    """How often the advice had to be followed, or None if it did not help; and the first error."""
    net, inputs = build(name, SIDE)
    model, exclude, errors = secateur.capture(net, inputs[:1]), [], []
    for followed in range(ROUNDS_OF_ADVICE + 1):
        step = {"type": "prune", "budget": {"macs": BUDGET}, "exclude": exclude}
        try:
            pruned = secateur.run([step], model=model).model
            check_copy(pruned.apply_to(net), net, pruned, inputs[:2])
            return followed, "".join(errors[:1])
        except (BudgetError, ExportError) as error:
            errors.append(str(error))
        if not (advice := re.search(r'"exclude": (\[.*?\])', errors[-1])):
            break
        exclude = [*exclude, *json.loads(advice[1])]
    return None, errors[0]


def check_copy(copy: nn.Module, net: nn.Module, pruned: nn.Module, inputs: Tensor) -> None:
    """It is of the same class, equal to the result, free of Secateur, and trainable."""
    assert type(copy) is type(net)
    with torch.no_grad():
        assert_same(flatten(copy(inputs)), flatten(pruned(inputs)))
    torch.save(copy, file := io.BytesIO())
    assert b"secateur" not in file.getvalue()
    sum(output.square().mean() for output in flatten(copy.train()(inputs))).backward()
    assert all(p.grad is not None for p in copy.parameters() if p.requires_grad)


def main() -> None:
    os.environ.setdefault("SECATEUR_TIMING_SECONDS", "0")  # speed is not what this table shows
    warnings.filterwarnings("ignore", ".*were narrowed to fit")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm:resnet18; by default the 50")
    parser.add_argument("--unlisted", action="store_true", help="30 further timm families")
    arguments = parser.parse_args()
    unlisted = [f"timm:{name}" for name in UNLISTED.split()]
    names = arguments.names or (unlisted if arguments.unlisted else LISTED)

    print("| Architecture | In its own class | CPU s | First error |\n|---|---|---|---|")
    verdicts = []
    for name in names:
        start = time.process_time()
        try:
            followed, error = check(name)
            verdict = {0: "yes", None: "no"}.get(followed, "with the advice")
        except Exception as fault:
            verdict, error = "FAILED", f"{fault!r:.400}"
        verdicts.append(verdict)
        print(f"| {name} | {verdict} | {time.process_time() - start:.0f} | {error} |", flush=True)
    print(f"\nOf {len(names)}:", ", ".join(f"{v} {verdicts.count(v)}" for v in sorted({*verdicts})))
    raise SystemExit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
