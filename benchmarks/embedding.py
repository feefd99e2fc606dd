"""DINOv2 at twice the speed, fitted without labels, beside the plain resize at that speed.

python -m benchmarks.embedding [--minutes 10] [--images 1000]
"""

import argparse
from itertools import islice

import numpy as np
import torch
from sklearn.neighbors import NearestNeighbors

import secateur
from benchmarks.cases import SHARED, context_for, imagenette
from benchmarks.latency import shares
from secateur.cost.macs import count_macs
from secateur.pipeline.steps import run_step
from secateur.prune.resolution import lower_resolution, smaller_sizes
from secateur.spec.compression import Compress
from secateur.tasks import task_of

LATENCY = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--images", type=int, default=1000, help="to score")
    arguments = parser.parse_args()

    dense = secateur.load_model(
        architecture="hf:facebook/dinov2-small",
        pretrained=True,
        task="embedding",
        input_size=(3, 224, 224),
    )
    unlabelled = secateur.load_dataset(SHARED / "data/imagenette.zip", layout="unlabelled")
    step = Compress(budget={"latency": LATENCY}, int8=False, minutes=arguments.minutes)
    ours, result = run_step(dense, step, context_for(dense, unlabelled))
    print(result.changes, f"{result.chosen.speedup:.2f}x", flush=True)
    # Sizes go by whole patches, so none has quite that speed: these lie on either side of it.
    smaller = ((size[0], lower_resolution(dense, size)) for size in smaller_sizes(dense))
    most = 1.1 * LATENCY * count_macs(dense)
    near = ((f"resize to {side}", each) for side, each in smaller if count_macs(each) <= most)
    models = {"dense": dense, "compress": ours, **dict(islice(near, 2))}

    split = context_for(dense, imagenette()).data.report.subset(arguments.images, 0)
    labels, reference = split.samples.labels[split.indices], None
    latencies = [1.0, *shares(dense, list(models.values())[1:])]
    print("| Model | Latency | Cosine | Nearest neighbour |\n|---|---|---|---|")
    for (name, model), latency in zip(models.items(), latencies, strict=True):
        with torch.no_grad():
            vectors = torch.cat(
                [task_of(dense.card).scores(model(b.main_input)) for b in split.batches(8)]
            )
        reference = vectors if reference is None else reference
        nearest = NearestNeighbors(n_neighbors=1).fit(vectors).kneighbors()[1][:, 0]
        cosine, right = (vectors * reference).sum(1).mean(), np.mean(labels[nearest] == labels)
        print(f"| {name} | {latency:.3f} | {cosine:.3f} | {right:.1%} |", flush=True)


if __name__ == "__main__":
    main()
