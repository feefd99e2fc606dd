import pytest


@pytest.fixture(autouse=True, scope="module")
def cache_folder(tmp_path_factory):
    """No test sees the user's stored timings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECATEUR_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
