"""The same job through a running service, and through `secateur.run` in a fresh process."""

import json
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.cases import SHARED, cifar_checkpoint
from tests.service.deployment import Deployment

ARCHIVE, CHECKPOINT = SHARED / "data" / "cifar10.zip", cifar_checkpoint(20)

# Both ways end with the same files on disk.
SCRIPT = """
import json, sys, secateur
checkpoint, archive, steps, folder = sys.argv[1:]
model = secateur.load_model(checkpoint, architecture="cifar_resnet20")
secateur.run(json.loads(steps), model=model, dataset=secateur.load_dataset(archive)).save(folder)
"""


def overhead(epochs: float, rounds: int) -> dict:
    """Each side runs once untimed, which fills its cache of decoded images."""
    steps = [{"type": "train", "epochs": epochs}]
    with tempfile.TemporaryDirectory() as folder, Deployment(folder).start() as service:
        client = service.client
        model = client.ready(client.add_model(CHECKPOINT, architecture="cifar_resnet20"))
        dataset = client.ready(client.add_dataset(ARCHIVE))

        def served(steps: list[dict]) -> float:
            start = time.perf_counter()
            client.wait(client.submit(steps, model=model, dataset=dataset))
            return time.perf_counter() - start

        def direct(steps: list[dict]) -> float:
            start = time.perf_counter()
            arguments = CHECKPOINT, ARCHIVE, json.dumps(steps), f"{folder}/result"
            command = [sys.executable, "-c", SCRIPT, *arguments]
            subprocess.run(command, env=service.environment, check=True)
            return time.perf_counter() - start

        for way in (served, direct):
            way([{"type": "train", "epochs": 0.12}])
        pairs = [(served(steps), direct(steps)) for _ in range(rounds)]
    return {
        "direct": statistics.median(direct for _, direct in pairs),
        "ratio": statistics.median(served / direct for served, direct in pairs),
    }
