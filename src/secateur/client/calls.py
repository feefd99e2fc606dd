"""The client: a method for each thing that the API does."""

import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
import pydantic_core

from secateur.client.answers import R, T, checked, parsed, retry
from secateur.client.errors import FailedError, ServiceError
from secateur.client.transfers import OnBytes, WatchedFile, as_file, fetch_rest, replacing
from secateur.spec.base import StepSpec
from secateur.spec.errors import InvalidRequestError
from secateur.spec.service import (
    UNFINISHED,
    AssetInfo,
    DatasetInfo,
    Failure,
    JobEvent,
    JobInfo,
    JobResult,
    JobStatus,
    MetricPoint,
    ModelInfo,
    Page,
    WorkerInfo,
)

A = TypeVar("A", bound=AssetInfo)

Ref = str | AssetInfo | JobInfo
"""An id, or a record that has one."""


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
        """Upload a model's file or folder, give its `url`, or name an architecture."""
        # The Hugging Face cache keeps each of a model's files as a link.
        with as_file(file, follow_links=True) as packed:
            return self._add(ModelInfo, "/models", packed, options, on_progress)

    def add_dataset(
        self, file: str | Path | None = None, *, on_progress: OnBytes | None = None, **options: Any
    ) -> DatasetInfo:
        """Upload a dataset's file or folder, or give a `url`, a `source` or a server's `path`."""
        with as_file(file) as packed:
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
                checked(response)

        self._retry(delete)

    def rename(self, item: Ref, name: str | None) -> None:
        """Give a model, a dataset or a job another name, or none."""
        self._retry(lambda: checked(self._http.patch(_path(item), content=_json({"name": name}))))

    def download(
        self, item: Ref, name: str, to: str | Path = ".", *, on_progress: OnBytes | None = None
    ) -> Path:
        """Save a model's or a dataset's file as `to`, or in it, once its SHA-256 is right."""
        target = Path(to) / Path(name).name if Path(to).is_dir() else Path(to)
        url = f"{_path(item)}/files/{quote(name, safe='')}"
        info = self._get(AssetInfo, _path(item)).files.get(name)
        if info is None:
            self._retry(lambda: checked(self._http.get(url)))  # the server says why
            raise ServiceError("not_found", f"{_id(item)} was not ready; try again")
        with replacing(target) as file:
            self._retry(
                lambda: fetch_rest(self._http, url, file, info, on_progress), progress=file.tell
            )
            file.seek(0)
            if hashlib.file_digest(file, "sha256").hexdigest() != info.sha256:
                raise ServiceError("checksum_mismatch", f"{name} arrived damaged; try again")
        return target

    def report(self, job: Ref, to: str | Path = "report.html") -> Path:
        """Save a job's HTML report as `to`, or in it."""
        target = Path(to) / "report.html" if Path(to).is_dir() else Path(to)
        page = self._retry(lambda: checked(self._http.get(_path(job, "job") + "/report")))
        with replacing(target) as file:
            file.write(page.content)
        return target

    def summary(self, job: Ref) -> str:
        """A job's verdict in Markdown, for a pull request."""
        return self._retry(lambda: checked(self._http.get(_path(job, "job") + "/summary.md"))).text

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
        return self._retry(lambda: parsed(record, self._http.get(path, params=query)))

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
            lambda: parsed(record, self._http.post(path, content=content, headers=headers))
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
            with WatchedFile(Path(file), on_progress) as stream:
                files = {"file": (Path(file).name, stream)}
                return parsed(
                    record, self._http.post(path, data=form, files=files, headers=headers)
                )

        return self._retry(send)

    def _retry(self, call: Callable[[], T], progress: Callable[[], int] = int) -> T:
        return retry(call, self.url, self._patience, progress)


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
