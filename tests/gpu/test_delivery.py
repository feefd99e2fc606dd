"""The delivered `.pt2` on another device, and timing and energy there."""

import re

import pytest
import torch
from torch import nn

import secateur
from benchmarks import gpu
from tests.model.nets import Net, assert_same, inputs

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"


def making_tensors():
    """It names its input's device in each of the ways that transformers do."""

    def forward(net, x):
        tokens = net.patch(x).flatten(2).mT
        places = torch.arange(tokens.shape[1], device=x.device)
        tokens = tokens + net.positions(places) + torch.full((8,), 0.5, device=x.device)
        causal = (places[:, None] >= places).to(x.device, torch.float32)
        start = torch.zeros(x.shape[0], 1, 8, device=x.device)
        tokens = torch.cat([start, net.mix(causal @ tokens).relu()], 1).float()
        return net.head(tokens.mean(1) + torch.ones_like(tokens[:, 0], device=x.device))

    layers = {"patch": nn.Conv2d(3, 8, 4, 4), "mix": nn.Linear(8, 8), "head": nn.Linear(8, 3)}
    return Net(forward, positions=nn.Embedding(4, 8), **layers)


def test_a_delivered_program_moves_to_another_device(tmp_path):
    net, x = making_tensors(), inputs(3)
    path = secateur.capture(net, x).save(tmp_path / "model.pt2")
    # Without a GPU the meta device will do: it too refuses tensors that were left on the CPU.
    device = "cuda" if CUDA else "meta"
    moved = torch.export.load(path).module().to(device)(x.to(device))
    assert (moved.device.type, moved.shape) == (device, (3, 3))
    if CUDA:
        torch.testing.assert_close(moved.cpu(), net(x), atol=0.02, rtol=0.02)

    again = secateur.load_model(path)
    assert again.state_dict().keys() == net.state_dict().keys()
    assert_same(secateur.load_model(again.save(path)), net)


def pruned(budget, monkeypatch):
    monkeypatch.setenv("SECATEUR_TIMING_SECONDS", "0.2")
    net = nn.Sequential(nn.Conv2d(3, 128, 3), nn.Conv2d(128, 128, 3), nn.Conv2d(128, 3, 1))
    model = secateur.capture(net, inputs(2, (3, 64, 64) if CUDA else (3, 12, 12)))
    target = {"runtime": "torch", "device": DEVICE, "batch": 64 if CUDA else 1}
    return secateur.run([{"type": "prune", "budget": budget}], model=model, target=target)


def test_a_result_is_timed_on_the_target(monkeypatch):
    speed = pruned({"macs": 0.1}, monkeypatch).outcome.speed
    assert speed.target.device == DEVICE
    assert min(speed.latency.before, speed.latency.after) > 0
    assert not CUDA or speed.hardware == torch.cuda.get_device_name()


@pytest.mark.skipif(not CUDA, reason="NVML counts the energy of a real GPU")
def test_an_energy_budget_is_met_by_nvml(monkeypatch):
    result = pruned({"energy": 0.7}, monkeypatch)
    assert 0 < result.after.energy_mj < result.before.energy_mj


def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr(gpu, "FULL", gpu.SMALL)
    gpu.main()
    said = capsys.readouterr().out
    assert re.search(r"search: [1-9]\d* models", said)
    assert re.search(rf"recovery on the {DEVICE}: [1-9]", said)
