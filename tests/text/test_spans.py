"""Taggers and extractive readers, beside seqeval, SQuAD's rules and transformers itself."""

import json
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from seqeval.metrics import f1_score
from seqeval.metrics.sequence_labeling import get_entities
from torchmetrics.functional.text import squad as squad_scores

import secateur
from secateur.data.feed import Feed
from secateur.spec.errors import InvalidDatasetError, MismatchError
from secateur.spec.pairing import check_pair
from secateur.spec.tags import entities, parse_tags
from secateur.tasks.question_answering import normalised, word_f1
from tests.native.kit import run_without_secateur
from tests.text import kit

EVALUATE = {"type": "evaluate"}
NARROW = {"type": "prune", "budget": {"macs": 0.7}, "include": ["*intermediate.dense"]}
TAGS = ["O", "B-GOOD", "I-GOOD", "B-BAD", "I-BAD"]
VOCABULARY = [*kit.WORDS[5:21], "very-dull", "fine,"]  # the last two have several tokens


def sentences(count, seed, longest=14):
    """In IOB1: runs of good and of bad words are entities."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        words = random.choice(VOCABULARY, random.integers(1, longest)).tolist()
        yield (
            words,
            ["I-GOOD" if w in kit.GOOD else "I-BAD" if w in kit.BAD else "O" for w in words],
        )


def conll(tagged, line="{} {}\n".format):
    return "\n".join("".join(map(line, words, tags)) for words, tags in tagged)


def tagged_by(network, words):
    inputs = kit.tokenizer()(words, is_split_into_words=True, return_tensors="pt")
    with torch.no_grad():
        best = network(**inputs).logits[0].argmax(1)
    return [TAGS[best[inputs.word_to_tokens(n).start]] for n in range(len(words))]


def read(dataset, split="test"):
    own, classes = dataset.splits[split], dataset.summary.classes
    tags = ([classes[n] for n in each] for each in own.targets)
    return [*zip(own.named["words"], tags, strict=True)]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    kind = transformers.AutoModelForTokenClassification
    network = kit.encoder(kind=kind, id2label=dict(enumerate(TAGS)))
    return network, secateur.load_model(kit.save(network, tmp_path_factory.mktemp("tagger")))


@pytest.fixture(scope="module")
def trained_tagger(tagger, tmp_path_factory):
    folder = tmp_path_factory.mktemp("conll")
    (folder / "train.conll").write_text(conll(sentences(400, 0)))
    (folder / "test.conll").write_text(conll(sentences(60, 1)))
    data = secateur.load_dataset(folder)
    return secateur.run([{"type": "train", "epochs": 4}, NARROW], model=tagger[1], dataset=data)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    network = kit.encoder(kind=transformers.AutoModelForQuestionAnswering)
    return network, secateur.load_model(kit.save(network, tmp_path_factory.mktemp("reader")))


def test_entities_are_read_as_seqeval_reads_them():
    names = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "XY")]
    for tags in product(names, repeat=3):
        ours = [(kind, start, end - 1) for start, end, kind in entities(parse_tags(tags))]
        assert ours == get_entities([*tags])


def test_a_tagger_is_scored_as_seqeval_scores_it(tagger, trained_tagger, tmp_path, monkeypatch):
    result, (words, true) = trained_tagger, zip(*sentences(60, 1), strict=True)
    result.save(tmp_path)
    small = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path)
    for network, measures in ((tagger[0], result.before), (small, result.after)):
        expected = f1_score([*true], [tagged_by(network, each) for each in words])
        assert (measures.metric, measures.images) == ("entity_f1", 60)
        assert measures.score == pytest.approx(expected, abs=1e-4)
    assert 0 < result.before.score < 0.3 < 0.6 < result.after.score

    page = (tmp_path / "report.html").read_text()
    assert "(GOOD)" in page and "texts changed" in page
    monkeypatch.chdir(tmp_path)
    exec(
        kit.code_in(page).replace("Ada Lovelace lived in London.", "a very dull plot"), found := {}
    )
    said = [TAGS[tag] for tag in found["tags"].values()]
    assert said == tagged_by(small, ["a", "very", "dull", "plot"])


def test_a_long_text_has_each_word_tagged_once_in_the_models_scheme(tagger):
    long = [*sentences(6, 2, longest=150), (["fine", "\u200b", "dull"], ["I-GOOD", "O", "B-BAD"])]
    data = secateur.load_dataset({"test": [{"tokens": w, "ner_tags": tags} for w, tags in long]})
    split = Feed(data, tagger[1].card).report
    rows, first_ids = split.samples, {w: kit.tokenizer()(w).input_ids[1] for w in VOCABULARY}
    assert len(split) > 2 * split.count == 14 and split.lengths.max() == 40
    for number, (words, tags) in enumerate(long[:-1]):
        own = rows.rows_of(number)
        order = (places := rows.word_at[own]).ravel().argsort()[(places < 0).sum() :]
        assert places.ravel()[order].tolist() == [*range(len(words))]
        assert rows.named["input_ids"][own].ravel()[order].tolist() == [*map(first_ids.get, words)]
        spelt = [TAGS[label] for label in rows.targets[own].ravel()[order]]
        assert get_entities(spelt) == get_entities(tags)
        assert all(spelt[start][0] == "B" for _, start, _ in get_entities(spelt))
    assert secateur.run([EVALUATE], model=tagger[1], dataset=data).after.images == 7


def test_with_no_tags_the_input_models_entities_are_the_truth(tagger):
    words = [[w for w in each if w.isalpha()] or ["a"] for each, _ in sentences(100, 3)]
    data = secateur.load_dataset(
        {"train": [*map(" ".join, words)], "test": [*map(" ".join, words)]}
    )
    result = secateur.run([NARROW], model=tagger[1], dataset=data)
    was, now = ([tagged_by(each, w) for w in words] for each in (tagger[0], _Called(result.model)))
    assert (result.after.metric, result.after.against_input) == ("entity_f1", True)
    assert 1 > result.after.score == pytest.approx(f1_score(was, now), abs=1e-4)
    assert result.after.agreement == np.mean([a == b for a, b in zip(was, now, strict=True)])


class _Called:
    def __init__(self, model):
        self.model = model

    def __call__(self, **inputs):
        return transformers.modeling_outputs.TokenClassifierOutput(**self.model(**inputs))


TAGGED = [
    (["Ada", "Lovelace", "'s", "#", "Zürich"], ["B-PER", "I-PER", "O", "O", "B-LOC"]),
    (['"', "1,5", "NA", "Bern"], ["O", "O", "O", "B-LOC"]),
]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]
_CELLS = [[*map(repr, row)] for row in TAGGED]


def _csv(rows):
    return "\n".join(",".join('"' + cell.replace('"', '""') + '"' for cell in row) for row in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.conll", conll(TAGGED)),
        ("test.txt", conll(TAGGED, "{}\t{}\n".format).replace("\n", " \r\n").encode("utf-16")),
        ("eng.testb", "-DOCSTART- -X- -X- O\n\n" + conll(TAGGED, "{} NN I-NP {}\n".format)),
        ("test.bio", "# id = 1\n" + conll(TAGGED, "{1}\t{0}\n".format).replace("O\t#", "O #")),
        ("test.iob", "# newdoc\n" + conll(TAGGED).replace("NA O", " O\nNA\tO")),
        ("test.tsv", "Word\tTag\n" + conll(TAGGED, "{}\t{}\n".format)),
        (
            "test.jsonl",
            "\n".join(json.dumps({"tokens": w, "pos_tags": w, "ner_tags": t}) for w, t in TAGGED),
        ),
        ("test.csv", _csv([["tokens", "tags"], *_CELLS])),
        ("test.csv", _csv([["words", "labels"], *([str(np.array(x)) for x in r] for r in TAGGED)])),
        ("test.csv", _csv([["text", "labels"], *([*map(" ".join, row)] for row in TAGGED)])),
        (
            "test.csv",
            _csv(
                [
                    ["Sentence #", "Word", "Tag"],
                    *(
                        [str(n), *pair]
                        for n, row in enumerate(TAGGED)
                        for pair in zip(*row, strict=True)
                    ),
                ]
            ),
        ),
    ],
    ids=range(11),
)
def test_every_form_gives_the_same_tags(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert read(secateur.load_dataset(tmp_path / name)) == TAGGED


def test_the_hubs_numbers_are_named_by_the_file_or_by_classes(tmp_path):
    words, tags = zip(*TAGGED, strict=True)
    table = pa.table({"tokens": words, "ner_tags": [[*map(NAMES.index, each)] for each in tags]})
    features = {"ner_tags": {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": "List"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "test-00000.parquet")
    assert read(secateur.load_dataset(tmp_path)) == TAGGED
    assert read(secateur.load_dataset({"test": table.to_pydict()}, classes=NAMES)) == TAGGED


def test_classes_that_look_like_tags_stay_classes():
    data = secateur.load_dataset({"text": ["a", "b", "c", "d"], "label": ["e-mail", "e-book"] * 2})
    assert data.summary.task == "classification"


def test_bad_tags_are_refused_by_their_cause(tagger, tmp_path):
    (tmp_path / "a.conll").write_text("Ada B-PER\nLovelace\nwrote O\n")
    with pytest.raises(InvalidDatasetError, match="line 2 has 1 column"):
        secateur.load_dataset(tmp_path)
    with pytest.raises(InvalidDatasetError, match="line 1 has 2 words and 1 tags"):
        secateur.load_dataset([{"tokens": ["a", "b"], "tags": ["O"]}])
    data = secateur.load_dataset({"test": [{"tokens": ["a", "b"], "tags": ["b-good", "B-UGLY"]}]})
    for attempt in (check_pair, lambda card, _: Feed(data, card)):
        with pytest.raises(MismatchError, match=r"no tags for the dataset's 'UGLY' \("):
            attempt(tagger[1].card, data.summary)


def questions(count, seed, unanswerable=False):
    """The answer is the one run of good words. Most contexts take several windows."""
    random = np.random.default_rng(seed)
    for number in range(count):
        before, after = (
            " ".join(random.choice(kit.PLAIN[:8], random.integers(1, 40))) for _ in "ab"
        )
        answer = "" if unanswerable and number % 3 == 0 else " ".join(random.choice(kit.GOOD, 2))
        answers = [{"text": answer, "answer_start": len(before) + 1}] * bool(answer)
        yield {
            "question": "the film was",
            "context": f"{before} {answer} {after}",
            "answers": answers,
        }


def squad(rows):
    paragraphs = [
        {
            "context": row["context"],
            "qas": [
                {
                    "question": row["question"],
                    "answers": row["answers"],
                    "is_impossible": not row["answers"],
                }
            ],
        }
        for row in rows
    ]
    return json.dumps({"version": "2.0", "data": [{"title": "T", "paragraphs": paragraphs}]})


def answered_by(network, question, context, abstains):
    """Every span of every window is tried."""
    windows = kit.tokenizer()(
        question, context, truncation="only_second", max_length=40, stride=13, padding=True,
        return_overflowing_tokens=True, return_offsets_mapping=True, return_tensors="pt",
    )  # fmt: skip
    offsets, _ = windows.pop("offset_mapping").tolist(), windows.pop("overflow_to_sample_mapping")
    with torch.no_grad():
        starts, ends = (x.tolist() for x in network(**windows).values())
    spans = [
        (starts[w][a] + ends[w][b], context[offsets[w][a][0] : offsets[w][b][1]])
        for w in range(len(starts))
        for a, b in product(np.flatnonzero(np.equal(windows.sequence_ids(w), 1)), repeat=2)
        if 0 <= b - a < 30
    ]
    none = min(start[0] + end[0] for start, end in zip(starts, ends, strict=True))
    return "" if abstains and none > max(spans)[0] else max(spans)[1]


def by_squads_rules(said, right):
    predictions = [{"id": str(n), "prediction_text": text} for n, text in enumerate(said)]
    targets = [{"id": str(n), "answers": {"text": [text]}} for n, text in enumerate(right)]
    scores = squad_scores(predictions, targets)
    return {
        "answer_f1": float(scores["f1"]) / 100,
        "exact_match": float(scores["exact_match"]) / 100,
    }


def test_answers_are_compared_by_squads_rules():
    texts = [
        "",
        "The",
        "the Cat!",
        "a cat, a CAT",
        "an-other  cat\u2019s",
        "Theatre 1,5",
        "«the» 15",
    ]
    for said, right in product(texts, repeat=2):
        expected = by_squads_rules([said], [right])["answer_f1"]
        assert word_f1(normalised(said), normalised(right)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("abstains", [False, True])
def test_a_reader_is_scored_over_its_windows(reader, abstains, tmp_path, monkeypatch):
    asked = [*questions(30, 1, abstains)]
    (tmp_path / "train.json").write_text(squad(questions(200, 0, abstains)))
    (tmp_path / "test.json").write_text(squad(asked))
    data, steps = secateur.load_dataset(tmp_path), [{"type": "train", "epochs": 3}, NARROW]
    result = secateur.run(steps, model=reader[1], dataset=data)
    result.save(tmp_path / "out")
    small = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "out")
    right = [row["answers"][0]["text"] if row["answers"] else "" for row in asked]
    for network, measures in ((reader[0], result.before), (small, result.after)):
        said = [answered_by(network, row["question"], row["context"], abstains) for row in asked]
        assert measures.metrics == pytest.approx(by_squads_rules(said, right), abs=1e-4)
    assert result.after.images == 30 and result.before.score < 0.4 < 0.6 < result.after.score

    page, longest = (
        (tmp_path / "out/report.html").read_text(),
        max(asked, key=lambda r: len(r["context"])),
    )
    assert "answers changed" in page
    monkeypatch.chdir(tmp_path / "out")
    sample = longest["question"], longest["context"]
    exec(
        kit.code_in(page).replace(repr(reader[1].card.task_info.sample), repr(sample)), found := {}
    )
    assert len(found["batch"]) > 2 and found["answer"] == answered_by(small, *sample, False)


def test_with_no_answers_a_reader_is_distilled_and_compared_with_its_input(reader):
    rows = [
        {"question": "a film " * n, "context": r["context"]} for n, r in enumerate(questions(40, 0))
    ]
    steps = [NARROW, {"type": "distill", "epochs": 1}]
    result = secateur.run(steps, model=reader[1], dataset=secateur.load_dataset(rows))
    assert (result.after.metric, result.after.against_input) == ("answer_f1", True)
    assert result.before.score == 1 and result.after.score > 0
    assert any("questions were cut" in note for note in result.notes)


def test_every_form_gives_the_same_answers(tmp_path):
    context, question = "  Bern is in Bern, as [3] says.", "Where?"
    hub = {"text": ["Bern"], "answer_start": [13]}
    printed = "{'text': array(['Bern'], dtype=object), 'answer_start': array([13], dtype=int32)}"
    row = {"question": question, "context": context}
    files = {
        "test.json": squad([row | {"answers": [{"text": "Bern", "answer_start": 13}]}]),
        "test.jsonl": json.dumps(row | {"id": "1", "answers": hub}),
        "test.csv": _csv([[*row, "answers"], [question, context, printed]]),
        "test.tsv": f"Context\tQuestion\tAnswer\tAnswer start\n{context}\t{question}\tBern\t13",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
        own = secateur.load_dataset(tmp_path / name).splits["test"]
        assert own.inputs.tolist() == [[question, context.strip()]]
        assert own.targets[0] == (("Bern", 11),)


@pytest.mark.slow
def test_a_taggers_folder_runs_in_a_pipeline_without_secateur(trained_tagger, tmp_path):
    trained_tagger.model.save_pretrained(tmp_path / "tagger")
    words = ["a", "very", "dull", "plot"]
    expected = tagged_by(_Called(trained_tagger.model), words)
    code = f"""
import onnxruntime, transformers
tag = transformers.pipeline("token-classification", "tagger", ignore_labels=[])
assert [word["entity"] for word in tag({" ".join(words)!r})] == {expected}
inputs = dict(tag.tokenizer({" ".join(words)!r}, return_tensors="np"))
(logits,) = onnxruntime.InferenceSession("tagger/onnx/model.onnx").run(["logits"], inputs)
assert [tag.model.config.id2label[n] for n in logits[0, 1:-1].argmax(1)] == {expected}
"""
    run_without_secateur(code, tmp_path)
