"""For each task that scores groups of rows, a tiny model's folder and a file of labelled data."""

import json

import transformers

from tests.text import kit

METRICS = {
    "embedding": "ndcg",
    "reranking": "ndcg",
    "token_classification": "entity_f1",
    "question_answering": "answer_f1",
}
_TEXTS = [text for text, _ in kit.reviews(48, 0)]


def save_model(task, folder):
    if task == "embedding":
        kit.save_embedder(folder)
        return folder
    options = {
        "reranking": {"num_labels": 1},
        "token_classification": {
            "kind": transformers.AutoModelForTokenClassification,
            "id2label": {0: "O", 1: "B-GOOD", 2: "I-GOOD"},
        },
        "question_answering": {"kind": transformers.AutoModelForQuestionAnswering},
    }
    return kit.save(kit.encoder(num_hidden_layers=1, **options[task]), folder)


def save_data(task, folder):
    if task == "token_classification":
        tagged = ([(w, "I-GOOD" if w in kit.GOOD else "O") for w in t.split()] for t in _TEXTS)
        path = folder / "reviews.conll"
        path.write_text("\n".join("".join(f"{w} {tag}\n" for w, tag in each) for each in tagged))
        return path
    if task == "question_answering":
        rows = ({"question": "the", "context": f"{t} " * 4, "answer": t.split()[1]} for t in _TEXTS)
    else:
        rows = (
            {"query": _TEXTS[n // 4], "passage": text, "relevance": n % 2}
            for n, text in enumerate(_TEXTS)
        )
    (path := folder / "reviews.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path
