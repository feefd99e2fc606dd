"""A search with children, which here are jobs in this process; and what its log holds for."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import secateur
from secateur.compress.children import TrialOrder
from secateur.data.fingerprint import dataset_fingerprint
from secateur.pipeline import execute
from secateur.spec.errors import InvalidRequestError
from secateur.spec.events import Progress, Snapshot, Tried
from secateur.spec.executors import Finished
from secateur.spec.jobs import Job
from tests.cuts.test_plans import assert_same_weights
from tests.speed.rig import run, trained
from tests.train.lab import colours, pictures

SEARCH = {"budget": {"latency": 0.3}, "cuts": ["resolution", "channels"], "images": 32}


class Done(BaseException):
    pass


class Children:
    """An executor with one child, which starts afresh for each task, and is lost with its first."""

    def __init__(self, folder, job, inputs):
        self.folder, self.job, self.inputs = folder, job, inputs
        self.asked, self.finished, self.phases = [], [], []
        self.opened = self.closed = False

    def on_event(self, event):
        self.phases += [event.phase] if isinstance(event, Progress) else []
        if isinstance(event, Snapshot) and self.opened:
            event.save(self.folder / "snapshot")
            self.opened = False

    def open(self, count):
        self.opened = True

    def recruit(self):
        assert (self.folder / "snapshot").exists()

    @property
    def has_room(self):
        return not self.finished

    def submit(self, task):
        self.task = task
        self.asked.append(TrialOrder.model_validate_json(task).move.design)
        if len(self.asked) == 1:
            self.answer(None)
        else:
            with pytest.raises(Done), torch.random.fork_rng():
                execute(self.job, resume=self.folder / "snapshot", parent=self, **self.inputs)
        return "ticket"

    def poll(self):
        finished, self.finished = self.finished, []
        return finished

    def close(self):
        self.closed = True

    def next_task(self):
        if self.finished:
            raise Done
        return self.task

    def answer(self, answer):
        self.finished = [Finished("ticket", answer)]

    def share(self, name, source):
        shutil.copy(source, self.folder / name)

    def fetch(self, name, target):
        return (self.folder / name).exists() and bool(shutil.copy(self.folder / name, target))


def test_children_build_trials_from_the_log_and_the_plan_replays(chip, tmp_path):
    first = {"type": "mask", "sparsity": 0.1}  # so that the search's input is not the job's
    search = {"type": "compress", **SEARCH, "int8": False, "epochs": 2, "workers": 2}
    job, inputs = Job.parse({"steps": [first, search]}), {"model": trained(), "dataset": colours()}
    children = Children(tmp_path, job, inputs)
    result = execute(job, executor=children, on_event=children.on_event, **inputs)

    step, (lost, *delegated) = result.steps[1], children.asked
    asked = [trial.asked for trial in step.log.trials]
    assert children.closed and asked.count(lost) == 1
    assert [asked.count(design) for design in delegated] == [1] * len(delegated)
    (chosen,) = (trial for trial in step.log.trials if list(trial.plan) == step.chosen.plan)
    assert chosen.asked in delegated and "training" not in children.phases  # nor to hand it over
    assert chip.share(result.model, trained()) <= 0.3
    assert_same_weights(secateur.run(result.plan, **inputs).model, result.model)


@pytest.fixture
def first(chip):
    events = []
    options = {**SEARCH, "int8": False, "epochs": 0, "job": {"on_event": events.append}}
    return run("compress", trained(), colours(), workers=3, **options), events


def test_the_log_is_shown_as_it_grows_and_other_hardware_times_its_trials_again(
    first, chip, monkeypatch
):
    result, events = first
    log, shown = result.steps[0].log, [e.log for e in events if isinstance(e, Tried)]
    assert [each.trials for each in shown] == [log.trials[: n + 1] for n in range(len(log.trials))]
    assert (log.metric, log.split, log.samples) == ("top1", "test", 50)

    monkeypatch.setattr("secateur.compress.history.cpu_name", lambda: "a wider chip")
    chip.lanes = 16
    options = {**SEARCH, "int8": False, "epochs": 0, "continue_from": result}
    more = run("compress", trained(), colours(), **options)
    assert not any(trial.scored for trial in more.steps[0].log.trials[1 : len(log.trials)])
    for candidate, model in zip(more.steps[0].frontier, more.models, strict=True):
        assert 1 / candidate.speedup == pytest.approx(chip.share(model, trained()))
    assert chip.share(more.model, trained()) <= 0.3

    arrays = {}
    for seed, (split, count) in enumerate({"train": 128, "val": 32, "test": 50}.items()):
        arrays[f"x_{split}"], arrays[f"y_{split}"] = pictures(count, seed)
    assert dataset_fingerprint(secateur.load_dataset(arrays)) == dataset_fingerprint(colours())
    arrays["y_test"] = np.roll(arrays["y_test"], 1)
    with pytest.raises(InvalidRequestError, match="another dataset"):
        run("compress", trained(), secateur.load_dataset(arrays), **options)


def as_arrays(images, labels, folder):
    return {"x": images, "y": labels}


def as_files(images, labels, folder):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(label) / f"{number}.bmp")  # all of one size
    return folder


def as_stream(images, labels, folder):
    return TensorDataset(torch.tensor(images).permute(0, 3, 1, 2) / 255, torch.tensor(labels))


def as_texts(images, labels, folder):
    rows = (f"it sums to {x.sum()},{y}\n" for x, y in zip(images, labels, strict=True))
    folder.with_suffix(".csv").write_text("text,label\n" + "".join(rows))
    return folder.with_suffix(".csv")


@pytest.mark.parametrize("form", [as_arrays, as_files, as_stream, as_texts])
def test_a_dataset_is_known_by_every_sample_and_label_and_not_by_its_place(form, tmp_path):
    def known_by(name, pixel=0, label=0):
        images, labels = pictures(60, 0)
        images[41, 3, 3, 0] ^= pixel
        labels[17] ^= label
        return dataset_fingerprint(secateur.load_dataset(form(images, labels, tmp_path / name)))

    assert known_by("here") == known_by("there")
    assert len({known_by("same"), known_by("pixel", pixel=1), known_by("label", label=1)}) == 3
