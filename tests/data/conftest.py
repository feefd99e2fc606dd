import os

import pytest


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("SECATEUR_") and name != "SECATEUR_TEST_DATA":
            monkeypatch.delenv(name)
