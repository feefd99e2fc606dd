"""A search and a long recovery on the GPU, beside a short one on the CPU: `make bench-gpu`.

ResNet-50 with random weights, on random images, so that it needs no data: the figures are of speed
alone. With no GPU, a small network runs on the CPU, to show that the code still works.
"""

import time
from dataclasses import dataclass

import torch

import secateur
from secateur.architectures import catalog


@dataclass(frozen=True)
class Workload:
    architecture: str
    side: int
    images: int
    minutes: float
    """Of the search, and then of the recovery."""


FULL = Workload("torchvision:resnet50", 224, 1024, 3)
SMALL = Workload("convnet:width=8,norm=batch", 16, 64, 0.05)


def inputs(workload: Workload) -> dict:
    torch.manual_seed(0)
    size = (3, workload.side, workload.side)
    pixels = torch.randint(256, (workload.images, *size), dtype=torch.uint8)
    net = catalog.find(workload.architecture).build(catalog.Variant(size, 1000))
    with torch.no_grad():  # with fresh statistics, a deep network's activations grow without bound
        for batch in pixels[:64].split(4):
            net.train()(batch / 255)
    model = secateur.capture(net, pixels[:2] / 255)
    return {"model": model, "dataset": secateur.load_dataset({"x_train": pixels})}


def main() -> None:
    start, on_gpu = time.perf_counter(), torch.cuda.is_available()
    workload, device = (FULL, "cuda") if on_gpu else (SMALL, "cpu")
    name = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU thread(s)"
    print(f"{workload} on {name}, torch {torch.__version__}")
    given = inputs(workload)

    step = {"type": "compress", "budget": {"macs": 0.5}, "minutes": workload.minutes}
    found = secateur.run([step], device=device, **given)
    (search,) = found.steps
    built = sum(trial.divergence is not None for trial in search.log.trials[1:])
    print(f"search: {built} models in {search.seconds:.0f} s, chose {search.chosen.recipe}")

    given |= {"model": found.model}
    for where, minutes in {"cpu": workload.minutes / 6, device: workload.minutes}.items():
        step = {"type": "distill", "minutes": minutes, "keep": "last"}
        (taught,) = secateur.run([step], device=where, **given).steps
        views = taught.iterations * taught.batch_size
        print(
            f"recovery on the {where}: {views:,} views in {taught.seconds:.0f} s "
            f"({views / taught.seconds:.0f} a second, in {taught.precision}), divergence "
            f"{taught.start.divergence:.3g} to {taught.kept.divergence:.3g}"
        )
    print(f"{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
