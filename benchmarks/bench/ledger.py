"""Each trial runs once, in a process of its own, and what it measured is kept as a file."""

import json
import multiprocessing
import os
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch


class MissingError(Exception):
    """A trial that has not run, and is not to be run now."""


class Ledger:
    def __init__(self, folder: Path, *, runs: bool) -> None:
        self.folder, self._runs = folder, runs
        folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, name: str, trial: Callable[..., dict], /, **arguments: object) -> dict:
        path = self.folder / f"{name}.json"
        if not path.exists():
            if not self._runs:
                raise MissingError(name)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                measured = process.submit(_measure, trial, arguments).result()
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps(measured))
            draft.replace(path)
            print(name, measured, flush=True)
        return json.loads(path.read_text())


def _measure(trial: Callable[..., dict], arguments: dict) -> dict:
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", 1)))
    measured = trial(**arguments)
    measured["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if torch.cuda.is_available():
        measured["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return measured
