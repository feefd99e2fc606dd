"""`/v1/models` and `/v1/datasets`, which differ only in their options."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, BackgroundTasks, Request, Response
from sqlalchemy import Row
from starlette.concurrency import run_in_threadpool

from secateur.spec.base import suggest
from secateur.spec.errors import InvalidRequestError
from secateur.spec.language import GGUF_FILE
from secateur.spec.service import (
    AssetInfo,
    DatasetInfo,
    DatasetUpload,
    ModelInfo,
    ModelUpload,
    Named,
    Page,
)
from secateur.store import assets, jobs, urls
from secateur.store.errors import NotFoundError, StoreError
from secateur.store.settings import ServiceSettings
from secateur_app import hub_names, openapi, uploads, views
from secateur_app.access import Caller, Identity, look_up
from secateur_app.bodies import IdempotencyKey, IdWindow, NamePart, NewName, reply, reply_page
from secateur_app.downloads import download
from secateur_app.uploads import Upload


def _model_options(upload: Upload, settings: ServiceSettings) -> Named:
    options = ModelUpload.parse(upload.options)
    if upload.file and options.url:
        raise InvalidRequestError("url: give either a `file` or the option `url`, not both")
    named = hub_names.meant_by(options.architecture or "")
    if meant := named or hub_names.from_page(options.url or ""):
        raise InvalidRequestError(
            f"for that model of the Hugging Face Hub, give {meant} as the architecture"
        )
    options.check_source(has_file=bool(upload.file or options.url))
    if options.url:
        urls.check("url", options.url, settings.allowed_urls)
    return options


def _dataset_options(upload: Upload, settings: ServiceSettings) -> Named:
    options = DatasetUpload.parse(upload.options)
    origins = (upload.file, options.url, options.source, options.path)
    if sum(origin is not None for origin in origins) != 1:
        raise InvalidRequestError(
            "give exactly one of: a `file`; the option `url`; the option `source`, to download a "
            "public dataset; the option `path`, for data on the server's disk"
        )
    if options.path is not None:
        assets.permitted_path(options.path, settings)
    if options.url:
        urls.check("url", options.url, settings.allowed_urls)
    return options


def _accept(
    caller: Identity, kind: assets.Kind, upload: Upload, options: Named, key: str | None
) -> Row[Any]:
    store, file = caller.store, upload.file
    files = {file.name: store.put("upload", file.path, file.sha256)} if file else {}
    try:
        with store.write() as db:
            return jobs.submit_check(db, caller.admission(key), kind, files, options)
    finally:
        store.give_up(files.values())  # they are not kept for a repeated or a refused request


def _router(
    kind: assets.Kind,
    info: type[AssetInfo],
    schema: type[Named],
    parse: Callable[[Upload, ServiceSettings], Named],
) -> APIRouter:
    router = APIRouter(prefix=f"/{kind}s", tags=[f"{kind}s"])
    body, naming = openapi.upload_body(schema), openapi.json_body(Named)

    @router.post("", name=f"add_{kind}", status_code=202, response_model=info, openapi_extra=body)
    async def add(
        request: Request,
        caller: Caller,
        afterwards: BackgroundTasks,
        idempotency_key: IdempotencyKey = None,
    ) -> Response:
        """Its `status` is `checking`, then `ready` or `invalid`. Jobs may cite it at once."""
        store = caller.store
        if idempotency_key is None:  # refuse before the file is sent, unless this may be a repeat
            await look_up(store, caller.admission().check_room)
        async with uploads.receive(request, store.settings) as upload:
            options = parse(upload, store.settings)
            row = await run_in_threadpool(_accept, caller, kind, upload, options, idempotency_key)
        afterwards.add_task(store.wake, "check")
        return reply(views.asset(row), 202, f"/v1/{kind}s/{row.id}")

    @router.get("", name=f"list_{kind}s", response_model=Page[info])  # type: ignore[valid-type]
    def page(caller: Caller, window: IdWindow, name: NamePart = None) -> Response:
        """Newest first."""
        with caller.store.read() as db:
            return reply_page(assets.page(db, caller.project, kind, window, name), views.asset)

    @router.get("/{id}", name=f"get_{kind}", response_model=info)
    def get(caller: Caller, id: str) -> Response:
        with caller.store.read() as db:
            return reply(views.asset(assets.get(db, caller.project, kind, id)))

    @router.patch("/{id}", name=f"rename_{kind}", response_model=info, openapi_extra=naming)
    def rename(caller: Caller, id: str, name: NewName) -> Response:
        with caller.store.write() as db:
            return reply(views.asset(assets.rename(db, caller.project, kind, id, name)))

    @router.delete("/{id}", name=f"delete_{kind}", status_code=204)
    def delete(caller: Caller, id: str) -> None:
        """Stops its check. Refused with a 409 while an unfinished job needs it."""
        caller.store.free(lambda db: assets.delete(db, caller.project, kind, id))
        with suppress(StoreError):  # then the sweeper frees the space later
            caller.store.collect()

    @router.head("/{id}/files/{name}", name=f"head_{kind}_file", response_class=Response)
    @router.get("/{id}/files/{name}", name=f"get_{kind}_file", **openapi.DOWNLOAD)
    def get_file(request: Request, caller: Caller, id: str, name: str) -> Response:
        """Honours `Range`, `If-Range` and `If-None-Match`. The ETag is the file's SHA-256."""
        with caller.store.read() as db:
            row = assets.get(db, caller.project, kind, id)
        if name not in row.files:
            raise NotFoundError(f"{id} has no file {name[:80]!r}; {_missing_file(row, name)}")
        return download(request, caller.store.blobs, name, row.files[name])

    return router


def _missing_file(row: Row[Any], name: str) -> str:
    if row.status != "ready":
        return f"it is {row.status}"
    if (
        row.kind == "model"
        and len(row.files) == 1
        and name in ("model.onnx", "model.pt2", GGUF_FILE)
    ):
        return (
            "that is delivered for a model that a job has changed, not for uploads or checkpoints"
        )
    return suggest(name, row.files) if row.files else "it was not uploaded"


models = _router("model", ModelInfo, ModelUpload, _model_options)
datasets = _router("dataset", DatasetInfo, DatasetUpload, _dataset_options)
