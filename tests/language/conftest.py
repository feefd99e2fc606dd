import os
import shutil

import pytest

import secateur
from tests.language import kit

_SERVERS = "/opt/secateur-ci/bin"


@pytest.fixture(scope="package", autouse=True)
def llama_cpp():
    """Its programs, on the path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", os.environ["PATH"] + os.pathsep + _SERVERS)
        if not shutil.which("llama-server"):
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop("llama.cpp is not installed; run .ci/servers")
        yield


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return kit.save(kit.trained(), tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="package")
def model(folder):
    return secateur.load_model(folder)


@pytest.fixture(scope="package")
def text():
    splits = {"train": (400, 1), "test": (60, 2)}
    return secateur.load_dataset({name: kit.sentences(*each) for name, each in splits.items()})


@pytest.fixture
def no_llama_cpp(monkeypatch):
    folders = os.environ["PATH"].split(os.pathsep)
    others = [each for each in folders if not shutil.which("llama-server", path=each)]
    monkeypatch.setenv("PATH", os.pathsep.join(others))
