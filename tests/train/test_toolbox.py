"""Project, mask, distil, then cut a real ResNet-20: from Python and over HTTP."""

import zipfile

import pytest
import torch

import secateur
from tests.service.deployment import Deployment

OPTIONS = {
    "architecture": "cifar_resnet20",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
KEEP = {"layer1.*.conv2": 10, "layer2.*.conv2": 0.5, "layer3.*.conv2": 40}
K = {f"layer{s}.{b}.conv2": k for s, k in {1: 10, 2: 16, 3: 40}.items() for b in range(3)}
ANALYZE = {"type": "analyze"}
PROJECT = [{"type": "project", "keep": KEEP}, ANALYZE, {"type": "mask"}, ANALYZE]
DISTIL = [{"type": "distill", "epochs": 2, "batch_size": 32}, ANALYZE]
CUT = [{"type": "prune", "method": "dead"}, ANALYZE]


@pytest.fixture(scope="module")
def files(shared, tmp_path_factory):
    """The checkpoint, and one in fifty of CIFAR-10's images."""
    sample = tmp_path_factory.mktemp("toolbox") / "sample.zip"
    with (
        zipfile.ZipFile(shared / "data/cifar10.zip") as whole,
        zipfile.ZipFile(sample, "w") as part,
    ):
        for name in sorted(name for name in whole.namelist() if name.endswith(".png"))[::50]:
            part.writestr(name, whole.read(name))
    return shared / "checkpoints/resnet20-12fca82f.th", sample


def check(projected, distilled, cut, masked_model, cut_model):
    reports = [s for job in (projected, distilled, cut) for s in job.steps if s.type == "analyze"]
    assert len(reports) == 4
    for report in reports:
        assert {layer.name: layer.columns.live for layer in report.layers if layer.name in K} == K

    assert distilled.steps[0].teacher == "ancestor"
    assert distilled.after.top1 > projected.after.top1
    assert distilled.after.sparsity == projected.after.sparsity > 0.15
    assert distilled.after.macs == projected.before.macs > 1.5 * cut.after.macs

    assert {name: cut_model.tensor(f"{name}.weight").shape[1] for name in K} == K
    images = cut_model.example(16)
    assert torch.allclose(cut_model(images), masked_model(images), atol=1e-4)
    assert (cut.after.agreement, cut.after.top1) == (1, distilled.after.top1)


def test_from_python(files):
    model, data = secateur.load_model(files[0], **OPTIONS), secateur.load_dataset(files[1])
    jobs = []
    for steps in (PROJECT, DISTIL, CUT):
        jobs.append(secateur.run(steps, model=model, dataset=data))
        model = jobs[-1].model
    check(*jobs, jobs[1].model, jobs[2].model)


def test_over_http(files, tmp_path):
    with Deployment(tmp_path / "service") as service:
        client = service.start().client
        model, data = client.add_model(files[0], **OPTIONS), client.add_dataset(files[1])
        jobs = []
        for steps in (PROJECT, DISTIL, CUT):
            jobs.append(client.wait(client.submit(steps, model=model, dataset=data), timeout=900))
            model = jobs[-1].model
        models = [
            secateur.load_model(
                client.download(job.model, "model.safetensors", tmp_path / job.model)
            )
            for job in jobs[1:]
        ]
    check(*jobs, *models)
