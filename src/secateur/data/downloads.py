"""Public datasets by name."""

import hashlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import httpx

from secateur.settings import Settings
from secateur.spec.datasets import Source
from secateur.spec.errors import InvalidDatasetError

_TIMEOUT = 30
_AS_STORED = {"Accept-Encoding": "identity"}


class Download(NamedTuple):
    url: str
    md5: str


def catalogue(source: Source) -> list[Download]:
    """A dataset's URLs and checksums, taken from torchvision where it has them."""
    from torchvision import datasets  # Slow to import.

    match source:
        case "mnist" | "fashion_mnist":
            idx = datasets.MNIST if source == "mnist" else datasets.FashionMNIST
            return [Download(idx.mirrors[0] + name, md5) for name, md5 in idx.resources]
        case "cifar10" | "cifar100":
            cifar = datasets.CIFAR10 if source == "cifar10" else datasets.CIFAR100
            return [Download(cifar.url, cifar.tgz_md5)]
        case "svhn":
            entries = (datasets.SVHN.split_list[split] for split in ("train", "test"))
            return [Download(url, md5) for url, _, md5 in entries]
        case "tiny_imagenet":
            url = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
            return [Download(url, "90528d7ca1a48142e341f4ef8d21d0de")]


def download(source: Source, settings: Settings) -> Path:
    """The folder of a dataset's original files, after fetching any that are missing or wrong."""
    folder = settings.cache_root / "datasets" / source
    for url, md5 in catalogue(source):
        path = folder / url.rpartition("/")[2]
        if settings.dataset_mirror:
            url = f"{settings.dataset_mirror.rstrip('/')}/{source}/{path.name}"
        try:
            if not path.is_file() or _md5(path) != md5:
                _fetch(url, md5, path, settings)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            reason = str(error).partition("\n")[0] or type(error).__name__
            raise InvalidDatasetError(
                f"{url} could not be downloaded ({reason}); "
                "try again, or fetch the original files yourself and give those as the dataset"
            ) from None
    return folder


def _fetch(url: str, md5: str, path: Path, settings: Settings) -> None:
    """Download a file. Unlike torchvision's downloader, this times out and is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent.parent) as scratch:
        partial = Path(scratch, path.name)
        with (
            httpx.stream(
                "GET", url, headers=_AS_STORED, timeout=_TIMEOUT, follow_redirects=True
            ) as response,
            partial.open("wb") as file,
        ):
            for chunk in response.raise_for_status().iter_raw():
                file.write(chunk)
                if file.tell() > settings.max_file_bytes:
                    raise OSError("it is larger than SECATEUR_MAX_FILE_BYTES")
        if _md5(partial) != md5:
            raise OSError("its checksum is wrong")
        partial.replace(path)


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
