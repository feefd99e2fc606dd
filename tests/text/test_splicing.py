"""Spliced texts, and the recovery that learns from them."""

import re

import numpy as np
import pytest
import torch

import secateur
from secateur.data.batch import Batch
from secateur.data.splicing import Splicer
from secateur.evaluation.teacher import Teacher
from tests.text import kit

FRAME = {kit.WORDS.index(token) for token in ("[PAD]", "[CLS]", "[SEP]")}


@pytest.mark.parametrize("seed", range(5))
def test_one_run_of_words_comes_from_the_neighbour_and_the_frame_stays(seed):
    tokenizer, lengths = kit.tokenizer(), np.random.default_rng(seed).integers(0, 9, (2, 15))
    # Neighbours have no word in common, so each word tells where it came from.
    words = kit.GOOD[:3] * 5
    pairs = ([f"{word} " * n for word, n in zip(words, each, strict=True)] for each in lengths)
    given = tokenizer(*pairs, padding=True, return_tensors="pt")
    ids, mask = given["input_ids"], given["attention_mask"]
    batch = Batch((ids.clone(), mask), torch.zeros(15), mask.bool())
    splicer = Splicer.of(tokenizer.backend_tokenizer.to_str())
    spliced = splicer(batch, np.random.default_rng(seed))

    assert spliced.labels is None
    assert torch.equal(batch.main_input, ids)
    assert torch.equal(spliced.inputs[1], mask)
    assert not torch.equal(spliced.main_input, ids)
    rows = zip(spliced.main_input.tolist(), ids.tolist(), ids.roll(1, 0).tolist(), strict=True)
    for row in rows:
        sources = ""
        for now, own, theirs in zip(*row, strict=True):
            if {own, theirs} & FRAME:
                assert now == own
            else:
                sources += {own: "o", theirs: "t"}[now]
        assert re.fullmatch("o*t*o*", sources)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = kit.save(kit.encoder(id2label=kit.MOODS), tmp_path_factory.mktemp("model"))
    return secateur.load_model(folder)


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"teacher_weight": 1}, 0.6, 1),
        ({"teacher_weight": 0.3}, 0.05, 0.45),
        ({"augment": False}, 0, 0),
        ({"recovery": False}, 0, 0),
    ],
)
def test_a_recovery_asks_its_teacher_about_new_texts(options, least, most, classifier, monkeypatch):
    texts = [text for text, _ in kit.reviews(200, 0)]
    labels = kit.encoder()(**kit.encoded(classifier, texts)).logits.argmax(1).tolist()
    known, asked, teach = {*map(tuple, kit.tokenizer()(texts)["input_ids"])}, [], Teacher.teach

    def watched(self, batch):
        asked.extend(map(torch.masked_select, batch.main_input, batch.mask))
        return teach(self, batch)

    monkeypatch.setattr(Teacher, "teach", watched)
    step = {"type": "distill", "recovery": True, "feature_weight": 0, "steps": 30, "lr": 1e-5}
    data = secateur.load_dataset({"text": texts, "label": labels})
    secateur.run([step | options], model=classifier, dataset=data)
    assert least <= np.mean([tuple(ids.tolist()) not in known for ids in asked]) <= most
