"""The work of `secateur measure`: fetch files, time them here, and hand the readings on."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from secateur.client import Client
from secateur.cost.device import time_files
from secateur.host import cpu_name
from secateur.spec.errors import InvalidRequestError
from secateur.spec.profiling import ProfileResult
from secateur.spec.quantization import QUANTIZED_FILES, file_name
from secateur.spec.service import JobInfo
from secateur.spec.speed import Target
from secateur_app.cli import remote
from secateur_app.cli.recipes import Fields, compose
from secateur_app.cli.terminal import say, show_json, show_table

Latencies = dict[str, float]
"""Milliseconds by name. The first is what the others were timed against."""


@dataclass(frozen=True)
class Request:
    sources: Sequence[str]
    goal: Fields
    dataset: str | None
    target: Fields
    """The fields that were given."""
    out: Path | None
    server: str | None


def serve(request: Request, *, as_json: bool) -> None:
    first, *others = request.sources
    if request.out and (request.out.is_dir() or not request.out.parent.is_dir()):
        raise InvalidRequestError(f"--out: give a file in a folder that exists, not {request.out}")
    if not others and first.startswith(("job_", "model_")) and not Path(first).exists():
        with remote.connect(request.server) as client:
            job, latencies = _on_server(client, first, request)
    elif request.goal:
        raise InvalidRequestError(
            "a goal takes a model's id, or a `profile` job's; for files, write the readings with "
            "--out and put that step first in a recipe"
        )
    else:
        job, files = None, _files(request.sources)
        latencies = _time(files.items(), Target.parse(request.target))
        _keep(latencies, request.out)
    if as_json:
        show_json({"hardware": cpu_name(), "job": job, "latency_ms": latencies})
    else:
        whole = next(iter(latencies.values()))
        rows = ((name, f"{ms:.4g}", f"{whole / ms:.2f}") for name, ms in latencies.items())
        show_table(("MODEL", "MS", "SPEEDUP"), rows)


def _on_server(client: Client, source: str, request: Request) -> tuple[str, Latencies]:
    """The last job, and the latencies of its samples or of its input and result."""
    steps = []
    if request.goal:  # a bad one is refused before anything is timed
        has_dataset = bool(request.dataset and client.dataset(request.dataset))
        steps = compose(None, request.goal, (), has_dataset=has_dataset).request()["steps"]
    if source.startswith("model_"):
        lengths = {"length": Target.parse(request.target).length}
        job = client.submit([{"type": "profile", "export": True}], model=source, target=lengths)
    else:
        job = client.job(source)
    target = Target.parse(job.target.model_dump() | request.target)
    profiles = (s for s in remote.watch(client, job).steps if isinstance(s, ProfileResult))
    samples = {s.name: s.model for profile in profiles for s in profile.samples if s.model}
    if samples:
        latencies = _time(_fetch(client, samples), target)
        step = _keep(latencies, request.out)
        if not steps:
            return job.id, latencies
        inputs = {"model": job.model, "dataset": request.dataset}
        job = client.submit([step, *steps], **inputs, target={"length": target.length})
        say(f"The readings went to {job.id}.")
        remote.watch(client, job)
    elif steps:
        raise InvalidRequestError(f"{job.id} exported no samples; give the model's id instead")
    latencies = _time(_fetch(client, _input_and_result(client, job)), target)
    if not samples:
        _keep(latencies, request.out)
    return job.id, latencies


def _input_and_result(client: Client, job: JobInfo) -> dict[str, str]:
    made = client.wait(job).model
    if job.model is None or made in (None, job.model):
        raise InvalidRequestError(
            f'{job.id} made no model and no samples; give a job that compresses, or a "profile" '
            'with "export": true'
        )
    assert made is not None
    return {"input": job.model, "result": made}


def _fetch(client: Client, models: Mapping[str, str]) -> Iterator[tuple[str, Path]]:
    """One at a time, for a device with little room. The input is timed in float, as by a job."""
    for name, model in models.items():
        files = client.ready(client.model(model)).files
        quantized = [file for file in QUANTIZED_FILES if file in files and name != "input"]
        with TemporaryDirectory() as folder:
            yield name, client.download(model, (*quantized, file_name(None))[0], folder)


def _files(sources: Sequence[str]) -> dict[str, Path]:
    """By their stems, which name samples, unless two have the same."""
    files: list[Path] = []
    for source in map(Path, sources):
        found = sorted(source.glob("*.onnx")) if source.is_dir() else [source] * source.is_file()
        if not found:
            raise InvalidRequestError(f"{source} is no file, and no folder with .onnx files in it")
        files += found
    unique = len({file.stem for file in files}) == len(files)
    return {file.stem if unique else str(file): file for file in files}


def _time(files: Iterable[tuple[str, Path]], target: Target) -> Latencies:
    latencies: Latencies = {}
    for name, comparison in time_files(files, target):
        whole = next(iter(latencies.values()), None)
        latencies[name] = whole * comparison.ratio if whole else comparison.before
        say(f"{name}: {latencies[name]:.4g} ms")
    return latencies


def _keep(latencies: Latencies, out: Path | None) -> dict[str, Any]:
    """The readings as a `profile` step, which is also written to `out`."""
    readings = [{"sample": name, "latency_ms": ms} for name, ms in latencies.items()]
    step = {"type": "profile", "readings": readings}
    if out:
        out.write_text(json.dumps(step, indent=2), "utf-8")
    return step
