"""How long pruning and distilling take on the GPU, beside the CPU: `make bench-gpu`.

ResNet-50 with random weights is pruned to half its MACs on 64 random images, and distilled for one
epoch. With no GPU, a small network runs on the CPU alone, to show that the code still works.
"""

import os
import time
from dataclasses import dataclass

import torch

import secateur
from secateur.architectures import catalog

STEPS = [{"type": "prune", "budget": {"macs": 0.5}}, {"type": "distill", "epochs": 1}]


@dataclass(frozen=True)
class Workload:
    architecture: str
    side: int
    images: int


FULL = Workload("torchvision:resnet50", 224, 64)
SMALL = Workload("convnet:width=8,norm=batch", 16, 16)


def seconds(workload: Workload, devices: list[str]) -> dict[str, list[float]]:
    """For each device, the wall time of each step."""
    torch.manual_seed(0)
    size = (3, workload.side, workload.side)
    images = torch.rand(workload.images, *size)
    net = catalog.find(workload.architecture).build(catalog.Variant(size, 1000))
    with torch.no_grad():  # with fresh statistics, a deep network's activations grow without bound
        for batch in images.split(4):
            net.train()(batch)
    model, dataset = secateur.capture(net, images[:2]), secateur.load_dataset({"x_train": images})
    results = {
        device: secateur.run(STEPS, model=model, dataset=dataset, device=device)
        for device in devices
    }
    return {device: [step.seconds for step in result.steps] for device, result in results.items()}


def main() -> None:
    os.environ["SECATEUR_TIMING_SECONDS"] = "0"  # the result's latency is not what is measured
    start, names = time.perf_counter(), {"cpu": f"{torch.get_num_threads()} CPU thread(s)"}
    if torch.cuda.is_available():
        names["cuda"] = torch.cuda.get_device_name()
        seconds(SMALL, ["cuda"])  # loads CUDA's libraries
    workload = FULL if "cuda" in names else SMALL
    print(f"{workload}, torch {torch.__version__}\n\n| Device | Prune | Distill |\n|---|---|---|")
    for device, (prune, distill) in seconds(workload, list(names)).items():
        print(f"| {names[device]} | {prune:.1f} s | {distill:.1f} s |")
    print(f"\n{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
