"""What the label cells of tables mean: one class, several tags, or numbers to predict."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from secateur.data.classes import no_label_number, unite
from secateur.data.dataset import Remarks
from secateur.data.samples import Array, Ints, Samples
from secateur.data.tables.numbers import number, readings
from secateur.data.tables.table import NESTED, Table, heading
from secateur.data.tables.tags import as_lists
from secateur.spec.class_names import fold, listed, numbered
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

NO_LABEL = re.compile(r"[-?]|NA|<NA>|(?i:n/a|nan|null)|#N/A|#[A-Z/0]+[!?]")
_STRAY = ".\u200b\u200e\u200f"
_FLAGS = {"false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
_MOST_NUMBERED_CLASSES = 32
_MOST_FLAGS = 2**32  # samples times tags, a byte each

Cells = tuple[str, ...]


class Entry(NamedTuple):
    cells: Cells
    """One for each label column. Empty for a sample that no table labels."""
    split: str
    file: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        return f"{self.file} line {self.line}"


class LabelColumn(NamedTuple):
    rows: Ints
    """For each entry, its place in `values`, or -1 if it has no label."""
    values: Array
    """(M,) places among the classes, or (M, C) flags or numbers."""
    classes: tuple[str, ...] = ()
    task: str | None = None

    def attach(self, samples: Samples, entries: Sequence[int], remarks: Remarks) -> Samples:
        """The samples that have labels, with them; or all, where none has."""
        rows = self.rows[entries]
        if not len(known := np.flatnonzero(rows >= 0)):
            return samples
        noun = "images" if samples.are_images else "texts"
        remarks.skip(f"{noun} with no label", len(rows) - len(known))
        samples, values = samples.take(known), self.values[rows[known]]
        return replace(samples, targets=values) if self.task else replace(samples, labels=values)


def flag(cell: str) -> float | None:
    """0 or 1, however it is spelt."""
    value = _FLAGS.get(cell.casefold(), number(cell))
    return value if value in (0, 1) else None


@dataclass
class LabelReader:
    """Gathers the label cells of a dataset's tables, and then reads them all in one way."""

    options: DatasetOptions
    remarks: Remarks
    entries: list[Entry] = field(default_factory=list)
    titles: list[str] = field(default_factory=list)
    semicolons: bool = False

    def cells_of(self, table: Table, columns: list[int]) -> list[Cells]:
        """Each row's cells in these columns, in the order that the first table had them."""
        if not columns:
            return [()] * len(table.lines)
        own = table.titles_of(columns)
        self.titles = self.titles or own
        self.semicolons |= table.semicolons
        if len(own) > 1 or len(self.titles) > 1:
            if sorted(map(heading, own)) != sorted(map(heading, self.titles)):
                raise InvalidDatasetError(
                    f"{table.name} needs the label columns {listed(self.titles)}; add them"
                )
            columns = [table.headings.index(heading(title)) for title in self.titles]
        elif own[0] in table.classes and not self.options.classes:
            self.options = self.options.model_copy(update={"classes": (*table.classes[own[0]],)})
        return list(zip(*(table.columns[column] for column in columns), strict=True))

    def read(self) -> LabelColumn:
        """Each distinct row of cells is read once."""
        named = {*(self.options.classes or ())}
        # A competition's test split has only blanks, or -1 throughout as GLUE's have.
        shown = {e.split for e in self.entries if {*e.cells} - ({"", "-1"} - named)}
        counts = Counter(e.cells for e in self.entries if e.cells and e.split in shown)
        if marks := {c for row in counts for c in row if NO_LABEL.fullmatch(c)} - named:
            self.remarks.notes.append(
                f"{listed(sorted(marks))} is taken for no label. To keep it, list it in `classes`."
            )
        counts = Counter({row: n for row, n in counts.items() if not {*row} <= marks})
        if len(self.titles) > 1:
            known, labels = self._of_columns({row: row for row in counts if any(row)}, self.titles)
        else:
            known, labels = self._of_column(Counter({row[0]: n for row, n in counts.items()}))
        if labels.values.dtype == bool and (labels.values.sum(1) == 1).all():  # one-hot
            labels = labels._replace(values=labels.values.argmax(1), task=None)
        places = {cells: place for place, cells in enumerate(known)}
        rows = [places.get(e.cells, -1) if e.split in shown else -1 for e in self.entries]
        return labels._replace(rows=np.array(rows, np.int64))

    def _of_column(self, counts: Counter[str]) -> tuple[list[Cells], LabelColumn]:
        given, filled = self.options.classes, [cell for cell in counts if cell]
        if nested := next(filter(NESTED.fullmatch, filled), None):
            raise InvalidDatasetError(
                f"{self._place(nested)} has the label {nested!r:.60}, which is no class, tags or "
                "number; state another `label_column`, or layout='unlabelled'"
            )
        lists = None
        if not {*filled} <= {*(given or ())}:
            lists = as_lists(filled, heading("".join(self.titles)), self.options.decimal)
        if lists is not None:
            return self._of_lists(lists, counts)
        numbers = self._numbers(filled)
        tally = Counter[float]()
        for cell, value in numbers.items():
            tally[value] += counts[cell]
        blank = no_label_number(tally, self.options, self.remarks)
        filled = [cell for cell in filled if blank is None or numbers.get(cell) != blank]
        known: list[Cells] = [(cell,) for cell in filled]
        words = [cell for cell in filled if cell not in numbers]
        many = not given and len(filled) > min(_MOST_NUMBERED_CLASSES, counts.total() // 2)
        if many and 2 * len(words) < len(filled) and any(n % 1 for n in numbers.values()):
            values = [[self._due(cell, numbers)] for cell in filled]
            return known, _labels(values, np.float32, task="regression")
        # As a class, a stray word would renumber the others, and a unit would hide a quantity.
        stray = all(counts[word] == 1 for word in words) and 3 * len(words) <= tally.total()
        units = many and all(re.fullmatch(r"\W*\d[\d.,' ]*\W*", word) for word in words)
        if words and not given and (stray or units):
            self._due(words[0], numbers)
        names = {cell: _class_name(cell, None if words else numbers[cell]) for cell in filled}
        classes, position = _classes(((names[cell], counts[cell]) for cell in filled), given)
        return known, _labels([position[name] for name in names.values()], np.int64, classes)

    def _of_lists(
        self, lists: dict[str, list[str]], counts: Counter[str]
    ) -> tuple[list[Cells], LabelColumn]:
        items = {item for each in lists.values() for item in each}
        width, *other_widths = {len(each) for each in lists.values()}
        values = [number(item) for item in items]
        quantities = None not in values and ({*values} <= {0, 1} or any("." in i for i in items))
        if width > 1 and not other_widths and quantities:  # a flag or a number for each position
            names = self.options.classes or numbered(width)
            if len(names) != width:
                raise InvalidDatasetError(f"each label lists {width} flags; give as many `classes`")
            return self._of_columns({(cell,): each for cell, each in lists.items()}, names)
        repeats = [cell for cell, each in lists.items() if len({*each}) < len(each)]
        if 2 * len(repeats) > len(lists):
            raise InvalidDatasetError(
                f"{self._place(repeats[0])} has the label {repeats[0]!r:.60}, which is no set of "
                "tags; give lists of flags one length, or state layout='unlabelled'"
            )
        lists |= {"": []} if "" in counts else {}
        uses = ((tag, counts[cell]) for cell, each in lists.items() for tag in each)
        classes, position = _classes(uses, self.options.classes)
        if counts.total() * len(classes) > _MOST_FLAGS:
            raise InvalidDatasetError(
                f"{counts.total():,} samples with {len(classes):,} tags pass the limit of "
                f"{_MOST_FLAGS:,} flags; drop the rarest tags"
            )
        flags = np.zeros((len(lists), len(classes)), bool)
        for row, each in zip(flags, lists.values(), strict=True):
            row[[position[tag] for tag in each]] = True
        return [(cell,) for cell in lists], _labels(flags, bool, classes, "multilabel")

    def _of_columns(
        self, rows: Mapping[Cells, Sequence[str]], names: Sequence[str]
    ) -> tuple[list[Cells], LabelColumn]:
        cells = {cell for row in rows.values() for cell in row}
        flags = {cell: flag(cell or "0") for cell in cells}
        minus = {cell for cell in cells if number(cell) == -1}
        if any(flags[cell] is None for cell in cells - minus):
            numbers = self._numbers(cells)
            values = [[self._due(c, numbers, key) for c in row] for key, row in rows.items()]
            return [*rows], _labels(values, np.float32, task="regression")
        if minus and 0 in flags.values():  # with no 0, as in CelebA, -1 means "no"
            rows = {key: row for key, row in rows.items() if not {*row} <= minus}
            if partly := next((key for key, row in rows.items() if minus & {*row}), None):
                raise InvalidDatasetError(
                    f"{self._place(partly[0], partly)} has -1 among its flags; write 0 or 1, or -1 "
                    "in every column for no label"
                )
            self.remarks.notes.append("A row of -1 is taken for no label.")
        marked = [[bool(flags[cell]) for cell in row] for row in rows.values()]
        return [*rows], _labels(marked, bool, (*names,), "multilabel") if rows else _labels([], int)

    def _numbers(self, cells: Iterable[str]) -> dict[str, float]:
        """The cells that are numbers. The column's other cells decide what `1.250` means."""
        found = {cell: each for cell in cells if (each := readings(cell))}
        marks = {mark for each in found.values() if len(each) == 1 for mark in each}
        doubtful = [cell for cell, each in found.items() if len({*each.values()}) > 1]
        # Programs write three decimals either in every cell or with no last 0, and with a point.
        uneven = any(map(str.isdecimal, found)) and any(cell[-1] == "0" for cell in doubtful)
        if not (marks or self.semicolons or uneven or any("," in cell for cell in doubtful)):
            marks = {"."}
        if doubtful and len(marks) != 1 and not self.options.decimal:
            point, comma = found[doubtful[0]].values()
            raise InvalidDatasetError(
                f"{self._place(doubtful[0])} has {doubtful[0]!r}, which is {point:g} with "
                f"decimal='.' and {comma:g} with decimal=','; state which"
            )
        mark: str = self.options.decimal or min(marks or ".")
        return {cell: each.get(mark, max(each.values())) for cell, each in found.items()}

    def _due(self, cell: str, numbers: Mapping[str, float], row: Cells = ()) -> float:
        if cell not in numbers or abs(numbers[cell]) > float(np.finfo(np.float32).max):
            raise InvalidDatasetError(
                f"{self._place(cell, row)} has {cell!r:.60} where a number is due; write it like "
                "1234.5, with no unit or currency, or list the `classes`"
            )
        return numbers[cell]

    def _place(self, cell: str, row: Cells = ()) -> str:
        found = (e for e in self.entries if (e.cells == row if row else cell in e.cells))
        return next((entry.place for entry in found), "a label")


def _labels(
    values: Collection[object], dtype: type, classes: Cells = (), task: str | None = None
) -> LabelColumn:
    return LabelColumn(np.empty(0, np.int64), np.asarray(values, dtype), classes, task)


def _class_name(cell: str, value: float | None) -> str:
    """A spreadsheet writes the class 3 as 3.0, 03 or 3,00."""
    if value is not None and abs(value) < 2**53 and (value.is_integer() or "," in cell):
        return str(int(value) if value.is_integer() else value)
    return " ".join(cell.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())


def _classes(
    uses: Iterable[tuple[str, int]], given: Sequence[str] | None
) -> tuple[Cells, dict[str, int]]:
    """Names that differ in case or a last stop take the commonest form. Letters stay apart."""
    counts, usual = Counter[str](), dict[str, str]()
    for name, count in uses:
        counts[name] += count
    spelling = {
        name: usual.setdefault(fold(name.strip(_STRAY) or name) if len(name) > 1 else name, name)
        for name, _ in counts.most_common()
    }
    classes, position = unite([{*spelling.values()}], given) if counts else ((), {})
    return classes, {name: position[same] for name, same in spelling.items()}
