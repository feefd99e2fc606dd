"""A user's program, written against 0.1.0. Every later release must run it as it stands.

It works in the current folder, and calls the service that SECATEUR_URL and SECATEUR_API_KEY name.
"""

import json
import subprocess
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import nn

import secateur
from secateur.client import Client, FailedError, ServiceError
from secateur.spec.compression import Compress
from secateur.spec.condensation import Condense, CondenseResult, Evaluation
from secateur.spec.datasets import Augmentation, DatasetSummary
from secateur.spec.decomposition import Decompose, DecomposeResult
from secateur.spec.distortions import DsaAugmentation
from secateur.spec.errors import BudgetError, InvalidModelError, InvalidRequestError
from secateur.spec.evaluation import Evaluate, EvaluateResult, Measures
from secateur.spec.events import Checkpoint, Event, Log, Point, Progress, Snapshot
from secateur.spec.jobs import Job, Outcome
from secateur.spec.masking import Mask, MaskResult
from secateur.spec.models import Card
from secateur.spec.profiling import Profile
from secateur.spec.projection import Project
from secateur.spec.pruning import Analyze, AnalyzeResult, Budget, Prune, PruneResult
from secateur.spec.quantization import Quantize, QuantizeResult
from secateur.spec.service import DatasetInfo, JobInfo, JobResult, ModelInfo
from secateur.spec.speed import Target
from secateur.spec.training import Distill, Freeze, Train, TrainResult


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except secateur.SecateurError as error:
        return error
    raise AssertionError(f"{call.__name__} did not refuse")


def command(*arguments, status=0):
    done = subprocess.run(["secateur", *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if "--json" in arguments else done.stdout.strip()


def use_the_library():
    with np.load(files("secateur_app.demo") / "fashion_mnist.npz") as demo:
        np.savez(
            "clothes.npz",
            x_train=demo["x_train"][:400, ::2, ::2],
            y_train=demo["y_train"][:400],
            x_test=demo["x_test"][:100, ::2, ::2],
            y_test=demo["y_test"][:100],
        )
    data = secateur.load_dataset("clothes.npz")
    assert isinstance(data, secateur.Dataset) and isinstance(data.summary, DatasetSummary)
    assert (data.summary.task, data.summary.splits["test"]) == ("classification", 100)

    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(400, 10)),
    ).eval()
    model = secateur.capture(net, example=torch.zeros(2, 1, 14, 14), mean=[0.3], std=[0.35])
    assert isinstance(model, secateur.Model) and isinstance(model.card, Card)
    assert (model.card.input_size, model.card.num_classes) == ((1, 14, 14), 10)
    assert (model.card.task, model.card.weights) == ("classification", "captured")
    assert model.int8 is None and list(model.state_dict()) == list(net.state_dict())
    x = model.example(batch=3)
    assert x.shape == (3, 1, 14, 14) and len(model.example()) == 2
    torch.testing.assert_close(model.logits(inputs=x), net(x))
    torch.testing.assert_close(model(x), net(x))

    seen = set()

    def on_event(event: Event) -> None:
        match event:
            case Log(message=str(), level="info" | "warning"):
                seen.add("log")
            case Progress(phase=str(), fraction=fraction) if 0 <= fraction <= 1:
                seen.add("progress")
            case Point(step=0, iteration=int(), values={"loss": float()}):
                seen.add("loss")
            case Snapshot(step_finished=True):
                seen.add("snapshot")
            case Checkpoint():
                event.model.save("checkpoint.safetensors")

    train = Train(
        epochs=6, batch_size=32, lr=0.01, checkpoint_every=4, augment=Augmentation(flip=True)
    )
    dense = secateur.run([train], model=model, dataset=data, seed=1, on_event=on_event)
    assert seen == {"log", "progress", "loss", "snapshot"}, seen
    assert isinstance(dense, secateur.Result) and isinstance(dense.outcome, Outcome)
    assert isinstance(dense.after, Measures) and dense.before.top1 < 0.3 < 0.5 < dense.after.top1
    assert secateur.load_model("checkpoint.safetensors").card.input_size == (1, 14, 14)
    dense.model.save("dense.safetensors")

    steps = [
        Analyze(),
        Prune(budget=Budget(macs=0.5), method="refit", images=64, align=4),
        {"type": "distill", "epochs": 1, "images": 64, "teacher": dense.model},
        Evaluate(split="test"),
        Quantize(images=32, tolerance=0.2),
    ]
    target = {"runtime": "onnxruntime", "batch": 1, "threads": 1}
    small = secateur.run(steps, model=dense.model, dataset=data, device="cpu", target=target)
    kinds = [AnalyzeResult, PruneResult, TrainResult, EvaluateResult, QuantizeResult]
    assert all(isinstance(step, kind) for step, kind in zip(small.steps, kinds, strict=True))
    assert small.after.macs <= small.before.macs / 2 and small.after.images == 100
    assert min(small.steps[3].top1, small.after.top1) > 0.4 and len(small.steps[3].per_class) == 10
    assert small.after.miou is None and small.after.top5 >= small.after.top1

    assert small.save("small", title="Small") == Path("small/report.html")
    assert json.loads(Path("small/result.json").read_text())["after"]["top1"] == small.after.top1
    assert isinstance(small.model.int8, bytes)
    assert small.model.save("small.int8.onnx").is_file()
    expected = small.model.logits(x).detach()
    torch.testing.assert_close(torch.export.load("small/model.pt2").module()(x), expected)
    for file in ("small/model.onnx", "small/model.int8.onnx", small.model.int8):
        (output,) = onnxruntime.InferenceSession(file).run(["output"], {"input": x.numpy()})
        assert output.shape == expected.shape
    net.load_state_dict(torch.load("small/masked.pt"))
    torch.testing.assert_close(net(x), expected, atol=1e-3, rtol=1e-3)

    steps = [
        Decompose(budget=Budget(macs=0.8), method="tucker", images=32, passes=0),
        Mask(sparsity=0.5),
        Condense(images_per_class=1, method="random", evaluation=None),
    ]
    other = secateur.run(steps[:2], model=dense.model, dataset=data)
    assert isinstance(other.steps[0], DecomposeResult) and isinstance(other.steps[1], MaskResult)
    condensed = secateur.run(steps[2:], dataset=data)
    assert isinstance(condensed.steps[0], CondenseResult) and condensed.model is None
    assert condensed.dataset.summary.splits["train"] == 10

    job = Job(
        steps=[
            Profile(samples=8),
            Project(keep={"3": 0.5}),
            Distill(temperature=2, freeze=Freeze(through="0"), augment=DsaAugmentation(type="dsa")),
            Compress(max_drop=0.01, minutes=5, int8=False),
        ],
        target=Target(runtime="onnxruntime", device="cpu"),
    )
    assert [step.type for step in job.steps] == ["profile", "project", "distill", "compress"]
    assert Evaluation(protocol="published", seeds=5).seeds == 5

    error = refusal(secateur.run, [Prune(budget=Budget(macs=1e-6))], model=model)
    assert isinstance(error, BudgetError) and error.code == "budget_unreachable"
    assert isinstance(refusal(secateur.run, [{"type": "prnue"}], model=model), InvalidRequestError)
    assert isinstance(refusal(secateur.load_model, "clothes.npz"), InvalidModelError)
    return dense.after.top1


def use_the_client(top1):
    with Client(patience=30) as client:
        model = client.ready(client.add_model("dense.safetensors", name="dense"), timeout=300)
        data = client.ready(client.add_dataset("clothes.npz"))
        assert isinstance(model, ModelInfo) and model.card.input_size == (1, 14, 14)
        assert isinstance(data, DatasetInfo) and data.summary.splits["test"] == 100

        seen = []
        job = client.submit([Evaluate()], model=model, dataset=data.id, name="score", seed=1)
        result = client.wait(job, on_progress=seen.append, timeout=300)
        assert isinstance(result, JobResult) and result.model == model.id
        assert result.after.top1 == top1
        assert isinstance(seen[-1], JobInfo) and seen[-1].status == "succeeded"
        assert job.id in [each.id for each in client.jobs(status="succeeded")]
        assert next(client.events(job)).message and next(client.workers()).hardware.cores
        assert "score" in client.report(job).read_text()
        copy = client.download(model, "model.safetensors", to="copy.safetensors")
        assert secateur.load_model(copy).card.num_classes == 10

        hopeless = client.submit([{"type": "prune", "budget": {"macs": 1e-6}}], model=model)
        error = refusal(client.wait, hopeless)
        assert isinstance(error, FailedError) and error.code == "budget_unreachable"
        client.delete(hopeless)
        error = refusal(client.job, hopeless)
        assert isinstance(error, ServiceError) and (error.status, error.code) == (404, "not_found")
    return model.id, data.id


def use_the_command_line(model, data, top1):
    Path("score.yaml").write_text("steps:\n  - type: evaluate\n")
    inputs = "--model", "dense.safetensors", "--dataset", "clothes.npz"
    local = command("run", *inputs, "--recipe", "score.yaml", "--out", "scored", "--json")
    assert local["result"]["after"]["top1"] == top1
    assert Path(local["folder"], "report.html").is_file()

    job = command("submit", "-m", model, "--budget", "macs=0.5", "--set", "name=half")
    result = command("watch", job, "--json")["result"]
    assert result["after"]["macs"] <= result["before"]["macs"] / 2
    command("download", result["model"], "model.onnx", "--out", "half")
    assert onnxruntime.InferenceSession("half/model.onnx").get_inputs()[0].name == "input"
    assert data in command("list", "datasets")
    assert command("cancel", "job_0", "--json", status=2)["error"]["code"] == "not_found"


top1 = use_the_library()
use_the_command_line(*use_the_client(top1), top1)
print("Done.")
