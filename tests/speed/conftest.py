import pytest

from secateur.cost.bench import Bench
from tests.speed.rig import Chip


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    """No test sees another's profiles, or this machine's energy counters."""
    monkeypatch.setenv("SECATEUR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SECATEUR_POWERCAP_DIR", str(tmp_path / "powercap"))
    monkeypatch.setenv("SECATEUR_TIMING_SECONDS", "0.02")
    monkeypatch.setenv("SECATEUR_ENERGY_SECONDS", "0.002")


@pytest.fixture
def chip(monkeypatch):
    """Every measurement is of imaginary hardware, so that budgets have definite answers."""
    chip = Chip()
    monkeypatch.setattr(Bench, "compare", chip.compare)
    monkeypatch.setattr(Bench, "check", lambda *_: None)
    return chip
