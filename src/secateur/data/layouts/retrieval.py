"""Retrieval data: BEIR's three files, or one table of queries, passages and their relevance."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from secateur.data.dataset import Contents, Remarks
from secateur.data.partition import ensure_report_split, split_named
from secateur.data.retrieval import Corpus, Grades, Queries
from secateur.data.survey import Survey
from secateur.data.tables import columns
from secateur.data.tables.files import has_suffix, read_tables
from secateur.data.tables.labels import NO_LABEL, flag
from secateur.data.tables.literals import listed_in
from secateur.data.tables.numbers import number
from secateur.data.tables.records import as_cell
from secateur.data.tables.table import Hints, Table, heading
from secateur.data.texts import Texts, objects
from secateur.spec.class_names import listed
from secateur.spec.datasets import DatasetOptions
from secateur.spec.errors import InvalidDatasetError

_PARTS = {
    "qrels": re.compile(r"\b(qrels?|relevance|judge?ments|relevant docs)\b"),
    "queries": re.compile(r"\b(queries|topics|questions)\b"),
    "corpus": re.compile(r"\b(corpus|collection|passages|documents|docs)\b"),
}
_QUERY_ID = re.compile(r"(query|question|topic|q) ?id")
_PASSAGE_ID = re.compile(r"(corpus|passage|doc(ument)?|[pd]) ?id|docno")
_QUERY = re.compile(r"(query|question|anchor)( text)?")
_PASSAGE = re.compile(r"(passage|doc(ument)?)( text)?")
_TEXT = re.compile(r"text|contents?|body|abstract|answer|sentence|context")
_GRADE = re.compile(r"relevance( (score|label|grade))?|(is )?relevant|rel|grade|score|label")
_POSITIVE, _NEGATIVE = re.compile(r"positives?|pos"), re.compile(r"(hard )?neg(atives?)?( \d+)?")
_ID, _TITLE = re.compile("id"), re.compile("title")
HEADINGS = _QUERY_ID, _PASSAGE_ID, _QUERY, _PASSAGE, _GRADE, _POSITIVE, _NEGATIVE

_CANDIDATES, _MAX_PASSAGES = 20, 10_000
_RECURRING = 1.5  # rows for each query, from which a table lists candidates

Judgements = dict[str, dict[str, float]]
"""By the query's id, and then by the passage's."""


@dataclass
class _Collection:
    """Texts by their ids, and the judgements of each split."""

    passages: dict[str, str] = field(default_factory=dict)
    queries: dict[str, str] = field(default_factory=dict)
    qrels: dict[str, Judgements] = field(default_factory=lambda: defaultdict(dict))
    one_table: bool = False
    """Whether a split has only the passages of its own rows."""


def read_beir(survey: Survey) -> Contents | None:
    parts = defaultdict[str | None, list[str]](list)
    for name in survey.others:
        parts[_part_of(name)].append(name)
    if not parts["qrels"] or not (parts["queries"] or parts["corpus"]):
        return None
    if missing := [part for part in _PARTS if not parts[part]]:
        raise InvalidDatasetError(
            f"the dataset has judgements ({parts['qrels'][0]}) and no {missing[0]}; add "
            f"{missing[0]}.jsonl, with an `_id` and a `text` on each line"
        )
    known = *HEADINGS, _ID, _TITLE, _TEXT
    hints = Hints(survey.tree.settings, lambda title: any(k.fullmatch(title) for k in known))

    def tables(part: str) -> Iterator[Table]:
        for name in parts[part]:
            survey.use(name)
            yield from read_tables(name, survey, hints)

    found = _Collection()
    for table in tables("corpus"):
        _add_texts(found.passages, table, _PASSAGE_ID, _PASSAGE)
    for table in tables("queries"):
        _add_texts(found.queries, table, _QUERY_ID, _QUERY)
    for table in tables("qrels"):
        for split, query, passage, grade in _judgements(table):
            found.qrels[split].setdefault(query, {})[passage] = grade
    return _contents(found, survey.options, survey.remarks)


def is_collection(given: object) -> bool:
    """Whether it is the three dicts that BEIR's loader gives, under their usual names."""
    return isinstance(given, Mapping) and {*given} == {*_PARTS}


def from_dicts(given: Any, options: DatasetOptions, remarks: Remarks) -> Contents:
    """A query's judgements are grades by passage, or the ids of its relevant passages."""
    if not all(isinstance(part, Mapping) for part in given.values()):
        raise InvalidDatasetError("give `corpus`, `queries` and `qrels` as dicts by id")
    found = _Collection()
    for texts, part in ((found.passages, "corpus"), (found.queries, "queries")):
        for key, each in given[part].items():
            fields = [each.get("title"), each.get("text")] if isinstance(each, Mapping) else [each]
            texts[str(key)] = " ".join(filter(None, map(as_cell, fields)))
    by_split = all(split_named(str(key)) for key in given["qrels"])
    for split, qrels in (given["qrels"] if by_split else {"train": given["qrels"]}).items():
        for query, judged in qrels.items():
            grades = judged if isinstance(judged, Mapping) else dict.fromkeys(judged, 1)
            found.qrels[split_named(split) or ""][str(query)] = {
                str(passage): _grade(as_cell(grade), f"the query {query!r}")
                for passage, grade in grades.items()
            }
    return _contents(found, options, remarks)


def from_tables(
    tables: Sequence[Table], options: DatasetOptions, remarks: Remarks
) -> Contents | None:
    """None for pairs that are no rankings, such as those with a class or a similarity."""
    stated, found, unjudged = options.layout == "retrieval", _Collection(one_table=True), 0
    if options.layout and not stated:
        return None
    for table in tables:
        if (rows := _judged_rows(table, options)) is None:
            if not stated:
                return None
            raise InvalidDatasetError(
                f"{table.name} needs the columns `query`, `passage` and a numeric `relevance`; "
                "rename its own, or state `text_columns` and `label_column`"
            )
        _, splits = columns.row_splits(table, [])
        unjudged += len(table.lines) - len({row for row, *_ in rows})
        for row, query, passage, grade in rows:
            if not query:
                raise InvalidDatasetError(
                    f"{table.name} line {table.lines[row]} has no query; repeat it on every row"
                )
            found.queries[query], found.passages[passage] = query, passage
            split = splits[row] or table.split or "train"
            found.qrels[split].setdefault(query, {})[passage] = grade
    judged = [grades for qrels in found.qrels.values() for grades in qrels.values()]
    grades = [grade for each in judged for grade in each.values()]
    ranks = len(grades) >= _RECURRING * len(judged) or min(grades) > 0
    if not stated and not (judged and ranks and all(grade % 1 == 0 for grade in grades)):
        return None
    remarks.skip("rows with no passage or no relevance", unjudged)
    return _contents(found, options, remarks)


def _part_of(name: str) -> str | None:
    """By the file's name, or else by its folder's."""
    path = PurePosixPath(name)
    if not has_suffix(name) and not _PARTS["qrels"].search(heading(path.name)):
        return None
    words = heading(path.name), heading(path.parent.name)
    return next((part for each in words for part in _PARTS if _PARTS[part].search(each)), None)


def _first(table: Table, *patterns: re.Pattern[str]) -> int | None:
    return next((column for each in patterns for column in columns.headed(table, each)), None)


def _add_texts(
    texts: dict[str, str], table: Table, own_id: re.Pattern[str], own_text: re.Pattern[str]
) -> None:
    """A title goes before its text, as in BEIR. With no header, the id comes first."""
    key, text = _first(table, own_id, _ID), _first(table, own_text, _TEXT)
    if not table.titles and len(table.columns) > 1:
        key, parts = 0, [*range(1, len(table.columns))]
    elif key is None or text is None:
        raise InvalidDatasetError(
            f"{table.name} needs the columns `_id` and `text`, and has "
            f"{listed(table.titles) or 'only one'}; rename them"
        )
    else:
        parts = [*columns.headed(table, _TITLE), text]
    for line, name, *cells in zip(
        table.lines, *(table.columns[column] for column in (key, *parts)), strict=True
    ):
        if texts.setdefault(_id(name), joined := " ".join(filter(None, cells))) != joined:
            raise InvalidDatasetError(
                f"{table.name} line {line} gives the id {name!r} to a second text; make ids unique"
            )


def _judgements(table: Table) -> Iterator[tuple[str, str, str, float]]:
    """With no header: query, passage and grade, or TREC's four with an unused second."""
    rows: Sequence[Sequence[str]] = [*zip(*table.columns, strict=True)]
    places = [_first(table, _QUERY_ID, _QUERY), _first(table, _PASSAGE_ID, _PASSAGE)]
    if table.titles:
        places += [_first(table, _GRADE)] * (_first(table, _GRADE) is not None)
    else:
        rows = [row if row[1:] else row[0].split() for row in rows]
        places = [0, 2, 3] if len(rows[0]) == 4 else [*range(len(rows[0]))]
    _, splits = columns.row_splits(table, [])
    for line, row, split in zip(table.lines, rows, splits, strict=True):
        if None in places or len(places) not in (2, 3) or len(row) != len(rows[0]):
            raise InvalidDatasetError(
                f"{table.name} line {line} is no judgement; give it the columns `query-id`, "
                "`corpus-id` and `score`"
            )
        query, passage, *graded = (row[place or 0] for place in places)
        grade = _grade(graded[0], f"{table.name} line {line}") if graded else 1.0
        yield split or table.split or "train", _id(query), _id(passage), grade


def _id(cell: str) -> str:
    """pandas writes whole numbers as 7.0, once their column has had a gap."""
    return re.sub(r"^(\d+)\.0$", r"\1", cell)


def _grade(cell: str, place: str) -> float:
    if (grade := _as_grade(cell)) is None:
        raise InvalidDatasetError(f"{place} has the relevance {cell!r}; write a number, 0 for none")
    return grade


def _as_grade(cell: str) -> float | None:
    return number(cell) if (said := flag(cell)) is None else said


def _judged_rows(table: Table, options: DatasetOptions) -> list[tuple[int, str, str, float]] | None:
    """Each row's place, query, passage and grade. None if the table has no such columns."""
    stated, named = options.layout == "retrieval", options.text_columns or ()
    query, passage = _first(table, _QUERY), _first(table, _PASSAGE)
    if query is not None and passage is None and (stated or table.headings[query] == "query"):
        passage = _first(table, _TEXT)
    if len(named) == 2 and stated:
        query, passage = columns.named_columns(table, named)
    elif named and [*map(heading, named)] != [table.headings[n or 0] for n in (query, passage)]:
        return None
    if query is None:
        return None
    if passage is None:
        return _listed_rows(table, query)
    labels = columns.named_columns(table, columns.stated_labels(options))
    if len(labels := labels or columns.headed(table, _GRADE)[:1]) != 1 and (labels or not stated):
        return None
    cells = table.columns[labels[0]] if labels else ["1"] * len(table.lines)
    if not stated and 2 * sum(_as_grade(cell) is not None for cell in cells) <= len(cells):
        return None
    rows = zip(table.lines, table.columns[query], table.columns[passage], cells, strict=True)
    return [
        (row, asked, text, _grade(cell, f"{table.name} line {line}"))
        for row, (line, asked, text, cell) in enumerate(rows)
        if text and cell and not NO_LABEL.fullmatch(cell)
    ]


def _listed_rows(table: Table, query: int) -> list[tuple[int, str, str, float]] | None:
    """sentence-transformers' form: a query with one or a list of `positive` and `negative`."""
    if not (positive := columns.headed(table, _POSITIVE)):
        return None
    grades = dict.fromkeys(columns.headed(table, _NEGATIVE), 0.0) | dict.fromkeys(positive, 1.0)
    return [
        (row, table.columns[query][row], passage, grade)
        for column, grade in grades.items()
        for row, cell in enumerate(table.columns[column])
        for passage in ([] if cell == "[]" else listed_in(cell) or [cell])
        if passage
    ]


def _contents(found: _Collection, options: DatasetOptions, remarks: Remarks) -> Contents:
    if options.layout == "unlabelled":
        texts = objects([*found.passages.values(), *found.queries.values()])
        return Contents({"train": Texts(inputs=texts[:, None])})
    splits = {name: _queries(found, name, options, remarks) for name in found.qrels}
    for name, each in [*splits.items()]:
        if not any(map(each.relevant, range(len(each)))):  # as a competition hides its test set's
            remarks.skip("queries of a split with nothing relevant", len(splits.pop(name)))
    if not splits:
        raise InvalidDatasetError(
            "no query has a relevant passage; give grades above 0 to some, by the ids that the "
            "queries and the passages have"
        )
    contents = Contents({**splits}, task="reranking")
    ensure_report_split(contents, options, remarks)
    if not isinstance(train := contents.splits.get("train"), Queries):
        train = _unjudged(found, max(splits.values(), key=len), remarks)
    if len(train):
        others = {name: each for name, each in contents.splits.items() if name != "train"}
        contents.splits = {"train": replace(train, scored=False), **others}
    return contents


def _queries(found: _Collection, split: str, options: DatasetOptions, remarks: Remarks) -> Queries:
    qrels = found.qrels[split]
    ids = {p for each in qrels.values() for p in each} if found.one_table else found.passages
    places = {key: n for n, key in enumerate(sorted(ids, reverse=True))}  # as trec_eval breaks ties
    judged: dict[str, Grades] = {
        query: {places[p]: grade for p, grade in grades.items() if p in places}
        for query, grades in qrels.items()
        if query in found.queries
    }
    total, known = (sum(map(len, each.values())) for each in (qrels, judged))
    if 2 * known < total:
        pairs = ((query, passage) for query in qrels for passage in qrels[query])
        query, passage = next((q, p) for q, p in pairs if q not in judged or p not in places)
        raise InvalidDatasetError(
            f"{total - known:,} of {total:,} judgements name a query or a passage that there is "
            f"not, as that of {query!r} and {passage!r} does; use the same ids in all three parts"
        )
    remarks.skip("judgements of an unknown query or passage", total - known)
    judged = {query: grades for query, grades in judged.items() if grades}
    listing = found.one_table and any(min(each.values()) <= 0 for each in judged.values())
    return Queries(
        inputs=objects([found.queries[query] for query in judged])[:, None],
        targets=objects(judged.values()),
        corpus=Corpus(objects([found.passages[key] for key in places])),
        candidates=options.candidates or (None if listing else _CANDIDATES),
        max_passages=options.max_passages or _MAX_PASSAGES,
    )


def _unjudged(found: _Collection, scored: Queries, remarks: Remarks) -> Queries:
    """Queries to learn from, where all that are judged are kept for scores."""
    kept = {found.queries.get(query) for qrels in found.qrels.values() for query in qrels}
    spare = [*found.queries.values(), *scored.corpus.made_queries(scored.max_passages)]
    remarks.notes.append(
        "No judged query is for training, so steps learn from the passages, from sentences of them "
        "as queries, and from any queries that are not judged."
    )
    queries = [query for query in dict.fromkeys(spare) if query not in kept]
    return replace(scored, inputs=np.array(queries, object).reshape(-1, 1), targets=None)
