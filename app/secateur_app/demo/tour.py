"""The demo: a service of its own, used over HTTP as any client would use it."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from secateur.client import Client, ServiceError
from secateur.spec.errors import SecateurError
from secateur.spec.service import JobResult
from secateur_app.cli.progress import follow

SAMPLE = Path(__file__).with_name("fashion_mnist.npz")
CLASSES = "T-shirt Trouser Pullover Dress Coat Sandal Shirt Sneaker Bag Boot"
MODEL: dict[str, Any] = {
    "architecture": "convnet:width=96,depth=3,norm=batch",
    "input_size": (1, 28, 28),
    "num_classes": 10,
}
TRAIN: list[dict[str, Any]] = [{"type": "train", "epochs": 6}]
COMPRESS: list[dict[str, Any]] = [
    {"type": "prune", "budget": {"macs": 0.25}, "align": 16},
    {"type": "distill", "epochs": 3},
]


def run() -> None:
    console = Console(highlight=False)
    with tempfile.TemporaryDirectory(prefix="secateur-demo-") as name:
        folder = Path(name)
        with _service(folder) as url, Client(url, api_key="", patience=10) as client:
            console.print(f"Started the service at {url}")
            data = client.add_dataset(SAMPLE, classes=CLASSES.split())
            model = client.add_model(**MODEL)
            console.print("Uploaded 6,400 images of Fashion-MNIST (Zalando Research, MIT licence)")

            job = client.submit(TRAIN, model=model, dataset=data)
            dense = follow(client, job, "Training a small ConvNet")
            job = client.submit(COMPRESS, model=dense.model, dataset=data)
            small = follow(client, job, "Pruning and distilling it")

            files = [
                client.download(str(r.model), "model.onnx", folder / f"{r.model}.onnx")
                for r in (dense, small)
            ]
        console.print("Downloaded both models as ONNX\n")
        _report(console, small, [file.stat().st_size for file in files])


@contextmanager
def _service(home: Path) -> Iterator[str]:
    """An embedded service on a free port, which the user's own settings cannot redirect."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SECATEUR_")}
    command = [sys.executable, "-P", "-m", "secateur_app", "serve", "--port=0", f"--home={home}"]
    log = home / "service.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stderr=output)
    try:
        yield _address(process, log)
    except ServiceError:
        if process.poll():
            sys.stderr.write(log.read_text())
            raise SecateurError("the service stopped; its log is above") from None
        raise
    finally:
        process.terminate()
        process.wait()


def _address(process: subprocess.Popen[bytes], log: Path) -> str:
    while process.returncode is None:
        for line in log.read_text().splitlines():
            with suppress(ValueError, KeyError):
                return json.loads(line)["url"]
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.1)
    sys.stderr.write(log.read_text())
    raise SecateurError("the service did not start; its log is above")


def _report(console: Console, result: JobResult, sizes: list[int]) -> None:
    before, after, speed = result.before, result.after, result.speed
    assert speed and before and after and before.top1 is not None and after.top1 is not None
    table = Table(box=None, header_style="bold")
    table.add_column()
    for heading in ("Before", "After", "Change"):
        table.add_column(heading, justify="right")
    points = f"{100 * (after.top1 - before.top1):+.1f} points"
    table.add_row("Top-1", f"{before.top1:.1%}", f"{after.top1:.1%}", points)
    counts = [("MACs", before.macs, after.macs), ("Parameters", before.params, after.params)]
    for label, was, now in [*counts, ("ONNX bytes", sizes[0], sizes[1])]:
        table.add_row(label, f"{was:,}", f"{now:,}", f"{was / now:.1f}x fewer")
    times = f"{speed.latency.before:.3f} ms", f"{speed.latency.after:.3f} ms"
    table.add_row("Latency", *times, f"{speed.speedup:.1f}x as fast", style="bold")
    console.print(table)
    console.print(
        "\nTop-1 is on 1,000 test images that steered nothing. Latency was measured for one image, "
        f"in {speed.runtime} on one thread of {speed.hardware}.\n"
        "To do this with a model of your own, see `secateur run --help` or start `secateur serve`.",
        markup=False,
    )
