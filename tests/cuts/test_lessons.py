from unittest.mock import patch

import pytest
import torch

from secateur.compress import lessons
from secateur.spec.training import Distill
from secateur.train.learner import Learner
from tests.speed.rig import trained
from tests.train.lab import colours, context_for


@pytest.mark.parametrize(("seconds", "epochs"), [(18, 2), (1000, 8)])
def test_a_lesson_fills_the_time_at_the_pace_of_its_steps(seconds, epochs):
    """By the clock here a step of 8 images takes a second, and two go to finding that out."""
    now, real = [0.0], Learner.step

    def step(learner, batch):
        now[0] += len(batch) / 8
        return real(learner, batch)

    model, longest = trained(), Distill(epochs=8, images=64)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with patch.object(Learner, "step", step), patch("time.monotonic", lambda: now[0]):
        context = context_for(model, colours())
        lesson = lessons.fitted_lesson(model, model, longest, seconds, context)
    assert lesson.epochs == pytest.approx(epochs)
    torch.testing.assert_close(model.state_dict(), before)
