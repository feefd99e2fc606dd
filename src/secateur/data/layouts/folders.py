"""The class-folder layout (as in torchvision's ImageFolder), and images with no labels."""

from secateur.data.dataset import Contents
from secateur.data.layouts.paths import Folders, by_split, folders_of
from secateur.data.survey import Survey

# The only folder of a split is a class if it is called `cat`, but not if it is called one of these.
_NEUTRAL = {"images", "image", "imgs", "img", "data", "unknown", "unlabeled", "unlabelled"}


def read_folders(survey: Survey) -> Contents | None:
    splits = by_split(folders_of(survey.images), survey.remarks)
    names = {split: class_names(folders) for split, folders in splits.items()}
    return survey.classified(names) if survey.images else None


def read_unlabelled(survey: Survey) -> Contents | None:
    splits = by_split(folders_of(survey.images), survey.remarks)
    names = {split: dict.fromkeys(folders) for split, folders in splits.items()}
    return survey.classified(names) if survey.images else None


def class_names(folders: Folders) -> dict[int, str | None]:
    """Each image's class: its top folder. If most images are in no folder, none has a class."""
    tops = {path[0].lower() for path in folders.values() if path}
    if len(tops) == 1 and tops <= _NEUTRAL:
        folders = {file: path[1:] for file, path in folders.items()}
    if 2 * sum(bool(path) for path in folders.values()) < len(folders):
        return dict.fromkeys(folders)
    return {file: path[0] if path else None for file, path in folders.items()}
