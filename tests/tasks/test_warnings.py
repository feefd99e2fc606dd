"""A good result gets no warning, and a bad one always does."""

import numpy as np
import pytest
import torch
from torch import nn

import secateur
from secateur.spec.errors import MismatchError
from tests.tasks.problems import drop_in_a_search, problem
from tests.text import kit

EVALUATE = [{"type": "evaluate"}]
PRUNE = {"type": "prune", "budget": {"macs": 0.5}, "passes": 0}
BLIND = {"type": "prune", "method": "magnitude", "budget": {"macs": 0.03}}


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("task", ["binary", "multilabel", "regression", "embedding", "outputs"])
def test_only_the_ruined_result_is_warned_of(task, labelled):
    case = problem(task)
    good, ruined = (
        secateur.run([step], model=case.model(task=task), dataset=case.data(labelled))
        for step in (PRUNE, BLIND)
    )
    assert good.warnings == () and good.after.output_error > 0
    assert ruined.verdict.startswith("A large loss") and "`compress` may do" in ruined.warnings[0]
    assert "points of R" not in ruined.verdict


def test_with_no_data_only_a_change_is_warned_of():
    model = problem("binary").model()
    assert secateur.run([PRUNE], model=model).verdict.startswith("With no data")
    assert secateur.run([{"type": "quantize", "precision": "fp16"}], model=model).warnings == ()


def test_a_doubt_that_does_not_bear_on_the_result_is_said_and_is_no_warning():
    case = problem("binary")
    unsplit = secateur.load_dataset({"x": case.arrays["x_train"], "y": case.arrays["y_train"]})
    result = secateur.run([PRUNE], model=case.model(), dataset=unsplit)
    assert result.warnings == () and "may have been trained on the 77" in result.verdict
    result = secateur.run([PRUNE], model=case.model(), dataset=case.data(labelled=False))
    assert result.warnings == () and "guessed to be binary" in result.notes[-1]


def test_a_missing_normalisation_is_checked_by_the_labels():
    colours = np.random.default_rng(0).integers(256, size=(128, 1, 1, 3), dtype=np.uint8)
    x = np.tile(colours, (1, 8, 8, 1))
    head = nn.Conv2d(3, 1, 8)
    head.weight.data, head.bias.data = torch.full((1, 3, 8, 8), 1 / 192), torch.zeros(1)

    def warnings(labelled=True):
        model = secateur.capture(head, torch.zeros(2, 3, 8, 8), task="binary")
        labels = {"y_test": (x.mean((1, 2, 3)) > 127.5).astype(int)} if labelled else {}
        data = secateur.load_dataset({"x_test": x} | labels)
        return " ".join(secateur.run(EVALUATE, model=model, dataset=data).warnings)

    assert "clearly better with mean [0.5] and std [0.5]" in warnings()
    head.bias.data -= 0.5
    assert warnings() == "" and warnings(labelled=False).startswith("The preprocessing was guessed")


def test_a_missed_max_drop_leads_the_verdict_and_says_whose_samples_each_drop_is_of():
    """The test split is all near ties, which the search's samples lack."""
    case = problem("binary")
    x = torch.randn(20_000, 8, generator=torch.Generator().manual_seed(0))
    margins = case.net(x)[:, 0]
    order = margins.abs().argsort()
    parts = {"test": order[:100], "val": order[-300::2], "train": order[-299::2]}
    arrays = {f"x_{n}": x[i] for n, i in parts.items()}
    arrays |= {f"y_{n}": (margins[i] > 0).long() for n, i in parts.items()}
    steps = [{"type": "compress", "max_drop": 0.02, "minutes": 0.01, "int8": False}, PRUNE]
    result = secateur.run(steps, model=case.model(), dataset=secateur.load_dataset(arrays))
    assert result.verdict.startswith(
        "`max_drop` is missed: it allows 2.0 points, and the drop is "
        f"{100 * result.after.drop:.1f} points on the report's 100 samples of test. "
        "It was 0.0 points on the 150 of val"
    )


def test_no_metric_steers_where_the_input_is_at_chance_on_it():
    case = problem("binary")
    flipped = {name: 1 - x if name[0] == "y" else x for name, x in case.arrays.items()}
    data = secateur.load_dataset(flipped)
    ruined = secateur.run([BLIND], model=case.model(), dataset=data)
    assert ruined.after.drop < 0  # by accuracy it has gained
    assert ruined.verdict.startswith("The input model itself scores only")
    assert "A large change" in ruined.warnings[1]
    assert "class order" in ruined.notes[0] and "`mean`" not in ruined.notes[0]
    assert drop_in_a_search(case.model(), ruined.model, data) == pytest.approx(
        ruined.after.output_error
    )


@pytest.mark.parametrize(("grades", "metric"), [(2, "auroc"), (4, "spearman")])
def test_a_reranker_goes_by_its_order_and_keeps_its_scale(grades, metric):
    """Its logits have no R² on grades, and shrinking them to nothing would raise that."""
    case = problem("binary")
    arrays = {name: x for name, x in case.arrays.items() if name[0] == "x"}
    arrays |= {
        f"y{n[1:]}": (x[:, :3].sum(1) + 0.5).clamp(0, grades - 1).long() for n, x in arrays.items()
    }
    data, model = secateur.load_dataset(arrays), case.model(task="regression")
    good = secateur.run(
        [PRUNE, {"type": "distill", "epochs": 2, "keep": "last"}], model=model, dataset=data
    )
    assert good.before.metrics["r2"] < 0 and good.after.metric == metric
    assert good.warnings == () and good.after.output_error < 0.1
    ruined = secateur.run([BLIND | {"budget": {"macs": 0.005}}], model=model, dataset=data)
    assert ruined.verdict.startswith("A large loss")


def test_a_text_model_at_chance_is_told_that_its_texts_were_cut(tmp_path):
    model = secateur.load_model(kit.save(kit.encoder(id2label=kit.MOODS), tmp_path))
    moods = [mood.lower() for mood in kit.MOODS.values()]
    rows = [{"text": "dull " * 60 + str(n), "label": moods[n % 2]} for n in range(60)]
    with pytest.raises(MismatchError, match="100% were cut to the model's 40 tokens") as refusal:
        secateur.run([PRUNE], model=model, dataset=secateur.load_dataset(rows))
    assert "`mean`" not in str(refusal.value)
