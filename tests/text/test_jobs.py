"""Jobs on texts: their scores, their files and their reports."""

import html
from copy import deepcopy

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from torch import nn

import secateur
from secateur.data.feed import Feed
from secateur.spec.errors import MismatchError
from tests.text import kit

EVALUATE = {"type": "evaluate"}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = kit.save(kit.encoder(id2label=kit.MOODS), tmp_path_factory.mktemp("model"))
    return secateur.load_model(folder)


def alone(network, *texts):
    with torch.no_grad():
        inputs = kit.tokenizer()(*texts, truncation=True, max_length=40, return_tensors="pt")
        return network(**inputs)


def test_pairs_are_scored_as_the_source_scores_each_alone(classifier):
    texts = ["", "dull " * 60, "🙂 素晴らしい", *(text for text, _ in kit.reviews(37, 0))]
    seconds, source = texts[3:] + texts[:3], kit.encoder()
    answers = [
        int(alone(source, [a], [b]).logits.argmax()) for a, b in zip(texts, seconds, strict=True)
    ]
    labels = [kit.MOODS[answer ^ (n % 4 == 0)].lower() for n, answer in enumerate(answers)]
    data = secateur.load_dataset({"test": {"text_a": texts, "text_b": seconds, "label": labels}})
    assert secateur.run([EVALUATE], model=classifier, dataset=data).before.top1 == 0.75
    assert "2 of 40 texts were cut to the model's 40" in Feed(data, classifier.card).notes[0]


def test_an_embedder_is_scored_by_the_spearman_of_whole_pairs(tmp_path):
    source = kit.save_embedder(tmp_path)
    texts = [text for text, _ in kit.reviews(400, 0)]
    vectors = torch.cat([alone(source, text).last_hidden_state.mean(1) for text in texts[:80]])
    cosines = torch.cosine_similarity(vectors[:40], vectors[40:]).numpy()
    scores = np.round(cosines + np.random.default_rng(0).normal(0, cosines.std(), 40), 4)
    pairs = {"sentence1": texts[:40], "sentence2": texts[40:80], "score": scores}
    more = {"sentence1": texts[80:240], "sentence2": texts[240:], "score": np.tile(scores, 4)}
    data, model = (
        secateur.load_dataset({"train": more, "dev": pairs}),
        secateur.load_model(tmp_path),
    )
    steps = [{"type": "prune", "budget": {"macs": 0.6}}, {"type": "distill", "epochs": 1}]
    result = secateur.run(steps, model=model, dataset=data)
    assert result.before.metric == "spearman"
    assert result.before.score == pytest.approx(spearmanr(cosines, scores).statistic, abs=1e-3)
    assert 0.8 < result.after.metrics["cosine"] < 1
    feed = Feed(data, model.card)
    for part in (feed.holdout, feed.report.subset(20, seed=1)):
        assert set(np.unique(part.indices // 2, return_counts=True)[1]) == {2}


def test_the_report_shows_texts_and_its_code_runs(classifier, tmp_path, monkeypatch, capsys):
    texts, labels = zip(*kit.reviews(200, 0), strict=True)
    texts = [f"{text} <b>" for text in texts]
    data = secateur.load_dataset({"text": texts, "label": labels})
    result = secateur.run(
        [{"type": "prune", "budget": {"macs": 0.3}}], model=classifier, dataset=data
    )
    result.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert any(html.escape(text) in page for text in texts)
    lengths = [len(kit.tokenizer()(text).input_ids) for (text,) in data.splits["test"].inputs]
    assert f"are for {int(np.median(lengths))} tokens" in page

    monkeypatch.chdir(tmp_path)
    exec(kit.code_in(page), found := {})
    expected = alone(result.model, "A fine film.").logits
    np.testing.assert_allclose(found["outputs"], expected, atol=1e-4)
    assert capsys.readouterr().out.strip() == kit.MOODS[int(expected.argmax())]


def test_a_model_with_no_tokenizer_is_told_how_to_get_one():
    model = secateur.capture(nn.Linear(3, 2), torch.zeros(2, 3))
    with pytest.raises(MismatchError, match="no tokenizer; give a text model as hf:"):
        secateur.run([EVALUATE], model=model, dataset=secateur.load_dataset(kit.TEXTS))


def test_a_teacher_with_another_vocabulary_is_refused(classifier):
    teacher = deepcopy(classifier)
    other = classifier.card.tokenizer.replace('"superb"', '"splendid"')
    teacher.card = teacher.card.model_copy(update={"tokenizer": other})
    data = secateur.load_dataset({"text": [text for text, _ in kit.reviews(40, 0)]})
    with pytest.raises(MismatchError, match="same tokenizer"):
        secateur.run([{"type": "distill", "teacher": teacher}], model=classifier, dataset=data)
