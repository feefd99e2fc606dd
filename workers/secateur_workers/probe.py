"""A process that tries a device out, and prints a `Finding`.

python -m secateur_workers.probe list|cuda|cpu
"""

import copy
import sys
from contextlib import suppress

import torch
from torch import nn

from secateur.cost.energy import open_counter
from secateur.loading.models import capture
from secateur.runtimes import runtime_of
from secateur.spec.errors import MeterError
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.service import Gpu
from secateur.spec.speed import Target
from secateur_workers.hardware import Finding, installed_runtimes


def list_gpus() -> Finding:
    torch.cuda.init()  # or torch would count through NVML, which sees GPUs that CUDA may not use
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return Finding(
        gpus=tuple(
            Gpu(uuid=f"GPU-{c.uuid}", name=c.name, memory_bytes=c.total_memory) for c in cards
        )
    )


def try_out(device: str) -> Finding:
    """Take a step of training, and call a model in each runtime."""
    torch.manual_seed(0)
    # cuDNN, cuBLAS and torch's own kernels each fail in ways of their own.
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4)).eval()
    images = torch.randn(2, 3, 8, 8)
    found = copy.deepcopy(net).to(device)(images.to(device))
    found.sum().backward()
    torch.testing.assert_close(found.cpu(), net(images), atol=0.02, rtol=0.02)  # allows for TF32

    model, runtimes, notes = capture(net, images), {}, []
    for name in installed_runtimes(device):
        try:
            runtime = runtime_of(Target.parse({"runtime": name, "device": device}))
            runtime.check()
            if not (RUNTIMES[name].from_config or RUNTIMES[name].program):  # which load no graph
                runtime.load(runtime.compile(model, checked=False), (images,))()
            runtimes[name] = runtime.version
        except Exception as error:  # each runtime has its own kinds
            notes.append(f"{name} does not run here: {_summary(error)}")
    metered = False
    with suppress(MeterError), open_counter(Target.parse({"device": device})):
        metered = True
    return Finding(runtimes=runtimes, metered=metered, notes=tuple(notes))


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def main(question: str) -> None:
    try:
        finding = list_gpus() if question == "list" else try_out(question)
    except Exception as error:  # drivers and kernels raise every kind of error
        finding = Finding(error=_summary(error))
    print(f"\n{finding.model_dump_json()}")


if __name__ == "__main__":
    main(sys.argv[1])
