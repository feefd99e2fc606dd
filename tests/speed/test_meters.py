import time

import numpy as np
import pynvml
import pytest
import torch
from torch import nn

import secateur
from secateur.cost import energy
from secateur.cost.latency import Stopwatch
from secateur.cost.turns import FINE, summarise, take_turns
from secateur.spec.errors import MeterError
from secateur.spec.events import Timing
from secateur.spec.speed import Target
from tests.speed.clock import charge_by_size, onnx_size
from tests.speed.rig import captured, run, wide
from tests.train.lab import colours


def test_a_ratio_survives_drift_and_bursts():
    drift = np.linspace(1, 3, 41)[:, None] * [10, 4]
    drift[::7, 1] *= 5
    comparison = summarise(drift, "latency")
    assert (comparison.ratio, comparison.before, comparison.after) == pytest.approx((0.4, 20, 8))
    assert comparison.before_spread == pytest.approx(10)


def test_the_error_covers_the_true_ratio_as_often_as_it_claims():
    random = np.random.default_rng(0)
    runs = [summarise(random.lognormal(0, 0.1, (45, 2)) * [2, 1], "latency") for _ in range(300)]
    assert 0.88 < np.mean([abs(r.ratio / 0.5 - 1) <= r.error for r in runs]) < 0.99


def test_models_take_turns():
    order = []
    take_turns(
        [lambda: order.append("a") or 2.0, lambda: order.append("b") or 1.0], "latency", FINE
    )
    assert len(order) >= 30 and order == ["a", "b"] * (len(order) // 2)


def test_only_several_threads_are_timed_by_the_wall():
    def descheduled():
        time.sleep(0.02)

    assert Stopwatch(descheduled, Target())() < 10
    assert Stopwatch(descheduled, Target(threads=2))() >= 20


@pytest.mark.parametrize("target", [{}, {"runtime": "torch", "batch": 3}])
def test_a_compression_result_has_its_latency(target):
    events, threads = [], torch.get_num_threads()
    result = run(
        "prune", wide(), budget={"macs": 0.1}, job={"target": target, "on_event": events.append}
    )
    speed = result.speed
    assert speed.target == Target(**target) and speed.runtime.startswith(speed.target.runtime)
    assert speed.hardware and speed.latency.rounds >= 15 and speed.energy is None
    assert result.after.latency_spread_ms == speed.latency.after_spread
    assert [e.active for e in events if isinstance(e, Timing)] == [True, False]
    assert torch.get_num_threads() == threads


def test_latencies_are_those_of_the_delivered_files_at_the_targets_batch(monkeypatch, tmp_path):
    charge_by_size(monkeypatch)
    result = run("prune", wide(), budget={"macs": 0.1}, job={"target": {"batch": 3}})
    before = onnx_size(wide(), tmp_path / "before.onnx")
    after = onnx_size(result.model, tmp_path / "after.onnx")
    assert after < before / 2
    assert result.before.latency_ms == pytest.approx(3 * before, rel=0.01)
    assert result.after.latency_ms == pytest.approx(3 * after, rel=0.01)
    assert result.speed.speedup == pytest.approx(before / after, rel=0.01)


def test_a_job_that_only_looks_is_not_timed():
    assert run("analyze", wide()).speed is None


def test_a_model_that_onnx_cannot_express_still_gets_its_result():
    class Odd(nn.Sequential):
        def forward(self, x):
            return torch.special.bessel_j0(super().forward(x))

    model = captured(lambda: Odd(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), 4)
    result = run("prune", model, budget={"macs": 0.5})
    assert result.after.macs == 48 and result.after.latency_ms is None
    assert any("latency was not measured" in note for note in result.notes)


def test_a_target_that_is_not_there_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for target, complaint in (({"device": "cuda"}, "no CUDA GPU"), ({"threads": 1024}, "cores")):
        events = []
        with pytest.raises(MeterError, match=complaint):
            run(
                "prune",
                wide(),
                budget={"macs": 0.5},
                job={"target": target, "on_event": events.append},
            )
        assert not events


def zone(folder, path, name, microjoules, most=1_000_000):
    (folder / path).mkdir(parents=True, exist_ok=True)
    for file, value in {
        "name": name,
        "energy_uj": microjoules,
        "max_energy_range_uj": most,
    }.items():
        (folder / path / file).write_text(f"{value}\n")


def test_rapl_adds_packages_and_memory_across_wraps(tmp_path):
    names = {"0": "package-0", "1": "package-1", "0:1": "dram", "0:0": "core", "2": "psys"}

    def move_to(microjoules):
        for place, name in names.items():
            zone(tmp_path, f"intel-rapl:{place}", name, microjoules % 1_000_000)
        zone(tmp_path, "intel-rapl-mmio:0", "package-0", microjoules % 1_000_000)

    move_to(900_000)
    with energy.rapl(tmp_path) as counter:
        for spent in (0, 50_000, 400_000, 1_050_000, 1_900_000):
            move_to(900_000 + spent)
            assert counter() == pytest.approx(3 * spent / 1000)


def test_energy_is_divided_among_the_calls_of_a_window():
    calls = []
    assert energy.millijoules(lambda: 7.0 * len(calls), 0.005, lambda: calls.append(1)) == 7
    with pytest.raises(MeterError, match="stands still"):
        energy.millijoules(lambda: 5.0, 0.001, lambda: None)


def test_an_unreadable_counter_is_no_meter(tmp_path):
    zone(tmp_path, "intel-rapl:0", "package-0", 5)
    (tmp_path / "intel-rapl:0/energy_uj").unlink()
    with pytest.raises(MeterError, match="cannot be read"), energy.rapl(tmp_path):
        pass


class Nvml:
    """As NVML documents itself: counted initialisations, and millijoules since boot."""

    def __init__(self, monkeypatch, *, supported=True):
        self.users, self.millijoules, self.supported = 0, 2**40, supported
        for name in (
            "Init",
            "Shutdown",
            "DeviceGetHandleByUUID",
            "DeviceGetTotalEnergyConsumption",
        ):
            monkeypatch.setattr(pynvml, f"nvml{name}", getattr(self, name))

    def Init(self):
        self.users += 1

    def Shutdown(self):
        self._require(self.users, pynvml.NVML_ERROR_UNINITIALIZED)
        self.users -= 1

    def DeviceGetHandleByUUID(self, uuid):
        self._require(self.users, pynvml.NVML_ERROR_UNINITIALIZED)
        self._require(uuid == "GPU-1234", pynvml.NVML_ERROR_NOT_FOUND)
        return self

    def DeviceGetTotalEnergyConsumption(self, handle):
        self._require(self.users, pynvml.NVML_ERROR_UNINITIALIZED)
        self._require(handle is self, pynvml.NVML_ERROR_INVALID_ARGUMENT)
        self._require(self.supported, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return self.millijoules

    def infer(self):
        self.millijoules += 30

    def _require(self, condition, code):
        if not condition:
            raise pynvml.NVMLError(code)


def test_nvml_counts_millijoules_and_is_shut_down(monkeypatch):
    library = Nvml(monkeypatch)
    with energy.nvml("GPU-1234") as counter:
        assert energy.millijoules(counter, 0.002, library.infer) == 30
    assert library.users == 0


@pytest.mark.parametrize(("uuid", "why"), [("GPU-1234", "Not Supported"), ("GPU-9", "Not Found")])
def test_a_gpu_without_a_counter_is_no_meter(monkeypatch, uuid, why):
    library = Nvml(monkeypatch, supported=False)
    with pytest.raises(MeterError, match=why), energy.nvml(uuid):
        pass
    assert library.users == 0


@pytest.mark.parametrize("budget", [{"energy": 0.5}, {"energy_mj": 3.0, "macs": 0.9}])
def test_an_energy_budget_with_no_meter_is_refused_with_the_ways_to_get_one(budget):
    steps = [{"type": "train"}, {"type": "prune", "budget": budget}]
    with pytest.raises(MeterError, match=r"RAPL.*NVIDIA.*readings"):
        secateur.run(steps, model=wide(), dataset=colours(), on_event=pytest.fail)


def test_an_energy_budget_closes_on_counter_files(tmp_path, monkeypatch):
    """The counter moves by a microjoule for each weight that a call reads, and wraps often."""
    from secateur.cost import bench

    spent = [0]

    def load(bench, model, rough=False):
        def call():
            spent[0] += sum(parameter.numel() for parameter in model.parameters())
            zone(tmp_path / "powercap", "intel-rapl:0", "package-0", spent[0] % 10**6, 10**6)

        return call

    zone(tmp_path / "powercap", "intel-rapl:0", "package-0", 0)
    monkeypatch.setattr(bench.Bench, "load", load)
    monkeypatch.setenv("SECATEUR_ENERGY_SECONDS", "1e-9")
    result = run("prune", wide(), budget={"energy": 0.5}, align=4)
    assert result.after.energy_mj == pytest.approx(result.after.params / 1000)
    assert 0.44 < result.after.energy_mj / result.before.energy_mj <= 0.5
