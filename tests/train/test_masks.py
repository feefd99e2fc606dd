import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from secateur.context import Context
from secateur.evaluation.measures import weight_sparsity
from secateur.loading.models import capture, load_model
from secateur.prune.masks import mask
from secateur.spec.errors import InvalidRequestError
from secateur.spec.masking import Mask
from tests.train.lab import Diary, Interrupted, classifier, context_for, expert, run, same_weights

LAYERS = ["stem.0", "body.0", "head"]


def masked(model, context=None, **options):
    return mask(model, Mask.parse(options), context or Context(source=model))


def zeros(model):
    return {layer: model.tensor(f"{layer}.weight") == 0 for layer in LAYERS}


def linear(*rows):
    layer = nn.Linear(len(rows[0]), len(rows))
    layer.weight.data = torch.tensor(rows, dtype=torch.float)
    return capture(nn.Sequential(layer), torch.zeros(2, len(rows[0])))


@pytest.mark.parametrize("scope", ["global", "layer"])
def test_unstructured_masks_are_those_of_torchs_own_pruning(scope):
    model = classifier()
    theirs = [copy.deepcopy(model.get_submodule(layer)) for layer in LAYERS]
    for group in [theirs] if scope == "global" else [[layer] for layer in theirs]:
        prune.global_unstructured([(m, "weight") for m in group], prune.L1Unstructured, amount=0.7)

    ours, result = masked(model, sparsity=0.7, scope=scope)
    for layer, expected in zip(LAYERS, theirs, strict=True):
        assert torch.equal(ours.tensor(f"{layer}.weight"), expected.weight)
    assert result.sparsity == weight_sparsity(ours) == pytest.approx(0.7, abs=1e-3)
    assert weight_sparsity(model) == 0 and not model.masks


def test_ties_give_the_exact_count_and_no_layer_vanishes():
    assert masked(linear([1] * 4, [-1] * 4), sparsity=0.75)[1].weights[0].masked == 6
    model = classifier()
    model.head.weight.data *= 1e-4
    assert masked(model, sparsity=0.9)[0].head.weight.any()


def test_two_of_four_worked_by_hand():
    model, _ = masked(linear([1, -5, 3, 2, 7, 7, 7, 7], [0, 0, 0, 9, 4, 3, -2, 5]), pattern="2:4")
    assert model.tensor("0.weight").tolist() == [
        [0, -5, 3, 0, 7, 7, 0, 0],
        [0, 0, 0, 9, 4, 0, 0, 5],
    ]


def test_runs_lie_along_the_input_channels_and_other_widths_are_reported():
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 3), nn.ConvTranspose2d(4, 6, 2))
    model, result = masked(capture(net, torch.zeros(2, 3, 8, 8)), pattern="1:4")
    assert (model.masks["1.weight"].view(4, 2, 4, 3, 3).sum(2) == 1).all()
    assert (model.masks["2.weight"].sum(0) == 1).all()
    assert (result.skipped, result.sparsity) == (("0.weight",), 0.75)


def test_columns_go_by_their_norm_and_the_images_own_are_spared():
    model = classifier()
    ours, result = masked(model, pattern="columns", sparsity=0.75, exclude=["head"])
    strongest = model.tensor("body.0.weight").square().sum((0, 2, 3)).topk(2).indices
    live = ours.tensor("body.0.weight").ne(0).any((0, 2, 3)).nonzero().flatten()
    assert set(live.tolist()) == set(strongest.tolist())
    assert [weight.name for weight in result.weights] == ["body.0.weight"]


def test_masks_add_up():
    first, _ = masked(classifier(), pattern="2:4")
    second, result = masked(first, sparsity=0.1, include=["head"])
    assert all(torch.equal(first.masks[name], second.masks[name]) for name in first.masks)
    assert result.sparsity == 0.5


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_present_zeros_hold_through_saving_and_training(optimizer, tmp_path):
    model = copy.deepcopy(expert())
    model.tensor("body.0.weight").data[:, ::3, 1] = 0
    stored = load_model(masked(model)[0].save(tmp_path / "model.safetensors"))
    trained, _ = run(stored, epochs=1, optimizer=optimizer, lr=0.01, keep="last")
    assert all(torch.equal(zeros(trained)[layer], zeros(model)[layer]) for layer in LAYERS)
    assert list(trained.masks) == ["body.0.weight"]
    assert not same_weights(trained, model, 1e-3)


@pytest.mark.parametrize(
    ("options", "goal"),
    [
        ({"sparsity": 0.8}, 0.8),
        ({"pattern": "1:4"}, 0.75),
        ({"pattern": "columns", "sparsity": 0.5}, 0.5),
    ],
)
def test_a_gradual_mask_grows_on_the_cubic_schedule_and_is_delivered_complete(options, goal):
    context = context_for(expert())
    during = {"type": "distill", "epochs": 5, "batch_size": 32, "checkpoint_every": 1}
    model, result = masked(expert(), context, during=during, ramp=0.4, include=["body"], **options)

    stages = [zeros(stage)["body.0"] for stage in context.reporter.checkpoints.values()]
    shares = [stage.float().mean().item() for stage in stages]
    assert shares == pytest.approx(
        [goal * (1 - 0.5**3), *[goal] * 4], abs=0.07 if goal == 0.5 else 1e-3
    )
    assert (stages[0] <= stages[1]).all()
    assert zeros(model)["body.0"].float().mean() == pytest.approx(goal, abs=1e-3)
    assert (result.training.teacher, result.training.kept.iteration >= 8) == ("input", True)


def test_a_gradual_mask_resumes_exactly():
    def attempt(diary):
        context = context_for(expert(), reporter=diary)
        return masked(expert(), context, sparsity=0.8, during={"type": "train", "epochs": 1})[0]

    with pytest.raises(Interrupted):
        attempt(first := Diary(stop_at=4))
    assert same_weights(attempt(Diary(saved=first.saved)), attempt(Diary()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 80}, "write 0.8 for 80%"),
        ({"pattern": "4:2"}, "such as 2:4"),
        ({"pattern": "columns"}, "needs a share"),
        ({"pattern": "2:4", "sparsity": 0.9}, "fixes the sparsity"),
        ({"pattern": "2:4", "include": ["stem"]}, "fits none"),
        ({"sparsity": 0.5, "include": ["stem.1"]}, "fits none"),
    ],
)
def test_bad_options_say_what_to_write(options, message):
    with pytest.raises(InvalidRequestError, match=message):
        masked(classifier(), **options)
