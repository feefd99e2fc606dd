"""Finding the splits in image paths, below any wrapper folders that hold the whole dataset."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from posixpath import commonpath

from secateur.data.dataset import Remarks
from secateur.data.partition import split_named, split_within
from secateur.spec.class_names import listed

Folders = dict[int, tuple[str, ...]]
"""For each file, the folders that lead to it."""


def folders_of(files: Mapping[str, int]) -> Folders:
    shared: dict[str, tuple[str, ...]] = {}
    folders = {}
    for name, file in files.items():
        parent = name.rpartition("/")[0]
        folders[file] = shared.setdefault(parent, tuple(parent.split("/")) if parent else ())
    return folders


def unwrapped(files: Mapping[str, int]) -> dict[str, int]:
    """The files by their paths below the deepest folder that holds them all."""
    common = commonpath([name.rpartition("/")[0] for name in files] or [""])
    return {name.removeprefix(f"{common}/"): file for name, file in files.items()}


def by_split(folders: Folders, remarks: Remarks) -> dict[str, Folders]:
    """Group files by split, dropping wrapper and split folders. With no splits, all are `train`."""
    folders, wrapper = _unwrap(folders, remarks)
    if roles := _roles({path[0] for path in folders.values() if path}) or _lone_split(folders):
        return _divide(folders, 0, roles, remarks)
    # The splits may also stand inside the classes: cat/train.
    seconds = {path[1] if len(path) > 1 else "" for path in folders.values()}
    if len(roles := _roles(seconds)) == len(seconds):
        return _divide(folders, 1, roles, remarks)
    return {wrapper or "train": folders}


def _unwrap(folders: Folders, remarks: Remarks) -> tuple[Folders, str | None]:
    """Drop the folders that hold everything, and say which split they name, if any."""
    split = None
    while len(tops := {path[0] for path in folders.values() if path}) == 1:
        inside = {file: path[1:] for file, path in folders.items() if path}
        if len(inside) < 0.75 * len(folders):  # More than a stray preview lies beside it.
            break
        remarks.skip("images outside the dataset's folders", len(folders) - len(inside))
        folders, split = inside, split_named(tops.pop()) or split
    return folders, split


def _roles(names: Collection[str]) -> dict[str, str]:
    """Map sibling folders to the splits they name. A `train` among `bus` and `car` is a class."""
    for reading in (split_named, split_within):
        roles = {name: role for name in names if (role := reading(name))}
        if len(set(roles.values())) > 1 and 2 * len(roles) >= len(names):
            return roles
    return {}


def _lone_split(folders: Folders) -> dict[str, str]:
    """Find a sole split folder: one that holds most of the images, all in class folders."""
    for name in {path[0] for path in folders.values() if path}:
        if role := split_named(name):
            inside = [path for path in folders.values() if path[:1] == (name,)]
            if 2 * len(inside) > len(folders) and all(len(path) > 1 for path in inside):
                return {name: role}
    return {}


def _divide(
    folders: Folders, depth: int, roles: Mapping[str, str], remarks: Remarks
) -> dict[str, Folders]:
    splits: dict[str, Folders] = defaultdict(dict)
    strays: set[str] = set()
    for file, path in folders.items():
        if len(path) > depth and path[depth] in roles:
            rest = path[:depth] + path[depth + 1 :]
            # Unpacking train.zip into train/ repeats the name.
            repeated = len(rest) > 1 and rest[0] == path[depth]
            splits[roles[path[depth]]][file] = rest[repeated:]
        else:
            remarks.skip("images outside the dataset's folders", 1)
            strays.update(path[depth : depth + 1])
    if strays:
        remarks.notes.append(f"Left out, as they name no split: {listed(sorted(strays))}.")
    return dict(splits)
