import pytest


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """No test sees another's timings, or the user's."""
    monkeypatch.setenv("SECATEUR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
