"""`compress` with a `max_drop` of 0.01 on Imagenette, beside int8 alone.

python -m benchmarks.compress resnet50 [--minutes 30] [--images N]
"""

import argparse
import time

import secateur
from benchmarks.cases import imagenette, timm_resnet
from benchmarks.latency import shares
from secateur.spec.events import Log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=["resnet18", "resnet50"])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--images", type=int, help="to calibrate on")
    arguments = parser.parse_args()
    dense, data = timm_resnet(arguments.name), imagenette()

    def show(event: object) -> None:
        if isinstance(event, Log):
            print(f"{time.process_time():5.0f} CPU s: {event.message}", flush=True)

    step = {"max_drop": 0.01, "minutes": arguments.minutes, "images": arguments.images}
    result = secateur.run([{"type": "compress", **step}], model=dense, dataset=data, on_event=show)
    (search,) = result.steps
    print(f"| Recipe | Speed-up | Drop on {search.images} images | Interval |\n|---|---|---|---|")
    for each in search.tried:
        low, high = each.interval
        name = " + ".join(each.recipe) + " (chosen)" * (each == search.chosen)
        print(f"| {name} | {each.speedup:.2f} | {each.drop:.3f} | {low:.3f} to {high:.3f} |")
    print(
        f"{1 / shares(dense, [result.model])[0]:.2f} times as fast by a separate script; top-1 "
        f"{result.before.top1:.3f} -> {result.after.top1:.3f} on {result.after.images} untouched "
        f"images; {search.seconds / 60:.1f} minutes, {time.process_time() / 60:.1f} of CPU time"
    )


if __name__ == "__main__":
    main()
