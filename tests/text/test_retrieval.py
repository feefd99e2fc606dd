"""Embedders and rerankers on judged queries, beside pytrec_eval and sentence-transformers."""

import csv
import json

import numpy as np
import pytest
import pytrec_eval
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import secateur
from secateur.data.batch import Batch
from secateur.data.bm25 import BM25
from secateur.data.feed import Feed
from secateur.evaluation.paired import set_aside
from secateur.spec.errors import InvalidDatasetError, InvalidRequestError, MismatchError
from secateur.spec.pairing import check_pair
from secateur.tasks import task_of
from tests.text import kit

EVALUATE = {"type": "evaluate"}
PROMPTS = {"query": "the plot , ", "document": "a film . "}

_random = np.random.default_rng(0)
PASSAGES = {f"d{n}": " ".join(_random.choice(kit.WORDS[5:21], 6 + n % 9)) for n in range(60)}
QUERIES = {f"q{n}": " ".join(PASSAGES[f"d{n}"].split()[:5]) for n in range(24)}
QRELS = {
    f"q{n}": {f"d{p}": int(_random.integers(3)) for p in _random.choice(60, 4)} | {f"d{n}": 3}
    for n in range(23)
} | {"q23": {"d1": 0}}


def beir(folder, qrels=QRELS):
    (folder / "qrels").mkdir()
    for name, texts in (("corpus", PASSAGES), ("queries", QUERIES)):
        parts = {key: text.split(" ", 1) for key, text in texts.items()}
        records = ({"_id": key, "title": a, "text": b} for key, (a, b) in parts.items())
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    rows = (f"{q}\t{p}\t{grade}\n" for q in qrels for p, grade in qrels[q].items())
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    return folder


def trec(run, qrels=QRELS):
    """The three metrics of a run, by pytrec_eval."""
    top = {q: dict(sorted(run[q].items(), key=lambda x: -x[1])[:10]) for q in run}
    names = {"ndcg": "ndcg_cut_10", "mrr": "recip_rank", "recall": "recall_10"}
    scores = pytrec_eval.RelevanceEvaluator(qrels, {*names.values()}).evaluate(top).values()
    return {ours: np.mean([each[theirs] for each in scores]) for ours, theirs in names.items()}


def save_embedder(folder, **options):
    """With the fields that sentence-transformers needs to load it, and we do not."""
    kit.save_embedder(folder, {"pooling_mode": "mean", "embedding_dimension": 32}, **options)
    modules = json.loads((folder / "modules.json").read_text())
    kit.write(folder / "modules.json", [each | {"name": str(n)} for n, each in enumerate(modules)])


def searched(asking, indexing):
    queries = asking.encode_query([*QUERIES.values()])
    scores = asking.similarity(queries, indexing.encode_document([*PASSAGES.values()])).tolist()
    return {
        q: dict(zip(PASSAGES, row, strict=True)) for q, row in zip(QUERIES, scores, strict=True)
    }


def same(measures, expected):
    assert {name: measures.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def judgements(dataset, split="test"):
    own = dataset.splits[split]
    return {
        query: {own.corpus.passages[place]: grade for place, grade in grades.items()}
        for (query,), grades in zip(own.inputs, own.targets, strict=True)
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return secateur.load_dataset(beir(tmp_path_factory.mktemp("beir")))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    save_embedder(folder := tmp_path_factory.mktemp("embedder"))
    return folder, secateur.load_model(folder, prompts=PROMPTS)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = kit.save(kit.encoder(num_labels=1), tmp_path_factory.mktemp("reranker"))
    return CrossEncoder(str(folder), activation_fn=torch.nn.Identity()), secateur.load_model(folder)


def test_an_embedder_is_scored_as_its_own_library_searches(embedder, data, tmp_path, monkeypatch):
    folder, model = embedder
    narrow = {"type": "prune", "budget": {"macs": 0.7}, "include": ["*intermediate.dense"]}
    result = secateur.run([narrow, {"type": "distill", "epochs": 1}], model=model, dataset=data)
    result.save(tmp_path)
    old, new = SentenceTransformer(str(folder), prompts=PROMPTS), SentenceTransformer(str(tmp_path))
    before, after = result.before, result.after
    assert (after.metric, after.images, after.against_input) == ("ndcg", len(QUERIES), False)
    same(before, trec(searched(old, old)))
    same(after, trec(searched(new, new)))
    same(after, {"ndcg_old_index": trec(searched(new, old))["ndcg"]})
    assert after.drop_interval[0] < before.score - after.score < after.drop_interval[1]
    assert {*after.metrics} <= {*model.card.task_info.metrics}

    page = (tmp_path / "report.html").read_text()
    assert "in the old index" in page and "the passage that came first" in page
    monkeypatch.chdir(tmp_path)
    exec(kit.code_in(page), found := {})
    np.testing.assert_allclose(found["embedding"], new.encode_query("A fine film."), atol=1e-4)


def test_a_models_own_prompts_and_similarity_are_followed(data, tmp_path):
    save_embedder(tmp_path, more=())
    settings = {"prompts": PROMPTS, "similarity_fn_name": "dot"}
    kit.write(tmp_path / "config_sentence_transformers.json", settings)
    result = secateur.run([EVALUATE], model=secateur.load_model(tmp_path), dataset=data)
    source = SentenceTransformer(str(tmp_path))
    same(result.after, trec(searched(source, source)))


def test_a_reranker_orders_the_candidates_of_bm25(reranker, tmp_path):
    source, model = reranker
    data = secateur.load_dataset(beir(tmp_path), candidates=12)
    assert "as a reranker" in check_pair(model.card, data.summary)[0]
    result = secateur.run([{"type": "prune", "budget": {"macs": 0.7}}], model=model, dataset=data)
    keys, run = sorted(PASSAGES, reverse=True), {}
    search = BM25([PASSAGES[key] for key in keys])
    for query, text in QUERIES.items():
        found = [keys[place] for place in search.best(text, 12)]
        scores = source.predict([(text, PASSAGES[key]) for key in found]).tolist()
        run[query] = dict(zip(found, scores, strict=True))
    assert (result.model.card.task, result.before.images) == ("reranking", len(QUERIES))
    same(result.before, trec(run))


def test_a_reranker_learns_to_order_the_rows_of_a_table(reranker):
    source, model = reranker
    texts = [*kit.reviews(400, 0)]
    rows = [
        {"query": f"{QUERIES[f'q{n // 20}']} {n // 4}", "passage": text, "relevance": good}
        for n, (text, good) in enumerate(texts)
    ]
    data = secateur.load_dataset(rows)
    result = secateur.run([{"type": "train", "epochs": 4}], model=model, dataset=data)
    qrels = {q: {p: int(g) for p, g in each.items()} for q, each in judgements(data).items()}
    run = {q: {p: float(source.predict((q, p))) for p in qrels[q]} for q in qrels}
    assert len(qrels) == 20 and all(len(each) == 4 for each in qrels.values())
    same(result.before, trec(run, qrels))
    assert result.before.score < 0.9 < 0.97 < result.after.score


def test_bm25_weighs_rare_words_and_short_passages():
    passages = ["a b", "a a a a c", "b c c", "", "a", "猫が好き"]
    mean = np.mean([2, 5, 3, 0, 1, 4])

    def score(words, query):
        holders = {w: sum(w in each.split() for each in passages) for w in query}
        return sum(
            np.log(1 + (6 - n + 0.5) / (n + 0.5))
            * words.count(w)
            / (words.count(w) + 1.2 * (0.25 + 0.75 * len(words) / mean))
            for w, n in holders.items()
        )

    expected = np.argsort([-score(each.split(), "ac") for each in passages], kind="stable")
    assert BM25(passages).best("A, c? z", 4).tolist() == expected[:4].tolist()
    assert BM25(passages).best("猫", 1).tolist() == [5]


def test_no_query_both_steers_and_is_reported_on(embedder, data):
    feed = Feed(data, embedder[1].card)
    search = set_aside(feed)
    steering, reported, learnt = (
        {*split.samples.inputs[split.indices, 0]} for split in (search, feed.report, feed.train)
    )
    assert steering & reported == {*PASSAGES.values()}
    assert search.count == feed.report.count == len(QUERIES) // 2
    assert not learnt & {*QUERIES.values()}

    few = search.subset(36, seed=0)  # every query, each with its most relevant passage
    queries, passages = few.samples.queries[few.indices], {*few.samples.passages[few.indices]}
    assert (len(few), few.count) == (36, search.count)
    assert all({*few.samples.source.relevant(q)[:1]} <= passages for q in queries[queries >= 0])


def test_scores_take_whole_queries_and_repairs_take_many(reranker):
    rows = [{"query": f"{n // 20}", "passage": f"a {n}", "relevance": n % 2} for n in range(1000)]
    card = reranker[1].card.model_copy(update={"task": "reranking"})
    feed = Feed(secateur.load_dataset(rows), card)
    scored, learnt = feed.report.subset(70, 0), feed.train.subset(70, 0)
    assert (len(scored), scored.count, len(learnt)) == (60, 3, 70) and learnt.count > 12
    assert {*learnt.indices} < {*feed.train.subset(600, 0).indices}


def test_validation_queries_steer_and_are_not_learnt_from(embedder):
    qrels = {"dev": dict([*QRELS.items()][:8]), "test": dict([*QRELS.items()][8:])}
    data = secateur.load_dataset({"corpus": PASSAGES, "queries": QUERIES, "qrels": qrels})
    feed = Feed(data, embedder[1].card)
    assert (feed.train.name, set_aside(feed).count, feed.report.count) == ("train", 8, 16)


def test_a_large_corpus_keeps_every_relevant_passage(embedder, tmp_path):
    qrels = {query: QRELS[query] for query in ("q0", "q1", "q2")}
    feed = Feed(secateur.load_dataset(beir(tmp_path, qrels), max_passages=20), embedder[1].card)
    relevant = {PASSAGES[p] for each in qrels.values() for p, grade in each.items() if grade}
    assert len(feed.report) == 3 + 20 and relevant < {*feed.report.samples.inputs[:, 0]}
    assert any("search 20 of the 60 passages" in note for note in feed.notes)


@pytest.mark.parametrize("goal", [{"max_drop": 0.05}, {"budget": {"macs": 0.7}}])
def test_a_search_goes_by_ndcg(embedder, data, goal, monkeypatch):
    monkeypatch.setenv("SECATEUR_TIMING_SECONDS", "0.05")
    step = {"type": "compress", "minutes": 0.05, "cuts": ["channels"], "int8": False, **goal}
    result = secateur.run([step], model=embedder[1], dataset=data, metric="ndcg")
    assert (result.after.metric, result.after.images) == ("ndcg", 12 if "max_drop" in goal else 24)
    assert result.after.drop <= 0.05 or result.after.macs <= 0.7 * result.before.macs


def test_distilling_minds_the_errors_that_change_similarities(embedder):
    task = task_of(embedder[1].card).for_training(None, None)
    theirs = torch.nn.functional.normalize(torch.eye(12)[:8] + 2 * torch.eye(12)[8])
    toward_another, aside = theirs.roll(1, 0) - theirs.roll(2, 0), torch.eye(12)[9]
    errors = (0.1 * torch.nn.functional.normalize(e, dim=-1) for e in (toward_another, aside))
    harmful, harmless = (
        task.divergence(theirs + e, theirs, Batch((theirs,))).mean() for e in errors
    )
    assert harmful > 2 * harmless


def write(path, rows, delimiter=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def test_every_form_gives_the_same_judgements(data, tmp_path):
    graded = [(q, p, grade) for q in QRELS for p, grade in QRELS[q].items()]
    marco, tables = tmp_path / "marco", tmp_path / "tables"
    for folder in (marco, tables):
        folder.mkdir()
    write(marco / "collection.tsv", PASSAGES.items(), "\t")
    write(marco / "queries.test.tsv", QUERIES.items(), "\t")
    write(marco / "qrels.test.txt", [(q, 0, p, grade) for q, p, grade in graded], " ")
    write(tables / "Passages.csv", [("Doc ID", "Passage"), *PASSAGES.items()], ";")
    write(tables / "Queries.csv", [("Query", "Query ID"), *map(reversed, QUERIES.items())])
    write(tables / "relevance_test.csv", [("qid", "pid", "Relevance"), *graded])
    rows = [(grade, PASSAGES[p], QUERIES[q]) for q, p, grade in graded]
    write(tmp_path / "test.csv", [("relevance", "document", "query"), *rows])
    dicts = {"corpus": PASSAGES, "queries": QUERIES, "qrels": {"test": QRELS}}
    for given in (marco, tables, tmp_path / "test.csv", dicts):
        assert judgements(secateur.load_dataset(given)) == judgements(data)
    assert secateur.load_dataset(tmp_path / "test.csv", layout="text").summary.classes == (*"0123",)

    write(tmp_path / "test.csv", [("relevance", "document", "query"), *rows, ("n/a", "b", "a")])
    gappy = secateur.load_dataset(tmp_path / "test.csv")
    assert judgements(gappy) == judgements(data) and sum(gappy.summary.skipped.values()) == 1

    triplet = {"query": "a", "positive": ["b", "c"], "negative": "d"}
    found = judgements(secateur.load_dataset({"test": [triplet]}))
    assert found == {"a": {"b": 1, "c": 1, "d": 0}}


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("qrels/test.tsv", "1\t2\t1\n", "that of '1' and '2' does; use the same ids"),
        ("qrels/test.tsv", "q1\td1\t1\nq1\td2\thigh\n", "line 2 has the relevance 'high'"),
        ("qrels/test.tsv", "q1\td1\t0\n", "no query has a relevant passage"),
        ("queries.jsonl", '{"_id": 1, "text": "a"}\n{"_id": 1, "text": "b"}', "make ids unique"),
        ("corpus.jsonl", '{"name": 1, "words": "a"}\n' * 2, "needs the columns `_id` and `text`"),
    ],
)
def test_a_broken_collection_is_refused_by_its_cause(tmp_path, file, content, message):
    (beir(tmp_path) / file).write_text(content)
    with pytest.raises(InvalidDatasetError, match=message):
        secateur.load_dataset(tmp_path)


def test_other_models_are_told_what_to_do(reranker, data, tmp_path):
    card = reranker[1].card.model_copy(update={"task": "classification", "num_classes": 3})
    for attempt in (lambda: check_pair(card, data.summary), lambda: Feed(data, card)):
        with pytest.raises(MismatchError, match="layout='text'"):
            attempt()
    reranker[1].save(tmp_path / "model.safetensors")
    with pytest.raises(InvalidRequestError, match="only an embedder"):
        secateur.load_model(tmp_path / "model.safetensors", prompts=PROMPTS)
