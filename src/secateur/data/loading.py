"""Opening a dataset: finding its layout, and making sure that there is a split to score."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from secateur.data.archives import Archive
from secateur.data.dataset import Contents, Dataset, Remarks
from secateur.data.downloads import download
from secateur.data.layouts import (
    arrays,
    coco,
    folders,
    image_tables,
    loaders,
    masks,
    originals,
    pairs,
    retrieval,
    tagged,
    texts,
    voc,
    yolo,
)
from secateur.data.partition import ensure_report_split
from secateur.data.summary import summarize
from secateur.data.survey import Survey
from secateur.data.tables.files import has_suffix
from secateur.data.tables.parquet import with_embedded_images
from secateur.data.tree import Folder, LoneFile, Tree, is_clutter
from secateur.settings import Settings, read_settings
from secateur.spec.class_names import listed
from secateur.spec.datasets import TEXT_LAYOUTS, DatasetOptions, Layout
from secateur.spec.errors import InvalidDatasetError, InvalidRequestError

# From the most particular to the most general. A reader gives None for files that are not its own.
_READERS: list[tuple[Layout, Callable[[Survey], Contents | None]]] = [
    ("arrays", arrays.read_arrays),
    ("idx", originals.read_idx),
    ("cifar", originals.read_cifar),
    ("svhn", originals.read_svhn),
    ("tiny_imagenet", originals.read_tiny_imagenet),
    ("cityscapes", masks.read_cityscapes),
    ("pairs", pairs.read_pairs),
    ("masks", masks.read_masks),
    ("beir", retrieval.read_beir),
    ("conll", tagged.read_conll),
    ("csv", image_tables.read_image_tables),
    ("coco", coco.read_coco),
    ("yolo", yolo.read_yolo),
    ("voc", voc.read_voc),
    ("csv", image_tables.read_json_tables),
    ("folders", folders.read_folders),
    ("unlabelled", folders.read_unlabelled),
    ("text", texts.read_texts),
]
_PACKED = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def load_dataset(
    path: str
    | os.PathLike[str]
    | Mapping[str, Any]
    | list[Any]
    | TorchDataset[Any]
    | DataLoader[Any]
    | None = None,
    **options: Any,
) -> Dataset:
    """Open a folder, a zip, a tar, a table or an .npz; or download a `source`.

    In place of a path it takes a dict of arrays, or torch datasets or loaders, alone or by split.
    The options are the fields of `secateur.spec.datasets.DatasetOptions`.
    """
    wanted, settings, remarks = DatasetOptions.parse(options), read_settings(), Remarks()
    wanted.check_source(has_file=path is not None)
    if retrieval.is_collection(path):
        layout, contents = "beir", retrieval.from_dicts(path, wanted, remarks)
    elif texts.are_texts(path):
        layout, contents = "text", texts.from_texts(path, wanted, settings, remarks)
    elif loaders.are_loaders(path):
        layout, contents = "torch", loaders.from_loaders(path, wanted, settings)
    elif isinstance(path, Mapping):
        layout, contents = "arrays", arrays.from_arrays(path, wanted, remarks)
    elif not isinstance(path, str | os.PathLike | None):
        raise InvalidRequestError(
            f"a dataset is a path, a torch Dataset or DataLoader, or arrays as "
            f" {{'x': inputs, 'y': labels}}; "
            f"got a {type(path).__name__}"
        )
    else:
        place = download(wanted.source, settings) if wanted.source else Path(path or "")
        tree = with_embedded_images(_open(place, settings))
        layout, contents = _read(Survey(tree, wanted, remarks))
    if contents.legend is None and wanted.mask_values:
        remarks.notes.append("No masks were found, so `mask_values` has no effect.")
    ensure_report_split(contents, wanted, remarks)
    summary = summarize(contents, layout, remarks)
    return Dataset(contents.splits, summary, contents.legend, wanted.balanced)


def _open(path: Path, settings: Settings) -> Tree:
    path = path.expanduser()
    try:
        if path.is_file() and (has_suffix(path.name) or has_suffix(path.name, tagged.SUFFIXES)):
            return LoneFile(path, settings)
        if not path.is_dir():
            return Archive(path, settings)
        folder = Folder(path, settings)
        match [name for name in folder.names if not is_clutter(name)]:
            case [only] if only.lower().endswith(_PACKED):  # As a download leaves it.
                return Archive(path / only, settings)
        return folder
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        raise InvalidDatasetError(f"the dataset cannot be opened ({reason})") from None


def _read(survey: Survey) -> tuple[str, Contents]:
    stated = survey.options.layout
    for layout, reader in _READERS:
        # One table of judgements is read as any table of texts is.
        also = ("unlabelled",) * (layout in TEXT_LAYOUTS) + ("retrieval",) * (
            layout in ("beir", "text")
        )
        fits = stated in (None, layout, *also)
        if fits and (contents := reader(survey)):
            survey.close()
            return layout, contents
    names = [*survey.images, *survey.others]
    found = f"it holds {listed(names, 3)}" if names else "it is empty"
    if stated:
        raise InvalidDatasetError(
            f"the dataset is not in the layout {stated!r} ({found}); leave `layout` out"
        )
    if any(name.lower().endswith(_PACKED) for name in names):
        raise InvalidDatasetError(f"the dataset holds only archives ({found}); unpack those first")
    raise InvalidDatasetError(
        f"the dataset has no images or arrays, nor texts ({found}); put images in a folder "
        "for each class"
    )
