"""An inventory of a dataset's files, which every layout's reader starts from."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from secateur.data import images
from secateur.data.cache import RowCache
from secateur.data.classes import unite
from secateur.data.dataset import Contents, Remarks
from secateur.data.encoding import decode_text
from secateur.data.partition import ORDER
from secateur.data.samples import Files, Samples
from secateur.data.threads import read_ahead
from secateur.data.tree import Tree, is_clutter
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

MAX_UNREADABLE = 0.01
_WORTH_A_THREAD = 2**15  # Bytes. Smaller files spend their time in Python.
_SHAPE = struct.Struct("<3I")

Shape = tuple[int, int, int]


class Survey:
    """Sorts files into images and others, and keeps account of those that are left out."""

    def __init__(self, tree: Tree, options: DatasetOptions, remarks: Remarks) -> None:
        self.tree, self.options, self.remarks = tree, options, remarks
        self.images: dict[str, int] = {}
        self.others: dict[str, int] = {}
        for file, name in enumerate(tree.names):
            if is_clutter(name):
                remarks.skip("hidden or system files")
            else:
                files = self.images if name.lower().endswith(images.SUFFIXES) else self.others
                files[name] = file
        self._unread = set(self.others.values())
        self._shapes: dict[Shape, Shape] = {}

    def read(self, name: str) -> bytes:
        """Read a file that is not an image, which then does not count as skipped."""
        self.use(name)
        return self.tree.read(self.others[name])

    def read_text(self, name: str) -> str:
        """A file's text. It still counts as skipped until it is used."""
        data = self.tree.read(self.others[name])
        return decode_text(name, data, self.options.encoding, self.remarks)

    def use(self, name: str) -> None:
        self._unread.discard(self.others[name])

    def close(self) -> None:
        self.remarks.skip("other files", len(self._unread))

    def measure(self, files: Sequence[int]) -> dict[int, Shape]:
        """The shape of each image that can be read. A few that cannot are named and skipped."""
        limit = self.tree.settings.max_image_pixels
        cache = RowCache(self.tree, f"shapes up to {limit}", _SHAPE.size)

        def attempt(file: int) -> bytes | str:
            try:
                return cache.get(file, lambda: _SHAPE.pack(*images.probe(self.tree, file)))
            except InvalidDatasetError as error:
                return str(error)

        shapes: dict[int, Shape] = {}
        for file, row in zip(files, read_ahead(attempt, files, self._workers(files)), strict=True):
            if isinstance(row, str):
                self._note_unreadable(row, len(files))
            else:
                shape = _SHAPE.unpack(row)
                shapes[file] = self._shapes.setdefault(shape, shape)
        return shapes

    def _workers(self, files: Sequence[int]) -> int:
        large = any(self.tree.size(file) > _WORTH_A_THREAD for file in files[:8])
        return self.tree.settings.loader_workers if large else 0

    def _note_unreadable(self, problem: str, total: int) -> None:
        unreadable = self.remarks.unreadable
        unreadable.append(problem)
        self.remarks.skip("unreadable images", 1)
        if len(unreadable) > MAX_UNREADABLE * total:
            raise InvalidDatasetError(
                f"more than {MAX_UNREADABLE:.0%} of the {total:,} images are unreadable; "
                f"repair or remove them. {'. '.join(unreadable[:5])}"
            )

    def files(self, files: Sequence[int], shapes: Mapping[int, Shape]) -> Files:
        inputs = np.array(files, dtype=np.int64)
        return Files(tree=self.tree, inputs=inputs, shape=_common(shapes[file] for file in files))

    def classified(
        self, splits: Mapping[str, Mapping[int, str | None]], order: Sequence[str] | None = None
    ) -> Contents:
        """Contents from each split's images and their class names, or None for no label."""
        shapes = self.measure([file for split in splits.values() for file in split])
        readable = {
            split: {file: name for file, name in sorted(splits[split].items()) if file in shapes}
            for split in ORDER
            if split in splits
        }
        names = [{name for name in split.values() if name} for split in readable.values()]
        classes, position = unite(names, self.options.classes or order) if any(names) else ((), {})
        found: dict[str, Samples] = {}
        for split, members in readable.items():
            labels = {file: position[name] for file, name in members.items() if name}
            samples = self.files(list(labels or members), shapes)
            if labels:
                self.remarks.skip("images with no label", len(members) - len(labels))
                samples = replace(samples, labels=np.array(list(labels.values())))
            found[split] = samples
        return Contents(found, classes)


def _common(shapes: Iterable[Shape]) -> Shape | None:
    """The shape that all images share, or None. A mix of grey and RGB counts as RGB."""
    distinct = set(shapes)
    return max(distinct) if len({shape[1:] for shape in distinct}) == 1 else None
