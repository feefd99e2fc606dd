"""A whole `prune` job on ImageNet's 1,000 classes, from loading to the last file.

python -m benchmarks.refit resnet18 [--macs 0.7] [--passes 2]

It uses only the public interface, so it also measures an older release that is on PYTHONPATH.
"""

import argparse
import os
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import secateur


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["resnet18", "resnet50"])
    parser.add_argument("--macs", type=float, default=0.7)
    parser.add_argument("--passes", type=int)
    arguments, start = parser.parse_args(), time.process_time()
    step = {"type": "prune", "budget": {"macs": arguments.macs}, "align": 16}
    step |= {} if arguments.passes is None else {"passes": arguments.passes}
    shared = Path(os.environ.get("SECATEUR_TEST_DATA", "../shared"))
    result = secateur.run(
        [step],
        model=secateur.load_model(architecture=f"timm:{arguments.name}.a1_in1k", pretrained=True),
        dataset=secateur.load_dataset(shared / "data" / "imagenet_sample.zip"),
    )
    with TemporaryDirectory() as folder:
        result.save(folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"top-1 {result.before.top1:.4f} -> {result.after.top1:.4f} at "
        f"{result.after.macs / result.before.macs:.4f} of the MACs and "
        f"{1 / result.speed.speedup:.2f} of the latency; {time.process_time() - start:.0f} CPU s "
        f"for the job, {result.steps[0].seconds:.0f} s in the step, and {peak:.1f} GB"
    )


if __name__ == "__main__":
    main()
