import pytest


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setenv("SECATEUR_TIMING_SECONDS", "0")
