"""The loss, divergence, probe and metrics of the tasks for search and for spans, on the GPU."""

import pytest

import secateur
from secateur.spec.tasks import TASKS
from tests.text import cases


@pytest.mark.parametrize("task", cases.METRICS)
def test_each_task(task, on_gpu, tmp_path):
    model = secateur.load_model(cases.save_model(task, tmp_path / "model"))
    dataset = secateur.load_dataset(cases.save_data(task, tmp_path))
    steps = [
        *[{"type": "train", "epochs": 1}] * TASKS[task].learns,
        {"type": "prune", "budget": {"macs": 0.7}, "passes": 0},
        {"type": "distill", "epochs": 1},
    ]
    with on_gpu():
        result = secateur.run(steps, model=model, dataset=dataset)
    assert (result.model.card.task, result.after.metric) == (task, cases.METRICS[task])
    assert result.after.macs <= 0.7 * result.before.macs
    assert 0 <= result.after.score <= 1
