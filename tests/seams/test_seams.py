"""A task, a runtime or an edit of the graph can be added without touching the engine."""

import re
from dataclasses import replace
from pathlib import Path

import grimp
import networkx
import numpy as np
import onnx
import pytest
import torch
from torch import nn

import secateur
from secateur.model.graph import Value, map_leaves
from secateur.reconstruct.calibration import Calibration
from secateur.reconstruct.correspondence import Correspondence
from secateur.reconstruct.reconstruction import reconstruct
from secateur.spec.errors import InvalidRequestError
from secateur.spec.events import Reporter
from secateur.spec.runtimes import RUNTIMES, RuntimeInfo
from secateur.spec.tasks import TASKS, TaskInfo
from tests.train.lab import classifier, context_for


def test_a_job_runs_with_a_toy_task_in_a_toy_runtime(monkeypatch, tmp_path):
    monkeypatch.setitem(
        TASKS, "ordinal", TaskInfo("tests.seams.toy_task:Ordinal", ("classification",))
    )
    monkeypatch.setitem(RUNTIMES, "reference", RuntimeInfo("tests.seams.toy_runtime:Reference"))
    monkeypatch.setenv("SECATEUR_TIMING_SECONDS", "0.1")
    torch.manual_seed(0)
    y = torch.arange(400) % 4
    x = y[:, None] + 0.2 * torch.randn(400, 6)
    data = secateur.load_dataset({"x": x[:300], "y": y[:300], "x_test": x[300:], "y_test": y[300:]})
    net = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
    steps = [
        {"type": "train", "epochs": 10, "lr": 0.02},
        {"type": "prune", "budget": {"macs": 0.5}},
        {"type": "distill", "epochs": 1},
    ]
    model = secateur.capture(net, x[:2], task="ordinal")
    result = secateur.run(steps, model=model, dataset=data, target={"runtime": "reference"})
    right = np.mean((result.model(x[300:])[:, 0].round() == y[300:]).numpy())
    assert (result.after.metric, result.after.score) == ("within_half", right)
    assert result.before.score < 0.5 < 0.9 < right
    assert result.speed.runtime == f"reference {onnx.__version__}"
    assert "within_half" in result.save(tmp_path).read_text()


def test_an_unknown_or_unfitting_name_is_refused_with_the_choices():
    with pytest.raises(InvalidRequestError, match=r"task: .*did you mean 'segmentation'"):
        classifier(task="segmentaton")
    with pytest.raises(InvalidRequestError, match="does not suit segmentation; choose from class"):
        classifier(task="segmentation")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.head = nn.Linear(192, 8), nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        x = self.stem(x.flatten(1))
        return self.head(x + self.branch(x))


@torch.no_grad()
def test_reconstruction_repairs_an_edit_that_it_knows_nothing_of():
    """A linear block can be folded into the head, which a repair after dropping it must find."""
    torch.manual_seed(0)
    teacher = secateur.capture(Residual(), torch.zeros(2, 3, 8, 8))
    _, stem, branch, join, _ = teacher.graph.nodes
    skip = {Value(join.name): Value(stem.name)}
    nodes = tuple(
        replace(node, args=map_leaves(lambda leaf: skip.get(leaf, leaf), dict(node.args)))
        for node in teacher.graph.nodes
        if node not in (branch, join)
    )
    tensors = {name: tensor.clone() for name, tensor in teacher.tensors().items()}
    student = secateur.Model(replace(teacher.graph, nodes=nodes), tensors, teacher.card)
    context = context_for(teacher)
    images = next(context.data.report.batches(50)).main_input
    before = torch.dist(student(images), teacher(images))
    reconstruct(student, teacher, Correspondence(), Calibration.of(teacher, context), 0, Reporter())
    assert torch.dist(student(images), teacher(images)) < 0.05 * before


def test_nothing_outside_the_seams_branches_on_a_name():
    names = "|".join([*TASKS, *RUNTIMES])
    branch = re.compile(  # a node's kind is an operator, and one is called embedding
        rf"""(?<!\.kind )(==|!=|\bin|\bcase) [(\[]?["']({names})["']|["']({names})["'] (==|!=)"""
    )
    root = Path(__file__).parents[2]
    found = [
        str(path.relative_to(root))
        for top in ("src", "app", "workers")
        for path in (root / top).rglob("*")
        if path.suffix in (".py", ".html", ".js")
        and {"tasks", "runtimes", "spec"}.isdisjoint(path.parts)
        and branch.search(path.read_text())
    ]
    assert found == []


def test_no_modules_import_each_other_in_a_circle():
    """grimp sees imports inside functions and under TYPE_CHECKING too."""
    graph = grimp.build_graph("secateur", "secateur_app", "secateur_workers", cache_dir=None)
    edges = [
        (m, other) for m in graph.modules for other in graph.find_modules_directly_imported_by(m)
    ]
    components = networkx.strongly_connected_components(networkx.DiGraph(edges))
    assert [sorted(each) for each in components if len(each) > 1] == []
