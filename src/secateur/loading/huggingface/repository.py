"""A model's files: in a folder, in an archive, or on the Hugging Face Hub."""

import json
import re
import tarfile
import time
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from secateur.data.archives import Archive
from secateur.data.tree import is_clutter
from secateur.formats.weights import listing
from secateur.model.limits import MAX_DESCRIPTION_BYTES, check_limit
from secateur.settings import read_settings
from secateur.spec.errors import InvalidDatasetError, InvalidModelError, InvalidRequestError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"

_FILE_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_SEND_FOLDER = "or give the folder that save_pretrained writes"


class Repository(ABC):
    def find(self, name: str) -> Path | None:
        """Where a file lies on this disk. Its name may come from another of the files."""
        if not _FILE_NAME.fullmatch(name):
            raise InvalidModelError(f"it names the file {name!r:.80}, which is not in its folder")
        return self._find(name)

    def json(self, name: str) -> Any:
        """A JSON file's content, or None if there is no such file."""
        if (path := self.find(name)) is None:
            return None
        check_limit(f"bytes in {name}", path.stat().st_size, MAX_DESCRIPTION_BYTES)
        try:
            return json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InvalidModelError(f"{name} is not valid JSON ({error}); copy it again") from None

    def decisive_json(self, name: str) -> Any:
        """As `json`, for a file whose absence changes the model, and so must be certain."""
        return self.json(name)

    @abstractmethod
    def _find(self, name: str) -> Path | None: ...


class FolderRepository(Repository):
    def __init__(self, folder: Path) -> None:
        files = [*folder.glob("*.json"), *folder.glob("*/*.json")]
        self.root = folder / _root(path.relative_to(folder).as_posix() for path in files)

    def _find(self, name: str) -> Path | None:
        return path if (path := self.root / name).is_file() else None


class ArchiveRepository(Repository):
    """Unpacks only the files that are asked for, under names of its own."""

    def __init__(self, archive: Archive, scratch: Path) -> None:
        self.archive, self.scratch, self.root = archive, scratch, _root(archive.names)

    def _find(self, name: str) -> Path | None:
        if (member := str(self.root / name)) not in self.archive.names:
            return None
        file = self.archive.names.index(member)
        if not (path := self.scratch / str(file)).exists():
            path.write_bytes(self.archive.read(file))
        return path


class AdapterRepository(Repository):
    """An adapter's files, over those of its base."""

    def __init__(self, adapter: Repository, base: Repository) -> None:
        self.adapter, self.base = adapter, base
        base.find(CONFIG)  # which settles the commit that the others come from

    def _find(self, name: str) -> Path | None:
        return self.adapter.find(name) or self.base.find(name)


class HubRepository(Repository):
    """Downloads the files that are asked for into the Hub's cache, all from one commit."""

    def __init__(self, name: str) -> None:
        if not _HUB_NAME.fullmatch(name):
            raise InvalidRequestError(
                f"architecture: {name!r} is no name on the Hugging Face Hub; write hf:ORG/NAME or "
                f"hf:ORG/NAME@REVISION, {_SEND_FOLDER}"
            )
        self.name, _, revision = name.partition("@")
        self.revision = revision or None
        self.seconds_left = read_settings().max_download_seconds
        self.bytes_left = int(read_settings().max_download_bytes)
        self.unknown: set[str] = set()
        """Offline, the files of which the cache cannot say whether the Hub has them."""

    def decisive_json(self, name: str) -> Any:
        content = self.json(name)
        if name in self.unknown:
            raise InvalidModelError(
                f"offline, the cache does not say whether it has a {name}, which changes its "
                "outputs; load it once without HF_HUB_OFFLINE, or give the path of a whole copy"
            )
        return content

    def _find(self, name: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        if name != CONFIG:  # by now the revision is a commit, so the cache cannot be stale
            cached = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
        try:
            path = Path(self._in_time(partial(self._download, name)))
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            status = getattr(response, "status_code", None)
            if name != CONFIG and (status == 404 or hub.is_offline_mode()):
                self.unknown.update([name] * (status != 404))
                return None
            raise InvalidModelError(_explain(error, status)) from error
        except errors.HFValidationError as error:
            raise InvalidRequestError(f"architecture: {error}") from None
        if name == CONFIG:
            self.revision = path.parent.name  # the cache keeps files in snapshots/COMMIT/
        return path

    def _download(self, name: str) -> str:
        import huggingface_hub as hub

        fetch = partial(hub.hf_hub_download, self.name, name, revision=self.revision)
        plan: Any = fetch(dry_run=True)
        self.bytes_left -= plan.file_size if plan.will_download else 0
        if self.bytes_left < 0:
            limit = read_settings().max_download_bytes.human_readable()
            raise InvalidModelError(
                f"with {name}, its download would pass {limit}; raise SECATEUR_MAX_DOWNLOAD_BYTES"
            )
        return str(fetch())

    def _in_time(self, download: Callable[[], str]) -> str:
        """The Hub's client limits each read, not the whole, and cannot be interrupted."""
        result: Future[str] = Future()

        def work() -> None:
            try:
                result.set_result(download())
            except Exception as error:
                result.set_exception(error)

        start, thread = time.monotonic(), Thread(target=work, daemon=True)
        thread.start()
        thread.join(self.seconds_left)
        self.seconds_left -= time.monotonic() - start
        if not result.done():
            raise InvalidModelError(
                f"its download took over {read_settings().max_download_seconds:g} seconds; "
                f"try again, raise SECATEUR_MAX_DOWNLOAD_SECONDS, {_SEND_FOLDER}"
            )
        return result.result()


def is_saved_model(path: Path) -> bool:
    """Whether it is a folder, or an archive that has a model's configuration, and no export."""
    try:
        if path.is_dir():
            return not _is_export([child.name for child in path.iterdir()])
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                names = [name.replace("\\", "/") for name in archive.namelist()]
            return bool(_configs(names)) and not _is_export(names)
        return tarfile.is_tarfile(path) and bool(_configs(Archive(path, read_settings()).names))
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, InvalidDatasetError):
        return False  # the readers of single files say what is wrong with it


@contextmanager
def saved(path: Path) -> Iterator[Repository]:
    """Open a folder or an archive."""
    if path.is_dir():
        yield FolderRepository(path)
        return
    try:
        with TemporaryDirectory() as scratch:
            yield ArchiveRepository(Archive(path, read_settings()), Path(scratch))
    except InvalidDatasetError as error:
        raise InvalidModelError(str(error).replace("the dataset", "the archive")) from None


def _is_export(names: list[str]) -> bool:
    """An ONNX file may have a configuration beside it, but then no other weights."""
    endings = {PurePosixPath(name).suffix for name in names if not is_clutter(name)}
    has_weights = ".safetensors" in endings or any("pytorch_model" in name for name in names)
    return ".onnx" in endings and not has_weights


def _configs(names: Iterable[str]) -> list[PurePosixPath]:
    paths = (PurePosixPath(name) for name in names)
    return [
        path
        for path in paths
        if path.name in (CONFIG, ADAPTER_CONFIG) and not is_clutter(str(path))
    ]


def _root(names: Iterable[str]) -> PurePosixPath:
    """The folder of the outermost configuration. Those of checkpoints and pooling lie deeper."""
    folders = {path.parent for path in _configs(names)}
    if not folders:
        raise InvalidModelError(
            f"it is a folder with no {CONFIG}; give the path of one model file, {_SEND_FOLDER}"
        )
    depth = min(len(folder.parts) for folder in folders)
    if len(roots := sorted(folder for folder in folders if len(folder.parts) == depth)) > 1:
        raise InvalidModelError(f"it holds several models ({listing(map(str, roots))}); give one")
    return roots[0]


def _explain(error: Exception, status: int | None) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return f"it is gated; accept its terms on the Hub and set HF_TOKEN, {_SEND_FOLDER}"
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return (
            f"it has no {CONFIG}, so it is no whole model of transformers; send its weights as a "
            "file, or an adapter's folder with its base as the `architecture`"
        )
    if status in (401, 403, 404):
        return (
            "the Hub has no such model or revision, or it is private; check the name, set "
            f"HF_TOKEN, {_SEND_FOLDER}"
        )
    if constants.is_offline_mode():
        return f"it is not in the cache; load it once without HF_HUB_OFFLINE, {_SEND_FOLDER}"
    return f"the Hub cannot be reached; try again, {_SEND_FOLDER}"
