import torch

import secateur
from tests.speed.rig import run, trained
from tests.train.lab import colours


def test_recovery_without_labels_helps_or_leaves_the_model_as_it_was(chip):
    data = colours(labelled=False)
    pruned = run("prune", trained(), budget={"macs": 0.5}).model  # by magnitude, so much is lost
    step = {"type": "distill", "teacher": trained(), "epochs": 2}
    helped = secateur.run([step], model=pruned, dataset=data)
    assert helped.steps[0].kept.divergence < helped.steps[0].start.divergence / 2

    ruinous = secateur.run([step | {"lr": 1.0}], model=helped.model, dataset=data)
    assert ruinous.steps[0].kept.iteration == 0
    assert any("keeps the weights that it came with" in note for note in ruinous.notes)
    torch.testing.assert_close(ruinous.model.state_dict(), helped.model.state_dict())
