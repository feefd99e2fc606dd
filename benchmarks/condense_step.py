"""One step of DC's gradient matching: Secateur's against a plain loop over classes.

python -m benchmarks.condense_step [--images-per-class 1] [--real-images 256] [--rounds 3]

The plain loop has its real images in memory already, normalised, and ours reads them as a job does.
"""

import argparse
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F

import secateur
from secateur.architectures.convnet import ConvNet, ConvNetOptions
from secateur.condense.distances import layerwise
from secateur.condense.gradients import GradientMatcher
from secateur.condense.networks import fastest_mode, initialized
from secateur.condense.originals import RealImages
from secateur.condense.plan import write_plan
from secateur.memory import reusing_memory
from secateur.spec.condensation import Condense
from secateur.spec.events import Reporter

CLASSES, SIZE = 10, (3, 32, 32)


def plain_step(real: list[torch.Tensor], tiles: torch.Tensor) -> None:
    net = ConvNet(ConvNetOptions(), SIZE, CLASSES)

    def gradients(images: torch.Tensor, label: int) -> tuple[torch.Tensor, ...]:
        loss = F.cross_entropy(net(images), torch.full((len(images),), label))
        return torch.autograd.grad(loss, [*net.parameters()], create_graph=images.requires_grad)

    pairs = ((gradients(tiles[n], n), gradients(real[n], n)) for n in range(CLASSES))
    sum(layerwise(*pair) for pair in pairs).backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images-per-class", type=int, default=1)
    parser.add_argument("--real-images", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    random, count = np.random.default_rng(0), CLASSES * args.real_images
    images, labels = random.integers(256, size=(count, *SIZE), dtype=np.uint8), np.arange(count)
    splits = {"x_train": images, "y_train": labels % CLASSES}
    dataset = secateur.load_dataset(splits | {"x_test": images[:1], "y_test": labels[:1]})
    step = Condense(
        method="dc", images_per_class=args.images_per_class, real_images=args.real_images
    )
    plan = write_plan(step, dataset)
    originals = RealImages(dataset, plan.card, torch.device("cpu"))
    mode = fastest_mode(
        initialized("convnet", originals.card, 0), originals, plan.steps, Reporter()
    )
    matcher = GradientMatcher(plan, originals, mode)
    real = [originals.read(members) for members in originals.members]
    tiles = torch.randn(CLASSES, plan.count, *SIZE, requires_grad=True)

    ours, plain = [], []
    for _ in range(args.rounds):
        start = time.process_time()
        plain_step(real, tiles)
        middle = time.process_time()
        with reusing_memory():
            matcher.backward(tiles, 0, random)
        plain.append(middle - start)
        ours.append(time.process_time() - middle)
    ratio = statistics.median(slow / fast for slow, fast in zip(plain, ours, strict=True))
    print(f"plain loop: {statistics.median(plain):.1f} CPU seconds a step")
    print(f"Secateur ({mode.layout}, {mode.precision}): {statistics.median(ours):.1f}")
    print(f"median ratio: {ratio:.2f}")


if __name__ == "__main__":
    main()
