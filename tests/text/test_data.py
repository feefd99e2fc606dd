"""Files of texts, as people save them."""

import csv
import io
import json

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import secateur
from secateur.report.previews import of_dataset
from secateur.spec.errors import InvalidDatasetError
from secateur.spec.models import Card
from secateur.spec.text import TextCard

ROWS = [
    ('"Fine", she said, twice', "good"),
    ("dull; very dull", "bad"),
    ("", "bad"),
    ("素晴らしい 🙂", "good"),
    ('a 12" record', "bad"),
    ("NA", "good"),
]
BROKEN = [*ROWS, ("two\nlines", "good")]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def load(tmp_path, files, encoding="utf-8", **options):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
    path = tmp_path / name if len(files) == 1 else tmp_path
    return secateur.load_dataset(path, **{"test_share": 1} | options)


def rows_of(data, split="test"):
    samples, classes = data.splits[split], data.summary.classes
    labels = (
        [()] * len(samples) if samples.labels is None else [[classes[n]] for n in samples.labels]
    )
    return [(*texts, *label) for texts, label in zip(samples.inputs, labels, strict=True)]


HEADER = ("Text", "Label")
FORMS = {
    "a.csv": (table([HEADER, *BROKEN]), BROKEN),
    "semicolons.csv": ("\ufeff" + table([HEADER, *BROKEN], delimiter=";"), BROKEN),
    "quoted.tsv": (table([HEADER, *BROKEN], delimiter="\t"), BROKEN),
    "bare.tsv": ("".join(f"{text}\t{label}\n" for text, label in [HEADER, *ROWS]), ROWS),
    "headless.txt": ("".join(f"{label}\t{text}\n" for text, label in ROWS), ROWS),
    "titled.csv": (table([["Reviews of May"], [], HEADER, *ROWS, ["", ""]]), ROWS),
    "own words.csv": (table([("wording", "mood"), *ROWS]), ROWS),
    "pandas.csv": (table([("", *HEADER), *((n, *row) for n, row in enumerate(ROWS))]), ROWS),
    "a.jsonl": ("\n".join(json.dumps({"label": y, "text": x}) for x, y in BROKEN), BROKEN),
    "a.json": (json.dumps([{"text": x, "label": y} for x, y in BROKEN], indent=1), BROKEN),
    "lines.txt": ("\r\n".join(text for text, _ in ROWS), [row[:1] for row in ROWS if row[0]]),
    "column.csv": ("text\none, two\nthree\n", [("one, two",), ("three",)]),
    "spanning.tsv": ('text\tlabel\n"open\t0\nshut"\t1\n', [('"open', "0"), ('shut"', "1")]),
    "pairs.csv": (
        "id,hypothesis,premise,label\n7,b b,a a,yes\n8,d d,c c,no\n",
        [("a a", "b b", "yes"), ("c c", "d d", "no")],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_texts(tmp_path, name):
    text, expected = FORMS[name]
    assert rows_of(load(tmp_path, {name: text})) == expected


def test_a_stated_encoding_and_stated_columns_are_used(tmp_path):
    text = table([("title", "story", "kind", "lang"), ("a b", "žluťoučký kůň", "x", "cs")] * 2)
    options = {"text_columns": ["Story"], "label_column": "kind"}
    (tmp_path / "a.csv").write_bytes(text.encode("cp1250"))
    data = secateur.load_dataset(tmp_path / "a.csv", encoding="cp1250", test_share=1, **options)
    assert rows_of(data) == [("žluťoučký kůň", "x")] * 2


def test_splits_come_from_names_and_hidden_labels_are_none(tmp_path):
    files = {
        "set/train.tsv": "sentence\tlabel\nfine film\tGood\ndull film\tbad\nwho knows\t\n",
        "set/dev.tsv": "sentence\tlabel\nweak plot\tBAD\n",
        "set/test.tsv": "sentence\tlabel\nunknown plot\t-1\n",
        "set/README.txt": "About these files",
    }
    data = load(tmp_path, files)
    assert [[row[-1].lower() for row in rows_of(data, name)] for name in data.splits] == [
        ["good", "bad"],
        ["bad"],
        ["unknown plot"],
    ]
    assert data.summary.skipped == {"texts with no label": 1, "other files": 1}
    assert load(tmp_path, files, layout="unlabelled").summary.task is None


def test_a_folder_for_each_class_holds_one_text_in_each_file(tmp_path):
    rows = [("one\ntext", "neg"), ("two", "neg"), ("three", "pos"), ("four", "pos")]
    files = {f"{label}/{n}.txt": text for n, (text, label) in enumerate(rows)}
    assert rows_of(load(tmp_path, files)) == rows


@pytest.mark.parametrize(
    ("text", "task", "targets"),
    [
        ("s1,s2,score\na,b,0.5\nc,d,4.25\n", "regression", [[0.5], [4.25]]),
        ("text,rude,spam\na a,1,1\nb b,0,1\n", "multilabel", [[1, 1], [0, 1]]),
        ("text,labels\na a,\"['x', 'y']\"\nb b,['y']\n", "multilabel", [[1, 1], [0, 1]]),
    ],
)
def test_labels_may_be_scores_or_several(tmp_path, text, task, targets):
    data = load(tmp_path, {"a.csv": text})
    assert (data.summary.task, data.splits["test"].targets.tolist()) == (task, targets)


def test_texts_may_be_given_in_memory():
    texts, labels = map(list, zip(*ROWS, strict=True))
    assert rows_of(secateur.load_dataset({"test": {"x": texts, "y": labels}})) == ROWS
    assert rows_of(secateur.load_dataset(texts, test_share=1)) == [row[:1] for row in ROWS]


def test_a_datasets_preview_shows_its_texts():
    data = secateur.load_dataset({"test": [{"text": x, "label": y} for x, y in ROWS]})
    assert [(each.text, each.label) for each in of_dataset(data).texts] == ROWS


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.csv", "head,story,label\na a,b b,1\nc c,d d,0", {}, "'head', 'story' .*text_columns"),
        ("a.csv", "text,a,b\nx x,p,q\ny y,p,r\n", {}, "'a', 'b'.* state `label_column`"),
        ("a.csv", "text,label\nx x,1\n", {"text_columns": ["txt"]}, "no column 'txt'; .*text"),
        ("a.csv", "text,label\nx x,1\n", {"label_column": "mood"}, "no column 'mood'"),
        ("a.csv", "text,label\nx x,1\ny, z,0\n", {}, "line 3 has more than 2 cells"),
        ("a.csv", 'text,label\nx x,1\n"y y,0\nz z,1\n', {}, "line 3 is not valid CSV"),
        ("a.jsonl", '{"text": "x"}\n{"text"\n', {}, "not valid JSON .*line 3"),
        ("a.csv", "text,label\n,1\n", {}, "column 'text' is empty"),
        ("a.csv", "file,label\na.png,1\nb.png,0\n", {}, "names images, and there are none"),
        ("a.txt", "\n", {}, "holds no texts"),
    ],
)
def test_an_unclear_or_broken_table_gets_one_line(tmp_path, name, text, options, message):
    with pytest.raises(InvalidDatasetError, match=message):
        load(tmp_path, {name: text}, **options)


@pytest.mark.parametrize("direction", ["left", "right"])
def test_long_pairs_are_cut_as_the_tokenizer_cuts_them(direction):
    tokenizer = Tokenizer(WordLevel({str(n): n for n in range(400)}, "0"))
    tokenizer.pre_tokenizer = Whitespace()
    tokenizer.enable_truncation(9, direction=direction)
    text = lambda count: " ".join(map(str, range(count)))  # noqa: E731
    pairs = [(text(a), text(b)) for a, b in [(300, 200), (200, 300), (99, 99), (3, 400), (30, 26)]]
    card = Card(input_size=(9,), text=TextCard(max_length=9), tokenizer=tokenizer.to_str())
    tokens = secateur.load_dataset({"test": pairs}).splits["test"].encoded(card)
    assert tokens.named["input_ids"].tolist() == [tokenizer.encode(*pair).ids for pair in pairs]
