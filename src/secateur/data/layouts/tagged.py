"""Tagged words: CoNLL's files, and tables with a list of words and a list of tags in each row."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from secateur.data.dataset import Contents, Remarks
from secateur.data.partition import split_named, split_of_table
from secateur.data.survey import Survey
from secateur.data.tables import columns
from secateur.data.tables.literals import listed_in
from secateur.data.tables.table import Row, Table, heading
from secateur.data.tagging import Sentences
from secateur.data.texts import objects
from secateur.data.tree import check_table_size
from secateur.spec.class_names import are_numbers, listed, numbered
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError
from secateur.spec.tags import OUTSIDE, PREFIXED

SUFFIXES = ".conll", ".iob", ".iob2", ".bio", ".bmes", ".train", ".testa", ".testb"
_MAYBE = ".txt", ".tsv"
_SPLITS = {"testa": "val", "testb": "test"}  # CoNLL-2003's own names
_MOST_TRIED = 8  # files that may be notes, before a folder of texts is left to its own reader
_SAMPLE = 1000  # lines or rows that a column's kind is told by

_WORDS = re.compile(r"tokens?|words?")
_TEXT = re.compile(r"text|sentence")
_TAGS = re.compile(r"(ner|iob|bio)( tags?| labels?)?"), re.compile(r"tags?|labels?")
_SENTENCE = re.compile(r"sent(ence)?( id| idx| index| no| number)?")
HEADINGS = _WORDS, *_TAGS, _SENTENCE


class Sentence(NamedTuple):
    split: str
    words: list[str]
    tags: list[str] | None


def read_conll(survey: Survey) -> Contents | None:
    """A word on each line with its tags, and an empty line after each sentence."""
    options, found = survey.options, dict[str, list[Sentence]]()
    if survey.images and not options.layout:
        return None
    own = [name for name in survey.others if name.lower().endswith(SUFFIXES)]
    names = own or [name for name in survey.others if name.lower().endswith(_MAYBE)]
    for tried, name in enumerate(names):
        file, sure = survey.others[name], bool(own) or options.layout == "conll"
        readable = survey.tree.size(file) <= survey.tree.settings.max_table_bytes
        if sure or (readable and _looks_tagged(survey.tree.read(file))):
            check_table_size(name, survey.tree.size(file), survey.tree.settings)
            found[name] = [*_sentences(name, survey.read_text(name), options, survey.remarks)]
        elif split_of_table(name) or (tried > _MOST_TRIED and not found):
            return None
    for name in (by_name := [name for name in found if _split_of(name)]) or found:
        survey.use(name)
    if by_name and (others := sorted(found.keys() - {*by_name})):
        survey.remarks.notes.append(f"Left out, as they name no split: {listed(others)}.")
    sentences = [sentence for name in by_name or found for sentence in found[name]]
    return _contents(sentences, (), options, survey.remarks) if sentences else None


def from_tables(
    tables: Sequence[Table], options: DatasetOptions, remarks: Remarks
) -> Contents | None:
    """A sentence on each row, or a word on each row beside its sentence's number."""
    found, declared = list[Sentence](), tuple[str, ...]()
    for table in tables:
        if (chosen := _columns_of(table, options)) is None:
            return None
        words, tags = chosen
        found += _table_sentences(table, words, tags)
        if tags is not None:
            declared = declared or tuple(table.classes.get(table.titles[tags], ()))
    return _contents(found, declared, options, remarks)


def _split_of(name: str) -> str | None:
    ending = name.lower().rpartition(".")[2]
    return _SPLITS.get(ending) or split_named(ending) or split_of_table(name)


def _are_tags(cells: Sequence[str]) -> bool:
    """Whether they are mostly in IOB or one of its kin."""
    prefixed = sum(bool(PREFIXED.fullmatch(cell)) for cell in cells)
    outside = sum(cell in OUTSIDE for cell in cells)  # classes such as e-mail and e-book have no O
    return min(prefixed, outside) > 0 and prefixed + outside > 0.9 * len(cells)


def _looks_tagged(data: bytes) -> bool:
    """Tags are ASCII, so this needs no encoding: what is not is dropped, as UTF-16's zeros are."""
    lines = data[: 40 * _SAMPLE].replace(b"\0", b"").decode("ascii", "replace").splitlines()
    rows = [row for line in lines if len(row := line.split()) > 1 and row[0] != "#"]
    usual = Counter(map(len, rows)).most_common(1)
    even = (
        bool(usual)
        and usual[0][1] > 0.9 * len(rows)
        and 2 * len(rows) > len([*filter(None, lines)])
    )
    return even and any(_are_tags([row[end] for row in rows]) for end in (0, -1))


def _sentences(
    name: str, text: str, options: DatasetOptions, remarks: Remarks
) -> Iterator[Sentence]:
    rows, width = _rows(text, remarks)
    if not (filled := [row for row in rows if row.cells]):
        return
    if odd := next((row for row in filled if len(row.cells) != width), None):
        raise InvalidDatasetError(
            f"{name} line {odd.line} has {len(odd.cells)} column(s), and most have {width}; give "
            "each line a word and its tags, and end each sentence with an empty line"
        )
    word, tag = _conll_columns(
        name, [*zip(*(r.cells for r in filled), strict=True)], options, remarks
    )
    if tag is not None and any(each.fullmatch(filled[0].cells[tag].lower()) for each in _TAGS):
        rows.remove(filled[0])  # a header
    for has_words, group in groupby(rows, lambda row: bool(row.cells)):
        if has_words:
            cells = [*zip(*(row.cells for row in group), strict=True)]
            tags = None if tag is None else [*cells[tag]]
            yield Sentence(_split_of(name) or "train", [*cells[word]], tags)


def _rows(text: str, remarks: Remarks) -> tuple[list[Row], int]:
    """The lines of words, with a row of no cells between sentences; and their usual width."""
    lines = re.split(r"\r\n?|\n", text.replace("\ufeff", "").rstrip("\x1a"))
    tabs = 2 * sum("\t" in line.strip() for line in lines) > sum(bool(x.strip()) for x in lines)
    rows = [Row(n, _cells(line, tabs)) for n, line in enumerate(lines, 1)]
    plain = [cells for _, cells in rows if cells and cells[0][0] != "#"]
    widths, ends = Counter(map(len, plain)), {cells[-1] for cells in plain}
    width, kept = max(widths, key=widths.__getitem__, default=0), []
    for line, cells in rows:
        tagged = bool(cells) and (cells[-1] in OUTSIDE or bool(PREFIXED.fullmatch(cells[-1])))
        if not cells or cells[0].startswith("-DOCSTART-"):
            kept.append(Row(line, []))
        elif tagged and len(cells) == width - 1 and lines[line - 1][0] in " \t":
            remarks.skip("tags of no word")
        # A line that starts with # is a comment, unless it is such a word with its tags.
        elif cells[0][0] != "#" or (len(cells) == width and (tagged or cells[-1] in ends)):
            kept.append(Row(line, cells))
    return kept, width


def _cells(line: str, tabs: bool) -> list[str]:
    """Only tabs and plain spaces divide them, since a word may be any other space."""
    divided = line.split("\t") if tabs and "\t" in line.strip() else re.split(r"[ \t]", line)
    return [cell for each in divided if (cell := each.strip(" \t"))] if line.strip() else []


def _conll_columns(
    name: str, cells: list[tuple[str, ...]], options: DatasetOptions, remarks: Remarks
) -> tuple[int, int | None]:
    """Of the words and of the tags. CoNLL-2003 has chunks in IOB too, before its entities."""
    table = Table(name, [], [[*each] for each in cells], ())
    tagged = [n for n, each in enumerate(cells) if _are_tags(each)]
    stated = columns.named_columns(table, columns.stated_labels(options))
    if not (stated or tagged) and len(cells) > 2 and {*cells[-1]} - {*OUTSIDE}:
        raise InvalidDatasetError(
            f"{name} has {len(cells)} columns, and none is in IOB; state the number of the tags' "
            "column, from 1, as `label_column`"
        )
    tag = (stated or tagged or [len(cells) - 1])[-1] if len(cells) > 1 else None
    if len(tagged) > 1 and not stated:
        remarks.notes.append(
            f"The last of several columns of tags is read, number {tagged[-1] + 1}. For another, "
            "state `label_column`."
        )
    others = [n for n in range(len(cells)) if n != tag]
    wordy = [n for n in others if not all(map(str.isdecimal, cells[n]))]
    return (columns.named_columns(table, options.text_columns or ()) or wordy or others)[0], tag


def _items(cell: str) -> list[str]:
    return cell.split() if (items := listed_in(cell)) is None else items


def _columns_of(table: Table, options: DatasetOptions) -> tuple[int, int | None] | None:
    """Of the words and of the tags; None for a table of anything else."""
    named = columns.named_columns(table, options.text_columns or ())
    found = named or columns.headed(table, _WORDS) or columns.headed(table, _TEXT)
    if not found or named[1:]:
        return None
    words, stated = found[0], columns.stated_labels(options)
    sample = [cells[:_SAMPLE] for cells in table.columns]
    are_lists = [all(listed_in(cell) is not None for cell in cells) for cells in sample]
    headed = [n for each in _TAGS for n in columns.headed(table, each)]
    if stated:
        headed = [n for n, title in enumerate(table.titles) if heading(title) == heading(stated[0])]
    if not are_lists[words]:
        tags = next(
            (n for n in headed if _are_tags([t for c in sample[n] for t in _items(c)])), None
        )
        return None if tags is None else (words, tags)
    if are_numbers([word for cell in sample[words] for word in _items(cell)]):  # token ids
        return None
    if stated and not headed:
        return words, columns.named_columns(table, stated)[0]
    choices = headed[:1] or [n for n, lists in enumerate(are_lists) if lists and n != words]
    if not _WORDS.fullmatch(table.headings[words]) and not (choices and are_lists[choices[0]]):
        return None
    if choices[1:] and options.layout != "unlabelled":
        raise InvalidDatasetError(
            f"{table.name} has several columns that could be the tags "
            f"({listed(table.titles_of(choices))}); state `label_column`"
        )
    return words, next(iter(choices), None)


def _table_sentences(table: Table, words: int, tags: int | None) -> Iterator[Sentence]:
    _, splits = columns.row_splits(table, [words])
    cells, labels = columns.filled(table, words), None if tags is None else table.columns[tags]
    by_word = labels is not None and _are_tags(labels[:_SAMPLE]) and " " not in "".join(labels)
    if labels is not None and by_word:
        for rows in _runs(table, words):
            split = splits[rows[0]] or table.split or "train"
            yield Sentence(split, [cells[n] for n in rows], [labels[n] for n in rows])
        return
    for row, (cell, stated) in enumerate(zip(cells, splits, strict=True)):
        own, given = _items(cell), _items(labels[row]) if labels else []
        if given and len(given) != len(own):
            raise InvalidDatasetError(
                f"{table.name} line {table.lines[row]} has {len(own)} words and {len(given)} tags; "
                "give one tag for each word"
            )
        yield Sentence(stated or table.split or "train", own, given or None)


def _runs(table: Table, words: int) -> list[list[int]]:
    """The rows of each sentence, which starts at a new number or else after an empty line."""
    marks = next((table.columns[n] for n in columns.headed(table, _SENTENCE) if n != words), None)
    runs, last = list[list[int]](), ""
    for row, line in enumerate(table.lines):
        if row == 0 or (marks[row] not in ("", last) if marks else line > table.lines[row - 1] + 1):
            runs.append([])
        last = (marks[row] or last) if marks else last
        runs[-1].append(row)
    return runs


def _contents(
    found: list[Sentence], declared: Sequence[str], options: DatasetOptions, remarks: Remarks
) -> Contents:
    members = defaultdict[str, list[Sentence]](list)
    for sentence in found:
        hidden = options.layout == "unlabelled" or {*(sentence.tags or ())} <= {"-1", "-100"}
        members[sentence.split].append(sentence._replace(tags=None) if hidden else sentence)
    tags = {tag for each in members.values() for sentence in each for tag in sentence.tags or ()}
    classes, places = _classes(tags, options.classes or declared)
    splits = {}
    for split, each in members.items():
        known = [sentence for sentence in each if sentence.tags]
        remarks.skip("sentences with no tags", len(each) - len(own := known or each))
        splits[split] = Sentences(
            inputs=objects([" ".join(sentence.words) for sentence in own])[:, None],
            named={"words": objects([sentence.words for sentence in own])},
            targets=objects([[places[tag] for tag in s.tags or ()] for s in own])
            if known
            else None,
            classes=classes,
        )
    return Contents({**splits}, classes, task="token_classification" if tags else None)


def _classes(tags: set[str], given: Sequence[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes, and each tag's place among them. Given names stand for numbers from 0."""
    if not tags:
        return (), {}
    if are_numbers(tags):
        classes = tuple(given or sorted(tags, key=int))
        names = numbered(len(given)) or classes
    else:  # as most taggers order them: O, and then each kind's B before its I
        names = classes = tuple(given or sorted(tags, key=lambda t: (t not in OUTSIDE, t[2:], t)))
    if missing := sorted(tags - {*names}):
        raise InvalidDatasetError(
            f"the tags {listed(missing)} are not among the {len(given)} `classes` given; name "
            "every tag, or leave the option out"
        )
    return classes, {name: place for place, name in enumerate(names)}
