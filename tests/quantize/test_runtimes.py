import os
import sys
from dataclasses import replace

import onnxruntime
import pytest
import torch

from secateur import host
from secateur.cost.bench import Bench
from secateur.model.inputs import examples
from secateur.runtimes import runtime_of
from secateur.runtimes.ort import deployed_file, open_session
from secateur.spec.errors import MeterError
from secateur.spec.runtimes import RUNTIMES
from secateur.spec.speed import Target
from tests.quantize.kit import answers, error
from tests.speed.rig import run, trained
from tests.train.lab import colours


@pytest.mark.parametrize("precision", ["int8", "fp16", "int4"])
def test_openvino_times_each_file_and_gives_its_answers(precision, monkeypatch):
    monkeypatch.setenv("SECATEUR_TIMING_SECONDS", "0.02")
    job = {"target": {"runtime": "openvino"}}
    result = run("quantize", trained(), colours(), precision=precision, job=job)
    assert result.speed.runtime.startswith("openvino 20") and result.after.latency_ms > 0
    got = torch.from_numpy(Bench(Target(runtime="openvino", batch=8)).load(result.model)()[0])
    assert error(got, answers(deployed_file(result.model), *examples(trained().card, 8))) < 0.01


def test_openvinos_telemetry_is_off_once_the_runtimes_are_imported():
    assert runtime_of(Target(runtime="openvino")) and os.environ["OPENVINO_TELEMETRY_OPTOUT"] == "1"
    assert not sys.modules["openvino_telemetry"].Telemetry().consent


def test_a_runtime_that_is_not_installed_is_refused_at_once(monkeypatch):
    monkeypatch.setitem(RUNTIMES, "openvino", replace(RUNTIMES["openvino"], package="absent_"))
    with pytest.raises(MeterError, match=r'pip install "secateur\[openvino\]"'):
        run("quantize", trained(), colours(), job={"target": {"runtime": "openvino"}})


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_gpu_session_that_fell_back_to_the_cpu_is_refused():
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("takes a machine without ONNX Runtime's CUDA provider")
    with pytest.raises(MeterError, match="could not load its CUDAExecutionProvider"):
        open_session(deployed_file(trained()), device="cuda")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_cores_follow_a_containers_quota(files, cores, monkeypatch, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert host.cpu_cores() == cores
