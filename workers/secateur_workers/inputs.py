"""Staging a claimed job's inputs as local files."""

from pathlib import Path
from typing import Any

from sqlalchemy import Row

from secateur.spec.jobs import Job
from secateur.spec.service import MODEL_FILE, SPLITS_FILE
from secateur.store import assets, jobs, leases, stored_requests
from secateur.store.backends import Store
from secateur.store.leases import FencedError
from secateur_workers import hub
from secateur_workers.disk import InputCache
from secateur_workers.messages import Check, Continued, Run, Source


class JobInputs:
    def __init__(self, store: Store, job: Row[Any]) -> None:
        self._job, self._store, self._settings = job, store, store.settings
        with store.read() as db:
            self._assets = leases.inputs(db, job)
            continued = stored_requests.load(job.request).continued if job.kind == "job" else ()
            self._earlier = {row.id: row.result for row in jobs.of_any_project(db, continued)}
        if not self._assets:  # they are let go only when the job has ended
            raise FencedError(job.id)

    @property
    def ancestor(self) -> str | None:
        """The uncompressed model that the job's input descends from."""
        model = self._job.request["model"]
        lineage = model and self._assets[model].lineage
        return lineage["ancestor"] if lineage else None

    @property
    def url(self) -> str | None:
        """Where the file of an upload that is to be checked has yet to be fetched from."""
        upload = self._assets.get(self._job.id)
        return upload.options.get("url") if upload and not upload.files else None

    @property
    def hub_access(self) -> hub.HubAccess:
        """Only a model's check downloads from the Hub."""
        options = self._assets[self._job.id].options if self._job.kind == "check" else {}
        return hub.access(options.get("architecture"), self._job.project, self._settings.hub_names)

    def stage(self, cache: InputCache, folder: Path) -> Check | Run:
        def held(asset_id: str) -> Source:
            return self._source(self._assets[asset_id], cache, folder / asset_id)

        def source(asset_id: str | None) -> Source | None:
            return held(asset_id) if asset_id and asset_id in self._assets else None

        if self._job.kind == "check":
            return Check(self._assets[self._job.id].kind, held(self._job.id))
        request, snapshot = stored_requests.load(self._job.request), self._snapshot()
        fields = stored_requests.dump(request)
        return Run(
            job={name: fields[name] for name in Job.model_fields},
            model=source(request.model),
            dataset=source(request.dataset),
            teachers={name: held(name) for name in request.teachers},
            ancestor=source(self.ancestor),
            earlier={
                name: Continued(result, source(result["model"]))
                for name, result in self._earlier.items()
            },
            resume=snapshot and cache.fetch(snapshot["blob"], folder / "resume", keep=False),
            is_child=self._job.parent is not None,
        )

    def _snapshot(self) -> Any:
        """A child starts from its parent's latest, which is replaced now and then."""
        if self._job.parent is None:
            return self._job.snapshot
        with self._store.read() as db:
            parents = jobs.of_any_project(db, [self._job.parent])
        if not (parents and parents[0].snapshot):
            raise FencedError(self._job.id)
        return parents[0].snapshot

    def _source(self, asset: Row[Any], cache: InputCache, folder: Path) -> Source:
        if asset.lineage or (asset.kind == "model" and asset.status == "ready"):
            own = MODEL_FILE if asset.kind == "model" else SPLITS_FILE
            return Source(cache.fetch(asset.files[own], folder / own), {})
        options = {name: value for name, value in asset.options.items() if name != "url"}
        if path := options.pop("path", None):
            # Checked again: this is the disk that is read, and a link may have changed.
            return Source(assets.permitted_path(path, self._settings), options)
        for name, blob in asset.files.items():
            # Under its own name, which the readers' messages quote.
            return Source(cache.fetch(blob, folder / name), options)
        return Source(None, options)
