"""The same table in every format, and the limits of the reader."""

import gzip
import io
import json
import pickle

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from secateur.data.loading import load_dataset
from secateur.spec.errors import InvalidDatasetError
from tests.data.saving import encode, feed_of, flat, folder, seen, whole, zipped

TEXTS = {"text": ["a fine film", "NA", "1.50", "dull,\nvery"], "label": ["up", "down"] * 2}
IMAGES = {f"images/{level}.png": flat(level) for level in range(1, 5)}
LABELS = {"file": [f"{level}.png" for level in range(1, 5)], "label": ["up", "down"] * 2}


def rows(columns):
    return [list(row) for row in zip(*columns.values(), strict=True)]


def records(columns):
    return [dict(zip(columns, row, strict=True)) for row in rows(columns)]


def dumped(value):
    return json.dumps(value).encode()


def lines(columns):
    return b"\n".join(map(dumped, records(columns)))


def parquet(columns, **features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.table(columns, metadata=metadata), stream := io.BytesIO())
    return stream.getvalue()


def arrow(columns):
    with pa.ipc.new_stream(stream := io.BytesIO(), (table := pa.table(columns)).schema) as writer:
        writer.write(table)
    return stream.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, content in sheets.items():
        sheet = book.create_sheet(title)
        for row in content:
            sheet.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


def quoted(columns):
    return "".join('"{}","{}"\n'.format(*row) for row in [columns, *rows(columns)]).encode()


FORMATS = {
    "labels.csv.gz": lambda c: gzip.compress(quoted(c)),
    "labels.jsonl": lines,
    "labels.jsonl.gz": lambda c: gzip.compress(lines(c)),
    "labels.parquet": parquet,
    "labels.arrow": arrow,
    "labels.XLSX": lambda c: workbook(About=[["By hand"]], Data=[["May"], [], [*c], *rows(c)]),
    "records.json": lambda c: dumped(records(c)),
    "lists.json": dumped,
    "columns.json": lambda c: dumped({key: dict(enumerate(each)) for key, each in c.items()}),
    "index.json": lambda c: dumped(dict(enumerate(records(c)))),
    "split.json": lambda c: dumped({"columns": [*c], "index": [0, 1, 2, 3], "data": rows(c)}),
    "values.json": lambda c: dumped(rows(c)),
    "table.json": lambda c: dumped({"schema": {"fields": [{"name": "a"}]}, "data": records(c)}),
    "by split.json": lambda c: dumped({"test": records(c)}),
}


def texts_of(data, split="test"):
    samples = data.splits[split]
    return [
        [*x, data.summary.classes[y]] for x, y in zip(samples.inputs, samples.labels, strict=True)
    ]


def lone(tmp_path, name, content, **options):
    return load_dataset(folder(tmp_path, {name: content}) / name, test_share=1, **options)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_texts_and_labels_images_alike(tmp_path, name):
    assert texts_of(lone(tmp_path, name, FORMATS[name](TEXTS))) == rows(TEXTS)
    data = load_dataset(zipped(tmp_path, IMAGES | {name: FORMATS[name](LABELS)}), test_share=1)
    assert seen(data) == {"test": {1: "up", 2: "down", 3: "up", 4: "down"}}


def test_json_may_map_images_to_labels(tmp_path):
    files = IMAGES | {"labels.json": dumped(dict(rows(LABELS))), "config.json": b"{oops"}
    assert seen(load_dataset(zipped(tmp_path, files), test_share=1))["test"][2] == "down"


def test_sheets_and_files_of_other_formats_may_be_splits(tmp_path):
    sheet = [[*TEXTS], *rows(TEXTS)]
    data = lone(tmp_path, "a.xlsx", workbook(Train=sheet, Test=sheet[:3]))
    assert data.summary.splits == {"train": 4, "test": 2}
    files = {"train.csv": quoted(TEXTS), "train.json": b"[]", "test.parquet": parquet(TEXTS)}
    assert load_dataset(zipped(tmp_path, files)).summary.splits == {"train": 4, "test": 4}


def test_squad_gives_each_question_with_its_paragraph(tmp_path):
    asked = [{"id": q, "question": q, "answers": [{"text": "x"}]} for q in ("Who?", "Why not?")]
    nested = {"data": [{"title": "T", "paragraphs": [{"context": "It was so.", "qas": asked}]}]}
    flat = [{"title": "T", "context": "It was so.", **each} for each in asked]
    for content in (nested, flat):
        data = lone(tmp_path, "a.json", dumped(content))
        pairs = [["Who?", "It was so."], ["Why not?", "It was so."]]
        assert (data.summary.task, data.splits["test"].inputs.tolist()) == (None, pairs)


def inside(files):
    return [{"bytes": data, "path": None} for data in files]


def test_the_hubs_parquet_has_images_and_class_names_inside(tmp_path):
    names = {"label": {"_type": "ClassLabel", "names": ["zebra", "ant", "unused"]}}
    shards = {"train-0": ([1, 2], [0, 1]), "train-1": ([3], [1]), "validation-0": ([4, 5], [0, -1])}
    files = {
        f"data/{name}.parquet": parquet({"img": inside(map(flat, levels)), "label": y}, **names)
        for name, (levels, y) in shards.items()
    }
    data = pickle.loads(pickle.dumps(load_dataset(zipped(tmp_path, files))))
    assert data.summary.classes == ("zebra", "ant", "unused")
    assert seen(data) == {"train": {1: "zebra", 2: "ant", 3: "ant"}, "val": {4: "zebra"}}
    renamed = load_dataset(zipped(tmp_path, files), classes=["a", "b"])
    assert seen(renamed)["train"] == {1: "a", 2: "b", 3: "b"}


def test_parquet_may_hold_masks_or_no_labels(tmp_path):
    masks = np.arange(128, dtype=np.uint8).reshape(2, 8, 8) % 3
    images = inside([flat(1), flat(2)])
    data = lone(
        tmp_path, "a.parquet", parquet({"image": images, "label": inside(map(encode, masks))})
    )
    assert whole(feed_of(data).report).labels.tolist() == masks.tolist()
    assert seen(lone(tmp_path, "a.parquet", parquet({"jpg": images}))) == {
        "test": {1: None, 2: None}
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", b"<!DOCTYPE html>\n<html>", "a web page"),
        ("a.parquet", parquet(TEXTS)[:-20], "cut short"),
        ("a.csv.gz", gzip.compress(quoted(TEXTS))[:-9], "is damaged"),
        ("a.xlsx", workbook(A=[["x"]])[:-50], "no readable workbook"),
        ("a.xlsx", workbook(A=[["text"], ["a"]], B=[["text"], ["b"]]), "several sheets"),
        ("a.jsonl", b'{"text": "a"}\n\n{"txet": 1}', "line 3 has no 'text'"),
        ("a.jsonl", b'{"turns": [{"role": "user"}], "by": "me"}\n' * 2, "'turns'"),
        ("a.jsonl", b'{"tokens": [101, 7]}\n' * 2, "lists or objects"),
        ("a.jsonl", b'{"text": "a", "label": {"b": 1}}\n' * 2, "no class, tags or number"),
        ("a.json", b'{"version": 1, "texts": ["a", "b"]}', "holds no table"),
        ("a.csv", b"s1,s2,score\na,b,0.5\nc,d,4.25\nTotal,,4.75\n", "line 4 is a total"),
        ("a.csv", b'label,text\n0,"open\n1,swallowed\n', "line 2 is not valid CSV"),
        ("a.csv", ("text\n" + "这部电影非常好看 the film\n" * 9).encode("gbk"), "`encoding`"),
    ],
    ids=range(13),
)
def test_what_is_no_table_of_texts_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InvalidDatasetError, match=message):
        lone(tmp_path, name, content)


@pytest.mark.parametrize("name", ["labels.csv.gz", "labels.XLSX", "labels.parquet", "lists.json"])
@pytest.mark.parametrize("limit", ["SECATEUR_MAX_TABLE_BYTES", "SECATEUR_MAX_TABLE_CELLS"])
def test_a_table_past_a_limit_names_it(tmp_path, monkeypatch, name, limit):
    content = FORMATS[name]({key: column * 200 for key, column in TEXTS.items()})
    monkeypatch.setenv(limit, "1000")
    with pytest.raises(InvalidDatasetError, match=limit):
        lone(tmp_path, name, content)
