"""Finding the image that a label's file name or path means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from posixpath import commonpath

from secateur.data.images import SUFFIXES
from secateur.data.partition import split_within
from secateur.data.tables.numbers import number
from secateur.spec.errors import InvalidDatasetError

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f"))
_USUAL_FOLDERS = "jpegimages", "images"


class ImageIndex:
    """Images by every ending of their paths, with and without the extension."""

    def __init__(self, images: Mapping[str, int]) -> None:
        self._parts = {file: _parts(name) for name, file in images.items()}
        self._tails: dict[str | float | None, set[int]] = {}
        self._within: dict[str, set[int]] = defaultdict(set)
        for file, parts in self._parts.items():
            alone, tails = {file}, _tails(parts)  # most names are one image's, and share this set
            # A spreadsheet turns the name 007 into 7, or 7.0.
            for key in {*tails, *map(_stem, tails), _whole(_stem(parts[-1]))} - {None}:
                if (others := self._tails.setdefault(key, alone)) is not alone:
                    self._tails[key] = others = others if len(others) > 1 else {*others}
                    others.add(file)
            for word in _words(parts[:-1]):
                self._within[word].add(file)
        wrapper = commonpath([name.rpartition("/")[0] for name in images] or [""])
        self._wrappers = len(_parts(wrapper))

    def named(self, cell: str) -> set[int]:
        """The images that a table's cell fits."""
        tails = _tails(_parts(cell))
        if found := self._tails.get("".join(tails[:1])) or self._tails.get(_whole(cell)):
            return found
        # A path from another machine. Only folders above the dataset's own may be dropped, or a
        # missing cat/1.png would find dog/1.png.
        for tail in tails[1:]:
            depth = self._wrappers + tail.count("/") + 1
            if found := self._tails.get(tail):
                return found if len(self._parts[next(iter(found))]) <= depth else set()
        return set()

    def nearest(self, files: set[int], name: str, label_file: str) -> int:
        """Of namesakes, the one that shares the rarest folders, or the split, with its label."""
        near = [self._within.get(word, set()) for word in _words(_parts(_stem(label_file)))]
        for within in (*sorted(near, key=len), *map(self._within.get, _USUAL_FOLDERS)):
            files = (files & within or files) if within and len(files) > 1 else files
        if len(files) > 1:
            first, second, *_ = ("/".join(self._parts[file]) for file in sorted(files))
            raise InvalidDatasetError(
                f"{name!r} in {label_file} fits several images ({first}, {second}); give its "
                "full path"
            )
        return next(iter(files))

    def resolve(
        self, names: Sequence[tuple[str, str]], *, by_folder: bool = True
    ) -> list[int | None]:
        """The image for each name and its label file, whatever its extension and first folders.

        An image goes to the name that fits it best, so the labels of a missing image never move
        to a namesake. With `by_folder`, if some names match in their folders, all must.
        """
        fits = [self._fit(name, label_file) for name, label_file in names]
        best: dict[int | None, tuple[int, ...]] = {}
        for file, fit in fits:
            best[file] = max(best.get(file, fit), fit)
        exact = by_folder and any(fit[0] > 1 for _, fit in fits)
        found, owners = list[int | None](), dict[int, str]()
        for (file, fit), (name, label_file) in zip(fits, names, strict=True):
            if file is None or fit < best[file] or (exact and fit[0] == 1 < len(_parts(name))):
                file = None
            elif _parts(owner := owners.setdefault(file, name)) != _parts(name):
                raise InvalidDatasetError(
                    f"{name!r} in {label_file} fits the same image as {owner!r}; keep the images "
                    "in the folders that their labels name"
                )
            found.append(file)
        return found

    def _fit(self, name: str, label_file: str) -> tuple[int | None, tuple[int, ...]]:
        """An image, and how well it fits: by its path, its extension, and its label's folders."""
        for tail in _tails(_parts(name)):
            bare = _stem(tail) if tail.endswith(SUFFIXES) else tail
            if files := self._tails.get(tail) or self._tails.get(bare):
                file = self.nearest(files, name, label_file)
                shared = _words(self._parts[file][:-1]) & _words(_parts(_stem(label_file)))
                return file, (tail.count("/") + 1, tail in self._tails, len(shared))
        return None, (0,)


def _parts(path: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", path).casefold().translate(_INVISIBLE).strip()
    return [part for part in re.split(r"[\\/]", plain) if part not in ("", ".")]


def _tails(parts: list[str]) -> list[str]:
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _stem(path: str) -> str:
    return re.sub(r"\.\w+$", "", path)


def _words(folders: Iterable[str]) -> set[str]:
    return {word for folder in folders for word in (folder, split_within(folder)) if word}


def _whole(cell: str) -> float | None:
    value = number(cell)
    return value if value is not None and value.is_integer() and 0 <= value < 2**53 else None
