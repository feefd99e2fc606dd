"""Reading wrappers and splits out of the paths of images."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from secateur.data.classes import listed
from secateur.data.splits import split_named, split_within
from secateur.data.survey import Survey

Folders = dict[int, tuple[str, ...]]
"""For each file, the folders that lead to it."""


def folders_of(files: Mapping[str, int]) -> Folders:
    shared: dict[str, tuple[str, ...]] = {}
    folders = {}
    for name, file in files.items():
        parent = name.rpartition("/")[0]
        folders[file] = shared.setdefault(parent, tuple(parent.split("/")) if parent else ())
    return folders


def by_split(folders: Folders, survey: Survey) -> dict[str, Folders]:
    """Each split's files, less wrappers and the split's own folder. With no splits, all `train`."""
    folders, wrapper = _unwrap(folders, survey)
    for depth in (0, 1):  # train/cat, or cat/train
        names = {path[depth] for path in folders.values() if len(path) > depth}
        roles = _roles(names)
        if roles and (depth == 0 or len(roles) == len(names)):
            return _divide(folders, depth, roles, survey)
    return {wrapper or "train": folders}


def _unwrap(folders: Folders, survey: Survey) -> tuple[Folders, str | None]:
    """Drop the folders that hold everything, and say which split they name, if any."""
    split = None
    while len(tops := {path[0] for path in folders.values() if path}) == 1:
        inside = {file: path[1:] for file, path in folders.items() if path}
        if 2 * len(inside) <= len(folders):
            break
        survey.skip("images outside the dataset's folders", len(folders) - len(inside))
        folders, split = inside, split_named(tops.pop()) or split
    return folders, split


def _roles(names: Collection[str]) -> dict[str, str]:
    """Which sibling folders are splits. One `train` among `bus` and `car` is a class."""
    for reading in (split_named, split_within):
        roles = {name: role for name in names if (role := reading(name))}
        if len(set(roles.values())) > 1 and 2 * len(roles) >= len(names):
            return roles
    return {}


def _divide(
    folders: Folders, depth: int, roles: Mapping[str, str], survey: Survey
) -> dict[str, Folders]:
    splits: dict[str, Folders] = defaultdict(dict)
    strays = set()
    for file, path in folders.items():
        if len(path) > depth and path[depth] in roles:
            rest = path[:depth] + path[depth + 1 :]
            # Unpacking train.zip into train/ repeats the name.
            repeated = len(rest) > 1 and rest[0] == path[depth]
            splits[roles[path[depth]]][file] = rest[repeated:]
        else:
            survey.skip("images outside the dataset's folders", 1)
            strays.update(path[depth : depth + 1])
    if strays:
        survey.remarks.notes.append(f"Left out, as they name no split: {listed(sorted(strays))}.")
    return dict(splits)
