"""e5-small-v2 and a reranker on Cranfield.

python -m benchmarks.retrieval embedder [--minutes 15] [--out FOLDER]
python -m benchmarks.retrieval reranker

The embedder is searched for 0.6 of its latency in `transformers`. Its folder is then scored and
timed in sentence-transformers, by pytrec_eval. A search for a budget is steered by no query.
"""

import argparse
import time
from collections import Counter

import numpy as np
import pytrec_eval
from sentence_transformers import SentenceTransformer

import secateur
from benchmarks.text_rows import arguments, beside_dynamic_int8, dataset, source
from secateur.data.feed import Feed

EMBEDDER, RERANKER = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
PROMPTS = {"query": "query: ", "document": "passage: "}


def embedder(name: str, data: secateur.Dataset, given: argparse.Namespace) -> None:
    steps = [{"type": "compress", "budget": {"latency": 0.6}, "minutes": given.minutes}]
    model, target = source(name, prompts=PROMPTS), {"runtime": "transformers"}
    result = secateur.run(steps, model=model, dataset=data, target=target)
    folder = result.save(given.out).parent
    print(result.verdict, result.after.metrics, result.plan, *result.notes, sep="\n", flush=True)

    stock = {
        "old": SentenceTransformer(name, prompts=PROMPTS),
        "new": SentenceTransformer(str(folder)),
    }
    rows = Feed(data, model.card).report.samples
    queries, searched = rows.source, rows.passages[rows.passages >= 0]
    index, seconds = {age: [] for age in stock}, Counter()
    for passage in queries.corpus.passages[searched]:
        for age, each in stock.items():  # in turns, so that other load falls on both
            start = time.process_time()
            index[age].append(each.encode_document(passage))
            seconds[age] += time.process_time() - start
    print(f"latency: {seconds['new'] / seconds['old']:.3f} of the source's, a passage at a time")

    qrels = {
        str(n): {str(p): int(g) for p, g in own.items()} for n, own in enumerate(queries.targets)
    }
    evaluator = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut_10"})
    for asking, indexing in (("old", "old"), ("new", "new"), ("new", "old")):
        vectors = stock[asking].encode_query(queries.inputs[:, 0].tolist())
        scores = stock[asking].similarity(vectors, np.array(index[indexing])).tolist()
        run = {
            str(n): dict(zip(map(str, searched), row, strict=True)) for n, row in enumerate(scores)
        }
        ndcg = np.mean([each["ndcg_cut_10"] for each in evaluator.evaluate(run).values()])
        print(f"nDCG@10 of {len(run)} {asking} queries in the {indexing} index: {ndcg:.2%}")


if __name__ == "__main__":
    given = arguments(__doc__, ["embedder", "reranker"])
    most = given.samples and max(10, 4 * given.samples)
    data = dataset("cranfield.zip", given.samples, max_passages=most)
    if given.case == "embedder":
        embedder(given.model or EMBEDDER, data, given)
    else:
        beside_dynamic_int8(given.model or RERANKER, data, given)
