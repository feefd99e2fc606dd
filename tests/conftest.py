import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Results go untimed, and so repeat exactly, except where a test asks otherwise.
os.environ["SECATEUR_TIMING_SECONDS"] = "0"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["NNCF_CI"] = "1"


@pytest.fixture(scope="session")
def shared():
    """The folder of real datasets and checkpoints, which is kept outside the project."""
    folder = Path(os.environ.get("SECATEUR_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"no real data at {folder}; set SECATEUR_TEST_DATA")
    return folder
