"""A tiny model and a tiny dataset on a deployment, and jobs on them."""

import numpy as np
from safetensors.numpy import load_file

from tests.service.servers import until

NET = {
    "architecture": "convnet:width=8,depth=2,norm=batch",
    "input_size": [3, 8, 8],
    "num_classes": 4,
}


def write_dataset(path):
    """Noisy 8x8 images, whose class is their brightness."""
    random, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 320), ("test", 80)):
        labels = np.arange(count) % 4
        pixels = random.normal(50 + 50 * labels[:, None, None, None], 30, (count, 8, 8, 3))
        arrays |= {f"x_{split}": pixels.clip(0, 255).astype(np.uint8), f"y_{split}": labels}
    np.savez(path, **arrays)
    return path


def training(epochs, **options):
    return {"type": "train", "epochs": epochs, "batch_size": 16, "precision": "float32", **options}


def search(**options):
    return {"type": "compress", "budget": {"macs": 0.5}, "images": 32, "epochs": 2, **options}


class Workload:
    def __init__(self, deployment, client=None):
        self.deployment, self.client = deployment, client or deployment.client
        self.data_file = write_dataset(deployment.folder / "brightness.npz")
        self.dataset = self.client.add_dataset(self.data_file).id
        self.untrained = self.client.add_model(**NET).id
        self.trained = self.run([training(4)], model=self.untrained).model

    def submit(self, steps, **fields):
        inputs = {"model": fields.pop("model", None) or self.trained, "dataset": self.dataset}
        return self.client.submit(steps, **{**inputs, **fields}).id

    def run(self, steps, **fields):
        return self.client.wait(self.submit(steps, **fields), timeout=600)

    def endless(self, **fields):
        """A job that is training by the time this returns, and would go on for hours."""
        job = self.submit([training(100_000)], **fields)
        until(lambda: list(self.client.metrics(job)), 600)
        return job

    def download(self, model, name):
        return self.client.download(
            model, name, self.deployment.folder / "downloads" / model / name
        )

    def weights(self, model):
        tensors = load_file(self.download(model, "model.safetensors"))
        return {name: tensor.tobytes() for name, tensor in tensors.items()}

    def curve(self, job):
        return [(p.id, p.step, p.iteration, p.values["loss"]) for p in self.client.metrics(job)]
