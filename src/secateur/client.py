"""A client of the REST API. It needs no torch.

with Client("http://127.0.0.1:8000") as client:
    model = client.add_model("resnet56.th", architecture="cifar_resnet56")
    data = client.add_dataset("cifar10.zip")
    job = client.submit([{"type": "prune", "budget": {"macs": 0.5}}], model=model, dataset=data)
    result = client.wait(job)
    client.download(result.model, "model.onnx", "small.onnx")
"""

import hashlib
import io
import os
import secrets
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import pydantic_core
from pydantic import BaseModel, ValidationError

from secateur.spec.base import StepSpec
from secateur.spec.errors import InvalidRequestError, SecateurError
from secateur.spec.service import (
    UNFINISHED,
    AssetInfo,
    DatasetInfo,
    Failure,
    FileInfo,
    JobEvent,
    JobInfo,
    JobResult,
    JobStatus,
    MetricPoint,
    ModelInfo,
    Page,
    Problem,
    WorkerInfo,
)

__all__ = ["Client", "FailedError", "ServiceError"]

T = TypeVar("T")
R = TypeVar("R", bound=BaseModel)
A = TypeVar("A", bound=AssetInfo)

Ref = str | AssetInfo | JobInfo
"""An id, or a record that has one."""
OnBytes = Callable[[int, int], object]
"""A callback that takes the bytes transferred so far, and the total."""

_TRANSIENT = (429, 502, 503, 504)


class ServiceError(SecateurError):
    """A problem that the server answered with. `status` is None where no answer came."""

    def __init__(self, code: str, detail: str, status: int | None = None, wait: float = 0) -> None:
        super().__init__(detail)
        self.code, self.status, self.retry_after = code, status, wait


class FailedError(SecateurError):
    """A job that failed or was cancelled, or an upload that is invalid."""

    def __init__(self, id: str, failure: Failure) -> None:
        super().__init__(failure.detail)
        self.id, self.code = id, failure.code


class Client:
    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, patience: float = 60
    ) -> None:
        """`url` and `api_key` default to SECATEUR_URL and SECATEUR_API_KEY.

        A call is retried for `patience` seconds while the server is down or busy. Every retry is
        safe: an upload or a job is never made twice.
        """
        self.url = (url or os.environ.get("SECATEUR_URL") or "http://127.0.0.1:8000").rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise InvalidRequestError(f"url: write http://{self.url} or https://{self.url}")
        key = (os.environ.get("SECATEUR_API_KEY", "") if api_key is None else api_key).strip()
        self._patience = patience
        self._http = httpx.Client(
            base_url=f"{self.url}/v1",
            headers={"Authorization": f"Bearer {quote(key)}"} if key else {},
            # The answer to an upload comes only once the file is stored.
            timeout=httpx.Timeout(600, connect=5),
            # A proxy cannot reach this machine's own loopback.
            trust_env=httpx.URL(self.url).host not in ("127.0.0.1", "::1", "localhost"),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def add_model(
        self, file: str | Path | None = None, *, on_progress: OnBytes | None = None, **options: Any
    ) -> ModelInfo:
        """Upload a model's file or folder, or name an architecture, as for `load_model`."""
        # The Hugging Face cache keeps each of a model's files as a link.
        with _as_file(file, follow_links=True) as packed:
            return self._add(ModelInfo, "/models", packed, options, on_progress)

    def add_dataset(
        self, file: str | Path | None = None, *, on_progress: OnBytes | None = None, **options: Any
    ) -> DatasetInfo:
        """Upload a dataset's file or folder, or give a `source` or a `path` on the server."""
        with _as_file(file) as packed:
            return self._add(DatasetInfo, "/datasets", packed, options, on_progress)

    def ready(self, upload: A, *, timeout: float | None = None) -> A:
        """Wait for an upload's check. This is optional: a job may use the upload at once."""
        for _ in _polls(upload.id, timeout):
            upload = self._get(type(upload), _path(upload))
            if upload.status != "checking":
                break
        if upload.error:
            raise FailedError(upload.id, upload.error)
        return upload

    def submit(
        self,
        steps: Sequence[StepSpec | Mapping[str, Any]],
        *,
        model: Ref | None = None,
        dataset: Ref | None = None,
        **fields: Any,
    ) -> JobInfo:
        """Queue a job. `fields` are its others, such as `target`, `require` and `name`."""
        inputs = {"model": model and _id(model), "dataset": dataset and _id(dataset)}
        return self._post(JobInfo, "/jobs", {"steps": steps, **inputs, **fields})

    def wait(
        self,
        job: Ref,
        *,
        on_progress: Callable[[JobInfo], object] | None = None,
        timeout: float | None = None,
    ) -> JobResult:
        """Wait for a job's result. After a `TimeoutError` the job goes on."""
        for _ in _polls(_id(job), timeout):
            info = self.job(job)
            if on_progress:
                on_progress(info)
            if info.status not in UNFINISHED:
                break
        if info.result is None:
            cancelled = Failure(code="cancelled", detail=f"{info.id} was cancelled")
            raise FailedError(info.id, info.error or cancelled)
        return info.result

    def cancel(self, job: Ref) -> JobInfo:
        return self._post(JobInfo, _path(job, "job") + "/cancel", {})

    def delete(self, item: Ref) -> None:
        """Delete a model, a dataset or a job that has ended."""
        tries = 0

        def delete() -> None:
            nonlocal tries
            tries += 1
            response = self._http.delete(_path(item))
            if response.status_code != 404 or tries == 1:  # else an earlier try got through
                _checked(response)

        self._retry(delete)

    def download(
        self, item: Ref, name: str, to: str | Path = ".", *, on_progress: OnBytes | None = None
    ) -> Path:
        """Save a model's or a dataset's file as `to`, or in it, once its SHA-256 is right."""
        target = Path(to) / Path(name).name if Path(to).is_dir() else Path(to)
        url = f"{_path(item)}/files/{quote(name, safe='')}"
        info = self._get(AssetInfo, _path(item)).files.get(name)
        if info is None:
            self._retry(lambda: _checked(self._http.get(url)))  # the server says why
            raise ServiceError("not_found", f"{_id(item)} was not ready; try again")
        with _replacing(target) as file:
            self._retry(lambda: self._fetch(url, file, info, on_progress), progress=file.tell)
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != info.sha256:
                raise ServiceError("checksum_mismatch", f"{name} arrived damaged; try again")
        return target

    def report(self, job: Ref, to: str | Path = "report.html") -> Path:
        """Save a job's HTML report as `to`, or in it."""
        target = Path(to) / "report.html" if Path(to).is_dir() else Path(to)
        page = self._retry(lambda: _checked(self._http.get(_path(job, "job") + "/report")))
        with _replacing(target) as file:
            file.write(page.content)
        return target

    def summary(self, job: Ref) -> str:
        """A job's verdict in Markdown, for a pull request."""
        return self._retry(lambda: _checked(self._http.get(_path(job, "job") + "/summary.md"))).text

    def model(self, model: Ref) -> ModelInfo:
        return self._get(ModelInfo, _path(model, "model"))

    def dataset(self, dataset: Ref) -> DatasetInfo:
        return self._get(DatasetInfo, _path(dataset, "dataset"))

    def job(self, job: Ref) -> JobInfo:
        return self._get(JobInfo, _path(job, "job"))

    def models(self, *, name: str | None = None) -> Iterator[ModelInfo]:
        """Newest first. `name` keeps those whose name holds that text, in any case."""
        return self._pages(Page[ModelInfo], "/models", name=name)

    def datasets(self, *, name: str | None = None) -> Iterator[DatasetInfo]:
        return self._pages(Page[DatasetInfo], "/datasets", name=name)

    def jobs(
        self, status: JobStatus | None = None, *, name: str | None = None
    ) -> Iterator[JobInfo]:
        return self._pages(Page[JobInfo], "/jobs", status=status, name=name)

    def workers(self) -> Iterator[WorkerInfo]:
        return self._pages(Page[WorkerInfo], "/workers")

    def events(self, job: Ref, *, after: int = 0) -> Iterator[JobEvent]:
        return self._pages(Page[JobEvent], _path(job, "job") + "/events", after=after)

    def metrics(self, job: Ref, *, after: int = 0) -> Iterator[MetricPoint]:
        return self._pages(Page[MetricPoint], _path(job, "job") + "/metrics", after=after)

    def checkpoints(self, job: Ref) -> Iterator[ModelInfo]:
        return self._pages(Page[ModelInfo], _path(job, "job") + "/checkpoints")

    def _get(self, record: type[R], path: str, **query: Any) -> R:
        return self._retry(lambda: _parsed(record, self._http.get(path, params=query)))

    def _pages(self, record: type[Page[Any]], path: str, **query: Any) -> Iterator[Any]:
        query = {field: value for field, value in query.items() if value}
        while True:
            page = self._get(record, path, **query)
            yield from page.data
            if not page.has_more:
                return
            query["after"] = page.data[-1].id

    def _post(self, record: type[R], path: str, body: Mapping[str, Any]) -> R:
        headers = {"Idempotency-Key": secrets.token_hex(16), "Content-Type": "application/json"}
        content = _json(body)
        return self._retry(
            lambda: _parsed(record, self._http.post(path, content=content, headers=headers))
        )

    def _add(
        self,
        record: type[A],
        path: str,
        file: str | Path | None,
        options: Mapping[str, Any],
        on_progress: OnBytes | None,
    ) -> A:
        if file is None:
            return self._post(record, path, options)
        if not Path(file).is_file():
            raise InvalidRequestError(f"file: {file} is not there")
        headers, form = {"Idempotency-Key": secrets.token_hex(16)}, {"options": _json(options)}

        def send() -> A:
            with _WatchedFile(Path(file), on_progress) as stream:
                files = {"file": (Path(file).name, stream)}
                return _parsed(
                    record, self._http.post(path, data=form, files=files, headers=headers)
                )

        return self._retry(send)

    def _fetch(
        self, url: str, file: io.BufferedRandom, info: FileInfo, on_progress: OnBytes | None
    ) -> None:
        """Download the bytes that `file` still lacks, with a range request."""
        if file.tell() == info.size:
            return
        with self._http.stream("GET", url, headers={"Range": f"bytes={file.tell()}-"}) as response:
            if _checked(response).status_code != 206:  # a proxy has dropped the range
                file.truncate(file.seek(0))
            for chunk in response.iter_bytes():
                file.write(chunk)
                if on_progress:
                    on_progress(file.tell(), info.size)

    def _retry(self, call: Callable[[], T], progress: Callable[[], int] = int) -> T:
        """Retry `call` with backoff for `patience` seconds, counted anew when `progress` grows."""
        deadline, reached, pause = None, progress(), 0.1
        while True:
            try:
                return call()
            except httpx.TransportError as error:
                detail = f"no answer from {self.url} ({error}); is `secateur serve` running there?"
                failure = ServiceError("unreachable", detail)
            except ServiceError as error:
                if error.status not in _TRANSIENT:
                    raise
                failure = error
            if deadline is None or progress() > reached:
                deadline, reached = time.monotonic() + self._patience, progress()
            if (left := deadline - time.monotonic()) <= 0:
                raise failure
            time.sleep(min(max(pause, failure.retry_after), left))
            pause = min(2 * pause, 5)


class _WatchedFile(io.BufferedReader):
    def __init__(self, path: Path, on_progress: OnBytes | None) -> None:
        super().__init__(io.FileIO(path))
        self._size, self._on_progress = path.stat().st_size, on_progress

    def read(self, size: int | None = -1) -> bytes:
        chunk = super().read(size)
        if self._on_progress:
            self._on_progress(self.tell(), self._size)
        return chunk


@contextmanager
def _as_file(path: str | Path | None, *, follow_links: bool = False) -> Iterator[str | Path | None]:
    """Yield a file as it is, or a folder as a temporary tar that a retry can send again."""
    if path is None or not Path(path).is_dir():
        yield path
        return
    folder = Path(path).resolve()
    with TemporaryDirectory() as scratch:
        packed = Path(scratch, f"{folder.name}.tar")
        with tarfile.open(
            packed, "w", format=tarfile.GNU_FORMAT, dereference=follow_links
        ) as archive:
            for entry in sorted(folder.iterdir()):
                archive.add(entry, entry.name)
        yield packed


@contextmanager
def _replacing(target: Path) -> Iterator[io.BufferedRandom]:
    """A temporary file that atomically replaces `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _polls(item: str, timeout: float | None) -> Iterator[None]:
    start, pause = time.monotonic(), 0.05
    while True:
        yield
        if timeout is not None and time.monotonic() - start > timeout:
            raise TimeoutError(f"{item} has not finished after {timeout:g} seconds")
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)


def _id(item: Ref) -> str:
    return item if isinstance(item, str) else item.id


def _path(item: Ref, kind: str | None = None) -> str:
    """The URL path of a record. Its kind defaults to the prefix of its id."""
    return f"/{quote(kind or _id(item).partition('_')[0], safe='')}s/{quote(_id(item), safe='')}"


def _json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="constants")


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    status, wait = response.status_code, response.headers.get("Retry-After", "")
    try:
        problem = Problem.model_validate_json(response.read())
        code, detail = problem.code, problem.detail
    except ValidationError:  # from a proxy, or from some other server
        code, detail = "bad_answer", f"{response.url} answered {status} {response.reason_phrase}"
    raise ServiceError(code, detail, status, int(wait) if wait.isdecimal() else 0)


def _parsed(record: type[R], response: httpx.Response) -> R:
    try:
        return record.model_validate_json(_checked(response).content)
    except ValidationError:
        detail = f"{response.url} did not answer as this release of Secateur does; check the URL"
        raise ServiceError("bad_answer", detail, response.status_code) from None
