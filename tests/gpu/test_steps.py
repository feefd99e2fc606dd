"""Every step on the GPU, with mixed precision, resuming and running out of memory."""

import pytest
import torch

import secateur
from secateur.data.feed import Feed
from secateur.memory import is_out_of_memory
from secateur.model.module import Model
from secateur.pipeline import execute
from secateur.pipeline.steps import STEPS
from secateur.spec.datasets import Augmentation
from secateur.spec.events import Snapshot
from secateur.spec.jobs import Job
from tests.cuts.nets import ViT, built
from tests.gpu.simulation import simulated_gpu

HALF = {"macs": 0.5}
CONDENSE = {"type": "condense", "images_per_class": 1, "architecture": "convnet:width=4,depth=1"}
MATCH = CONDENSE | {"iterations": 1, "real_images": 4, "evaluation": None}
JOBS = {
    "evaluate": {"type": "evaluate"},
    "analyze": {"type": "analyze"},
    "refit": {"type": "prune", "budget": HALF, "passes": 1},
    "taylor": {"type": "prune", "budget": HALF, "method": "taylor", "passes": 0},
    "ecc": {"type": "prune", "budget": HALF, "method": "ecc", "epochs": 2},
    "project": {"type": "project", "keep": {"features.4": 0.5}},
    "mask": {"type": "mask", "pattern": "2:4", "during": {"type": "train", "epochs": 1}},
    "bfloat16": {"type": "train", "epochs": 1, "precision": "bfloat16", "mixup": 0.2},
    "float16": {"type": "distill", "epochs": 1, "precision": "float16"},
    "profile": {"type": "profile", "samples": 8, "align": 1, "export": True},
    "tucker": {"type": "decompose", "budget": {"macs": 0.8}, "passes": 1},
    "cp": {"type": "decompose", "ranks": {"features.4": 2}, "method": "cp", "passes": 0},
    "resize": {"type": "resize", "size": 6},
    "quantize": {"type": "quantize", "images": 8},
    "compress": {"type": "compress", "budget": HALF, "epochs": 1, "minutes": 0.01},
    "expert": MATCH | {"evaluation": {"seeds": 1, "epochs": 1}},
    "dsa": MATCH | {"method": "dsa", "matching_steps": 2, "network_steps": 1},
    "dm": MATCH | {"method": "dm", "start": "kmeans"},
}
ON_A_VIT = [
    {"type": "drop_blocks", "blocks": ["layers.0.mlp"], "passes": 0},
    {"type": "merge_tokens", "keep": 0.7},
    {"type": "distill", "steps": 30, "minutes": 1},
]


@pytest.fixture(scope="module")
def inputs():
    labels = torch.arange(96) % 3
    noise = torch.rand(96, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images = (noise + torch.eye(3)[labels, :, None, None]) / 2
    dataset = secateur.load_dataset({"x_train": images, "y_train": labels})
    options = {"input_size": (3, 8, 8), "num_classes": 3}
    model = secateur.load_model(architecture="convnet:width=8,depth=2,norm=batch", **options)
    step = {"type": "train", "epochs": 8, "lr": 0.02, "precision": "float32"}
    trained = secateur.run([step], model=model, dataset=dataset, device="cpu")
    assert trained.after.top1 == 1
    return {"model": trained.model, "dataset": dataset}


def test_no_step_is_left_out():
    assert {step["type"] for step in (*JOBS.values(), *ON_A_VIT)} == STEPS.keys()


@pytest.mark.parametrize("name", JOBS)
def test_each_step(name, inputs, on_gpu):
    with on_gpu():
        result = secateur.run([JOBS[name]], **inputs)
        assert all(tensor.is_cpu for tensor in result.model.tensors().values())
    assert result.after.top1 > 0.6
    assert result.after.macs <= JOBS[name].get("budget", {}).get("macs", 1) * result.before.macs


def test_a_transformer_is_cut_and_recovered(on_gpu):
    model, images = built(ViT, 3, 24, 24)[1], torch.rand(40, 3, 24, 24)
    with on_gpu():
        result = secateur.run(ON_A_VIT, model=model, dataset=secateur.load_dataset({"x": images}))
    assert result.after.macs < 0.8 * result.before.macs and result.steps[2].iterations == 30


def test_crops_taken_on_the_gpu_are_those_taken_on_the_host(inputs, on_gpu):
    split = Feed(inputs["dataset"], inputs["model"].card).train
    options = {"seed": 1, "augment": Augmentation(area=0.3, color=0.2)}
    expected = next(split.batches(16, **options))
    with on_gpu():
        found = next(split.batches(16, device="cuda", **options))
        images, labels = found.main_input.cpu(), found.labels.cpu()
    assert split._residents[torch.device("cuda")] is not None
    torch.testing.assert_close(
        (images, labels), (expected.main_input, expected.labels), atol=1e-4, rtol=0
    )


def test_a_job_resumes_from_the_middle_of_training(inputs, on_gpu, tmp_path):
    step = {"type": "train", "epochs": 2, "batch_size": 32, "keep": "last", "precision": "float32"}
    job, saved = Job.parse({"steps": [step]}), []

    def keep(event):
        if isinstance(event, Snapshot) and not event.step_finished:
            saved.append(tmp_path / str(len(saved)))
            event.save(saved[-1])

    with on_gpu():
        whole = execute(job, on_event=keep, **inputs)
        resumed = execute(job, resume=saved[len(saved) // 2], **inputs)
    # A GPU sums in no fixed order.
    torch.testing.assert_close(resumed.model.tensors(), whole.model.tensors(), atol=2e-3, rtol=0)


def exhaust(device):
    """Really, where the GPU is real."""
    if torch.cuda.is_available():
        torch.empty(2**50, device=device)
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def test_batches_are_split_until_they_fit_in_memory(inputs, on_gpu, monkeypatch):
    forward, refused = Model.forward, []

    def cramped(model, x):
        if len(x) > 8 and x.device.type == "cuda":
            refused.append(len(x))
            exhaust(x.device)
        return forward(model, x)

    monkeypatch.setattr(Model, "forward", cramped)
    with on_gpu():
        result = secateur.run([{"type": "train", "epochs": 1, "batch_size": 32}], **inputs)
    assert {32, 16} <= set(refused)
    assert result.after.top1 == 1


@pytest.mark.parametrize(
    ("message", "exhausted"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate`", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", True),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_the_ways_in_which_memory_runs_out(message, exhausted):
    assert is_out_of_memory(RuntimeError(message)) == exhausted


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda x: x + torch.ones(2), "mixes devices"),
        (lambda x: torch.ones(2)[x.long()], "mixes devices"),
        (lambda x: torch.zeros(()).add_(x.sum()), "mixes devices"),
        (lambda x: x[:1].numpy(), "NumPy"),
        (lambda x: torch.rand(2, device=x.device, generator=torch.Generator()), "generator"),
    ],
)
def test_the_simulation_catches_what_cuda_refuses(fault, report):
    with simulated_gpu() as simulation:
        x = torch.ones(2).to("cuda")
        (x * torch.tensor(2.0))[torch.arange(2)].cpu().numpy()
        assert not simulation.faults
        fault(x)
    assert [report in each for each in simulation.faults] == [True]
