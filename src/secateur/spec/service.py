"""The bodies of the REST API, shared by the server and the client."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import Field

from secateur.spec.acceptance import Requirements
from secateur.spec.base import Record, Spec
from secateur.spec.datasets import DatasetOptions, DatasetSummary
from secateur.spec.jobs import Job, Outcome, Target
from secateur.spec.models import Card, ModelOptions
from secateur.spec.runtimes import Precision

AssetStatus = Literal["checking", "ready", "invalid"]
JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED = ("queued", "running")

MODEL_FILE = "model.safetensors"
"""The one file that every ready model has."""
SPLITS_FILE = "splits.npz"
"""What jobs read of a dataset that a job made: its training images, and real ones to score on."""

T = TypeVar("T")
Url = Annotated[str, Field(max_length=4096, pattern=r"^[^\x00-\x1f\x7f]+$")]


class Named(Spec):
    name: Annotated[str, Field(max_length=255, pattern=r"^[^\x00-\x1f\x7f]+$")] | None = None
    """A label for people. It need not be unique."""


class Linked(Spec):
    url: Url | None = None
    """In place of a file: where the service fetches it, under a prefix that the operator lists."""


class Queued(Named):
    """What a job has only on a service."""

    priority: int = Field(default=0, ge=-10, le=10)
    """Within its project, a job with a higher one starts first."""
    webhook: Url | None = None
    """Is called when the job ends. It must lie under a prefix that the operator lists."""


class ModelUpload(ModelOptions, Linked, Named):
    """How to read a model."""


class DatasetUpload(DatasetOptions, Linked, Named):
    """How to read a dataset."""

    path: Annotated[str, Field(max_length=4096, pattern=r"^[^\x00]+$")] | None = None
    """A file or folder on the workers' disk, under a folder that the operator lists."""


class JobRequest(Job, Queued):
    """A job, and the ids of its inputs."""

    model: str | None = None
    dataset: str | None = None


class Failure(Record):
    """Why an upload is invalid or a job failed."""

    code: str
    """Stable, for programs."""
    detail: str
    """The cause and the fix, for people."""


class Problem(Failure):
    """An error response, after RFC 9457."""

    type: str = "about:blank"
    title: str
    status: int


class Page(Record, Generic[T]):
    """Part of a list. Pass the last `id` as `after` for the next part."""

    data: tuple[T, ...]
    has_more: bool


class FileInfo(Record):
    size: int
    sha256: str


class Lineage(Record):
    """The job that made a model or a dataset."""

    job: str
    model: str | None = None
    """The job's input model."""
    dataset: str | None = None
    ancestor: str | None = None
    """The uncompressed model that this one descends from, which teaches it by default."""
    step: int | None = None
    """For a checkpoint, the step's place in the job."""
    iteration: int | None = None


class AssetInfo(Record):
    """What models and datasets have in common."""

    id: str
    name: str | None = None
    label: str = ""
    """What it is shown as, and searched by: its name, or else where it came from."""
    status: AssetStatus
    error: Failure | None = None
    options: dict[str, Any]
    files: dict[str, FileInfo]
    lineage: Lineage | None = None
    created_at: datetime


class ModelInfo(AssetInfo):
    card: Card | None = None
    macs: int | None = None
    params: int | None = None
    precision: Precision | None = None
    """Of its quantised form, where it has one."""


class DatasetInfo(AssetInfo):
    summary: DatasetSummary | None = None


class JobProgress(Record):
    step: int | None = None
    """The running step's place in the job, from 0."""
    phase: str
    fraction: float
    """How much of the whole job is done, from 0 to 1."""
    eta_seconds: float | None = None


class JobResult(Outcome):
    model: str | None = None
    """The id of the resulting model: the input's, where no step changes it."""
    dataset: str | None = None
    """The id of the dataset that a `condense` step made."""


class JobInfo(Record):
    id: str
    name: str | None = None
    status: JobStatus
    waiting_for: str | None = None
    """What a queued job waits for."""
    ahead: int | None = None
    """How many queued jobs would start before it, if all took equally long."""
    model: str | None = None
    dataset: str | None = None
    steps: tuple[dict[str, Any], ...]
    """As submitted."""
    seed: int
    device: str
    devices: int
    target: Target
    metric: str | None = None
    require: Requirements | None = None
    priority: int = 0
    webhook: str | None = None
    attempt: int
    resumed_from: int
    """Optimiser steps kept from earlier attempts."""
    worker: str | None = None
    progress: JobProgress | None = None
    error: Failure | None = None
    result: JobResult | None = None
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None


class JobEvent(Record):
    """A line of a job's log."""

    id: int
    time: datetime
    level: Literal["info", "warning", "error"]
    step: int | None = None
    message: str


class MetricPoint(Record):
    """The values of a step's series at one iteration."""

    id: int
    step: int
    iteration: int
    values: dict[str, float | None]
    """Null stands for a value that was not finite."""


class Gpu(Record):
    uuid: str
    name: str
    memory_bytes: int


class Hardware(Record):
    cpu: str
    cores: int
    memory_bytes: int
    gpus: tuple[Gpu, ...] = ()
    meters: tuple[str, ...] = ("latency",)
    """What can be measured here: `latency`, and energy by `nvml` or `rapl`."""
    runtimes: dict[str, tuple[str, ...]] = Field(
        default={"onnxruntime": ("cpu",), "torch": ("cpu",)}
    )
    """The runtimes that a target may name, and the devices that each runs on."""
    versions: dict[str, str] = Field(default_factory=dict)
    """Of Secateur and of the runtimes' packages."""


class WorkerInfo(Record):
    id: str
    host: str
    healthy: bool = True
    """False while it cannot run jobs, and so claims none."""
    trouble: str | None = None
    """Why it is not healthy."""
    hardware: Hardware
    running: int
    """Jobs and checks of uploads in progress, of every project."""
    jobs: tuple[str, ...]
    """Those jobs that belong to the caller's project."""
    checks: tuple[str, ...] = ()
    """The caller's models and datasets that it is checking or downloading."""
    seen_at: datetime
