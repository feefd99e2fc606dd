"""What a machine can do. Only the CPU's probe is real: the GPUs' answers are made up."""

import os
import re
import subprocess

import pynvml
import pytest

from secateur.spec.service import Gpu
from secateur_workers import hardware
from secateur_workers.hardware import Finding
from secateur_workers.health import failed_gpu
from tests.service.deployment import SECATEUR

pytestmark = pytest.mark.slow


def test_the_doctor_fails_where_a_job_does():
    environment = os.environ | {"SECATEUR_MAX_JOB_MEMORY": "1MiB"}
    run = subprocess.run([SECATEUR, "doctor"], env=environment, capture_output=True, text=True)
    assert run.returncode == 1
    assert re.search(r"Job +failed\nProblem +job: .*SECATEUR_MAX_JOB_MEMORY", run.stdout)


@pytest.fixture
def four_gpus(monkeypatch):
    """NVML counts four. CUDA may open three, in another order, and has no kernels for one."""
    listed = [Gpu(uuid=f"GPU-{name}", name=name, memory_bytes=1) for name in ("c", "old", "a")]
    answers = {
        None: Finding(gpus=listed),
        "GPU-a": Finding(runtimes={"torch": "2", "onnxruntime": "1"}, metered=True),
        "GPU-c": Finding(runtimes={"torch": "2"}, metered=True, notes=["onnxruntime: no cuDNN"]),
        "GPU-old": Finding(error="no kernel image is available"),
    }
    for name, value in {"nvmlInit": None, "nvmlShutdown": None, "nvmlDeviceGetCount": 4}.items():
        monkeypatch.setattr(pynvml, name, lambda value=value: value)
    monkeypatch.setattr(
        hardware, "_probe", lambda _, **env: answers[env.get("CUDA_VISIBLE_DEVICES")]
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_only_gpus_that_compute_are_offered_and_only_what_all_of_them_run(four_gpus):
    found = hardware.survey()
    assert [gpu.name for gpu in found.hardware.gpus] == ["c", "a"]
    runtimes = found.hardware.runtimes
    assert (runtimes["torch"], runtimes["onnxruntime"]) == (("cpu", "cuda"), ("cpu",))
    assert "nvml" in found.hardware.meters
    for words, problem in zip(["3 of 4", "no cuDNN", "no kernel"], found.problems, strict=True):
        assert words in problem


def test_a_gpu_that_has_stopped_working_is_named(four_gpus):
    assert failed_gpu(["GPU-a"]) is None
    assert failed_gpu(["GPU-a", "GPU-old"]).gpus == ("GPU-old",)


def test_a_probe_that_crashes_is_an_answer(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert "status -9" in hardware.try_device("GPU-a").error
