"""These tests take a real GPU where there is one, and otherwise the simulated one."""

import warnings
from contextlib import contextmanager

import pytest
import torch

from tests.gpu.simulation import simulated_gpu


@pytest.fixture(autouse=True)
def settings(monkeypatch, tmp_path):
    monkeypatch.setenv("SECATEUR_TIMING_SECONDS", "0")
    monkeypatch.setenv("SECATEUR_CACHE_DIR", str(tmp_path / "cache"))


@contextmanager
def _real():
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    yield
    assert torch.cuda.max_memory_allocated() > held, "nothing ran on the GPU"


@contextmanager
def _simulated():
    with warnings.catch_warnings(), simulated_gpu() as simulation:
        warnings.filterwarnings("ignore", ".*CUDA is not available")
        yield
    assert not simulation.faults, "\n".join(simulation.faults)
    assert simulation.kernels, "nothing ran on the GPU"


@pytest.fixture
def on_gpu():
    """A context in which jobs must compute on the GPU, and keep their tensors together."""
    return _real if torch.cuda.is_available() else _simulated
