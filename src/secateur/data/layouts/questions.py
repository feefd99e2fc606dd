"""Questions, contexts and answers: SQuAD's JSON, and the flat rows that the Hub makes of it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from secateur.data.dataset import Contents, Remarks
from secateur.data.questions import AnswerSpan, Questions
from secateur.data.tables import columns
from secateur.data.tables.labels import flag
from secateur.data.tables.literals import literal_in
from secateur.data.tables.numbers import number
from secateur.data.tables.table import Table
from secateur.data.texts import objects
from secateur.spec.datasets import DatasetOptions

_QUESTION, _CONTEXT = re.compile("question|query"), re.compile("context|passage|paragraph|document")
_ANSWERS = re.compile(r"answers?( texts?)?")
_START = re.compile(r"(answers )?(answer )?start( char| index)?")
_IMPOSSIBLE = re.compile("is impossible")
HEADINGS = _CONTEXT, _ANSWERS, _START, _IMPOSSIBLE

Asked = tuple[str, str, tuple[AnswerSpan, ...] | None]
"""A question, its context, and its answers if the table has any."""


def from_tables(
    tables: Sequence[Table], options: DatasetOptions, remarks: Remarks
) -> Contents | None:
    found = defaultdict[str, list[Asked]](list)
    if options.label_column or not any(columns.headed(table, _ANSWERS) for table in tables):
        return None
    for table in tables:
        if len(pair := _pair_columns(table, options)) != 2:
            return None
        _, splits = columns.row_splits(table, pair)
        questions, contexts = (columns.filled(table, column) for column in pair)
        answers = None if options.layout == "unlabelled" else _answers(table, contexts)
        for row, split in enumerate(splits):
            asked = questions[row], contexts[row], answers[row] if answers else None
            if questions[row] and contexts[row]:
                found[split or table.split or "train"].append(asked)
    if not found:
        return None
    known = [answers for each in found.values() for *_, answers in each if answers is not None]
    astray = sum(all(one.start is None for one in answers) for answers in known if answers)
    if 2 * astray > sum(map(bool, known)):
        remarks.notes.append("Most answers are no spans of their contexts, so they go unused.")
        return from_tables(tables, options.model_copy(update={"layout": "unlabelled"}), remarks)
    if astray:
        remarks.notes.append(f"{astray:,} answers are not in their context, and are only scored.")
    if none := known.count(()):
        remarks.notes.append(f"{none:,} questions have no answer, so a model may give none.")
    asked_rows = sum(map(len, found.values()))
    remarks.skip(
        "rows with no question or no context", sum(len(t.lines) for t in tables) - asked_rows
    )
    by_split = {split: _questions(each, bool(none), remarks) for split, each in found.items()}
    return Contents({**by_split}, task="question_answering" if known else None)


def _pair_columns(table: Table, options: DatasetOptions) -> list[int]:
    if options.text_columns:
        pair = columns.named_columns(table, options.text_columns)
        return [] if {*pair} & {*columns.headed(table, _ANSWERS)} else pair
    return columns.headed(table, _QUESTION)[:1] + columns.headed(table, _CONTEXT)[:1]


def _questions(rows: list[Asked], abstains: bool, remarks: Remarks) -> Questions:
    known = [row for row in rows if row[2] is not None]
    remarks.skip("questions with no label", len(rows) - len(known or rows))
    return Questions(
        inputs=np.array([row[:2] for row in known or rows], object),
        targets=objects([row[2] for row in known]) if known else None,
        abstains=abstains,
    )


def _answers(table: Table, contexts: Sequence[str]) -> list[tuple[AnswerSpan, ...]] | None:
    """None for a table that shows no answer, as a competition's test set does."""
    cells, starts, impossible = (
        next((table.columns[n] for n in columns.headed(table, each)), [""] * len(contexts))
        for each in (_ANSWERS, _START, _IMPOSSIBLE)
    )
    answers = [
        () if flag(none) else tuple(_placed(*each, context) for each in _given(cell, start))
        for cell, start, none, context in zip(cells, starts, impossible, contexts, strict=True)
    ]
    return answers if any(answers) or any(map(flag, impossible)) else None


def _given(cell: str, start: str) -> list[tuple[str, Any]]:
    """Each answer's text and stated start, from records, from columns, or from plain cells."""
    value, starts = literal_in(cell), literal_in(start) or [start]
    if isinstance(value, dict):
        value, starts = (_listed(value.get(key, [])) for key in ("text", "answer_start"))
    elif not isinstance(value, list) or any(isinstance(each, int | float) for each in value):
        value = [cell]  # a citation, such as [3], may be an answer too
    given = [
        (each.get("text"), each.get("answer_start")) if isinstance(each, dict) else (each, place)
        for each, place in zip(value, [*starts, *[None] * len(value)], strict=False)
    ]
    return [(text, place) for each, place in given if (text := str(each or "").strip())]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _placed(text: str, stated: Any, context: str) -> AnswerSpan:
    """At its nearest occurrence: a context that lost its spaces or its CRs has moved it."""
    near = int(number(str(stated)) or 0)
    places = context.find(text, near), context.rfind(text, 0, near + len(text))
    return AnswerSpan(
        text, min((n for n in places if n >= 0), key=lambda n: abs(n - near), default=None)
    )
