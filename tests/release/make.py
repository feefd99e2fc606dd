"""Pins a release: writes what it stores, and what it answers, to tests/release/VERSION/.

With the release's code installed, and from the root of the repository:

    python -m tests.release.make

Then write VERSION/program.py, which uses what is new in that release's public surface, add its
new kinds of job and model here, and commit the folder. test_release.py finds it. A pinned folder
is never made again or edited: where one of its tests fails, the product has broken a promise.

| In VERSION/    | Content                                                                        |
|----------------|--------------------------------------------------------------------------------|
| home.tar.xz    | `home/`, and `pinned.json`: its key, its ids by name, and the API's answers    |
| models/        | Model files                                                                    |
| outputs.npz    | What those files and the home's models give for the inputs of `probes.outputs` |
| program.py     | A user's program, written by hand                                              |

The images are the demo's: Fashion-MNIST (Zalando Research, MIT licence), at half their size.
"""

import json
import shutil
import sqlite3
import sys
import tarfile
import zipfile
from contextlib import closing, suppress
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from timm.models import VisionTransformer
from torch import nn

import secateur
from secateur.client import Client, FailedError
from tests.release import probes
from tests.service.deployment import Deployment
from tests.service.servers import until

SIZE = (1, 14, 14)
CLASSES = "T-shirt Trouser Pullover Dress Coat Sandal Shirt Sneaker Bag Boot"
CONVNET = {"architecture": "convnet:width=16,depth=2,norm=batch", "input_size": SIZE}
TRAIN = {"type": "train", "epochs": 10, "batch_size": 32, "lr": 0.01, "precision": "float32"}
DISTILL = {"type": "distill", "epochs": 2, "batch_size": 32, "precision": "float32"}
PRUNE = {"type": "prune", "budget": {"macs": 0.5}, "images": 64}
ON_THE_TRAINED_MODEL = {
    "pruned": [PRUNE, {**DISTILL, "checkpoint_every": 1}],
    "int8": [{"type": "quantize", "images": 32, "tolerance": 0.2}],
    "decomposed": [{"type": "decompose", "budget": {"macs": 0.7}, "images": 64}],
    "masked": [{"type": "mask", "sparsity": 0.5}],
    "projected": [{"type": "project", "keep": {"*": 0.75}}],
    "compressed": [
        {"type": "compress", "budget": {"macs": 0.5}, "minutes": 0.01, "epochs": 0, "images": 32}
    ],
    "examined": [{"type": "analyze"}, {"type": "evaluate"}, {"type": "profile", "samples": 8}],
    "condensed": [
        {"type": "condense", "images_per_class": 2, "method": "kmeans", "evaluation": None}
    ],
}
INTERRUPTED = [PRUNE, {**DISTILL, "epochs": 40, "checkpoint_every": 15, "augment": False}]


class Segmenter(nn.Module):
    """With a residual sum, a skip connection, and a dict of outputs as torchvision's have."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.down = nn.Conv2d(8, 8, 3, stride=2, padding=1)
        self.body = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        fine = self.stem(x)
        coarse = self.down(fine).relu()
        coarse = nn.functional.interpolate(coarse + self.body(coarse), scale_factor=2)
        return {"out": self.head(torch.cat([fine, coarse], 1)), "aux": fine.mean(1)}


def write_inputs(folder):
    with np.load(files("secateur_app.demo") / "fashion_mnist.npz") as demo:
        clothes, outlines = {}, {}
        for split, count in (("train", 400), ("test", 100)):
            images = demo[f"x_{split}"][:count, ::2, ::2]
            clothes |= {f"x_{split}": images, f"y_{split}": demo[f"y_{split}"][:count]}
            few = images[: count // 5]
            outlines |= {f"x_{split}": few, f"masks_{split}": (few > 40).astype(np.uint8)}
    np.savez_compressed(folder / "clothes.npz", **clothes)
    np.savez_compressed(folder / "outlines.npz", **outlines)
    (folder / "broken.pt").write_bytes(b"not a model")

    torch.manual_seed(0)
    example = torch.zeros(2, *SIZE)
    weights = secateur.load_model(**CONVNET, num_classes=10).state_dict()
    torch.save({"epoch": 0, "state_dict": weights}, folder / "checkpoint.pt")
    vit = VisionTransformer(14, 7, 1, num_classes=10, embed_dim=16, depth=1, num_heads=2)
    filters = nn.Sequential(nn.Conv1d(2, 8, 3), nn.GELU(), nn.Conv1d(8, 2, 3))
    secateur.capture(vit, example, mean=[0.3], std=[0.35]).save(folder / "vit.safetensors")
    secateur.capture(Segmenter(), example).save(folder / "segmenter.safetensors")
    secateur.capture(filters, torch.zeros(2, 2, 16)).save(folder / "no-task.safetensors")


def fill(client, folder):
    """Add the uploads, and the jobs that end. Gives the ids of each kind, by name."""
    datasets = {
        "clothes": client.add_dataset(folder / "clothes.npz", classes=CLASSES.split()),
        "outlines": client.add_dataset(folder / "outlines.npz", name="outlines"),
    }
    models = {
        "checkpoint": client.add_model(
            folder / "checkpoint.pt", **CONVNET, mean=[0.3], std=[0.35], name="modèle 猫"
        ),
        "random": client.add_model(**CONVNET, num_classes=10),
        "vit": client.add_model(folder / "vit.safetensors"),
        "segmenter": client.add_model(folder / "segmenter.safetensors"),
        "no-task": client.add_model(folder / "no-task.safetensors"),
    }
    datasets = {name: client.ready(upload).id for name, upload in datasets.items()}
    models = {name: client.ready(upload).id for name, upload in models.items()}
    with suppress(FailedError):
        client.ready(client.add_model(folder / "broken.pt"))
    jobs = {}

    def submit(name, steps, model="trained", dataset="clothes"):
        job = client.submit(steps, model=models[model], dataset=datasets[dataset], name=name)
        jobs[name] = job.id
        return job

    def run(name, *arguments):
        result = client.wait(submit(name, *arguments))
        if result.model and result.model not in models.values():
            models[name] = result.model
        if result.dataset:
            datasets[name] = result.dataset

    run("trained", [TRAIN], "checkpoint")
    for name, steps in ON_THE_TRAINED_MODEL.items():
        run(name, steps)
    run("trained-segmenter", [{**TRAIN, "batch_size": 8, "epochs": 4}], "segmenter", "outlines")
    with suppress(FailedError):
        client.wait(submit("failed", [{"type": "prune", "budget": {"macs": 1e-6}}]))
    client.cancel(submit("cancelled", [{**TRAIN, "epochs": 1000}]))
    submit("interrupted", INTERRUPTED)
    return {"models": models, "datasets": datasets, "jobs": jobs}


def make_home(folder):
    """Leaves the home and pinned.json in `folder / "pinned"`, and its models in `folder`."""
    service = Deployment(folder / "service", timing_seconds=0.2)
    key = service.command("keys", "create", "--project", "pinned").stdout.strip()
    service.http.headers["Authorization"] = f"Bearer {key}"
    with service, Client(service.url, key) as client:
        service.start()
        ids = fill(client, folder)
        job = ids["jobs"]["interrupted"]
        until(lambda: list(client.checkpoints(job)), pause=0.01)
        service.workers[0].terminate()
        service.workers[0].wait()
        assert client.job(job).status == "queued", "the job ended before it could be interrupted"
        assert not list(client.workers()), "a worker's record would name this machine"
        pinned = {"key": key, **ids, "answers": probes.answers(service.http)}

        home = folder / "pinned" / "home"
        shutil.copytree(service.home() / "blobs", home / "blobs")
        for database in ("secateur.db", "broker.db"):
            with closing(sqlite3.connect(service.home() / database)) as connection:
                connection.execute("VACUUM INTO ?", [str(home / database)])

        # How the release itself goes on from the snapshot.
        service.start_worker()
        client.wait(job)
        ending = probes.answers(service.http)
        pinned["ending"] = {path: answer for path, answer in ending.items() if job in path}
        (home.parent / "pinned.json").write_text(json.dumps(pinned))

        for name, model in ids["models"].items():
            client.download(model, "model.safetensors", folder / "stored" / f"{name}.safetensors")
        client.download(ids["models"]["pruned"], "model.pt2", folder / "pruned.pt2")
        client.download(ids["models"]["pruned"], "masked.pt", folder / "pruned.masked.pt")


def copy_models(folder, target):
    target.mkdir(parents=True)
    for name in ("pruned", "masked", "decomposed", "vit", "trained-segmenter", "no-task"):
        shutil.copy(folder / "stored" / f"{name}.safetensors", target)
    for name in ("pruned.pt2", "pruned.masked.pt"):
        shutil.copy(folder / name, target)
    vit = secateur.load_model(folder / "vit.safetensors")
    pruned = secateur.run([{"type": "prune", "budget": {"macs": 0.7}}], model=vit).model
    pruned.save(target / "pruned-vit.safetensors")
    pruned.save(target / "pruned-vit.pt2")


def write_outputs(folder, target):
    paths = {f"stored/{path.stem}": path for path in (folder / "stored").iterdir()}
    paths |= {path.name: path for path in (target / "models").iterdir() if path.suffix != ".pt"}
    arrays = {}
    for name, path in sorted(paths.items()):
        model = secateur.load_model(path)
        outputs = probes.outputs(model, model.card.input_size)
        arrays |= {f"{name}: {key}": value for key, value in outputs.items()}
    np.savez_compressed(target / "outputs.npz", **arrays)


def check_anonymous(folder, scratch):
    """Nothing in `folder` may name a folder of this machine."""
    code = Path(secateur.__file__).parents[1]
    traces = [str(t).encode() for t in (sys.prefix, code, scratch)]
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        if zipfile.is_zipfile(path):
            with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
                content += b"".join(map(archive.read, archive.namelist()))
        assert not (found := [t for t in traces if t in content]), f"{path} holds {found}"


def unowned(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    target = Path(__file__).with_name(version("secateur"))
    if (target / "home.tar.xz").exists():
        sys.exit(f"{target.name} is pinned already")
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(folder)
        make_home(folder)
        copy_models(folder, target / "models")
        write_outputs(folder, target)
        check_anonymous(folder / "pinned", scratch)
        check_anonymous(target, scratch)
        with tarfile.open(target / "home.tar.xz", "w:xz") as archive:
            for name in ("home", "pinned.json"):
                archive.add(folder / "pinned" / name, name, filter=unowned)


if __name__ == "__main__":
    main()
