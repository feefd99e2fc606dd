import zipfile
from copy import deepcopy

import numpy as np
import pytest
from PIL import Image

import secateur
from secateur.condense import expert
from secateur.condense.evaluation import CondensedEvaluator
from secateur.condense.pools import members
from secateur.pipeline import execute
from secateur.spec.condensation import Evaluation
from secateur.spec.errors import DivergedError
from secateur.spec.events import Point, Progress, Snapshot
from secateur.spec.jobs import Job
from tests.condense.samples import NAMES, TINY, arrays, condense, insects, pixels, prepared, step
from tests.train import lab

QUICK = {"seeds": 2, "epochs": 20, "augment": False}


@pytest.fixture(autouse=True)
def brief_experts(monkeypatch):
    monkeypatch.setattr(expert, "_TRAINING_IMAGES", 400)


def untrained():
    return secateur.load_model(architecture=TINY, input_size=(3, 8, 8), num_classes=3)


@pytest.fixture(scope="module")
def trained():
    return secateur.run(
        [{"type": "train", "epochs": 4}], model=untrained(), dataset=insects()
    ).model


@pytest.fixture(scope="module")
def tiled():
    return condense(insects(size=(12, 16)), method="random", images_per_class=2, tiles=4)


@pytest.mark.parametrize("method", ["expert", "dm"])
def test_matching_features_turns_noise_into_better_teachers_than_real_images(method):
    options = {"start": "noise", "iterations": 30, "lr": 0.3, "augment": False}
    [trial] = condense(method=method, evaluation=QUICK, **options).steps[0].trials
    assert trial.condensed.mean > trial.random.mean + 0.05
    assert trial.random.mean > 0.45  # where chance is a third


@pytest.mark.parametrize("method", ["dc", "dsa"])
def test_matching_gradients_beats_a_random_pick(method):
    result = condense(method=method, iterations=30, lr=3, evaluation=QUICK)
    [trial] = result.steps[0].trials
    assert trial.condensed.mean > trial.random.mean + 0.1
    assert trial.condensed.std == pytest.approx(np.std(trial.condensed.runs, ddof=1))
    assert (result.before.top1, result.after.top1) == (trial.random.mean, trial.condensed.mean)
    assert (result.model, result.after.split, result.after.images) == (None, "test", 150)


@pytest.mark.parametrize("method", ["random", "kmeans"])
def test_baselines_are_distinct_real_images_of_their_class(method, trained):
    result, real = condense(method=method, images_per_class=7, model=trained), arrays()
    labels = {image.tobytes(): y for image, y in zip(real["x_train"], real["y_train"], strict=True)}
    chosen = [image.tobytes() for image in pixels(result)]
    assert [labels[image] for image in chosen] == [0] * 7 + [1] * 7 + [2] * 7
    assert len(set(chosen)) == 21


def test_the_test_images_never_steer():
    other = arrays() | {"x_test": arrays(noise=5)["x_test"]}
    results = [condense(data, iterations=2) for data in (insects(), secateur.load_dataset(other))]
    assert np.array_equal(*map(pixels, results))


def test_a_trained_model_is_the_expert_and_is_left_alone():
    """This one takes larger images, has batch norm, and knows more classes in another order."""
    model = lab.classifier(side=12, classes=["fly", "moth", "bee", "ant"], mean=[0.5], std=[0.3])
    model = secateur.run([{"type": "train", "epochs": 2}], model=model, dataset=insects()).model
    result = condense(model=model, iterations=3)
    assert result.steps[0].expert == "model"
    assert lab.same_weights(result.model, model)
    assert condense(model=untrained(), method="kmeans").steps[0].expert == "trained"


def test_a_model_at_chance_is_no_expert(trained):
    muddled = deepcopy(trained)
    muddled.card = trained.card.model_copy(update={"classes": ("bee", "fly", "ant")})
    result = condense(model=muddled, method="kmeans")
    assert result.steps[0].expert == "trained"
    assert "cannot tell these classes apart" in result.notes[-1]


@pytest.mark.parametrize("method", ["expert", "dsa", "dm"])
def test_grey_oblong_images_with_batch_norm_and_as_many_as_there_are(method):
    dataset = insects(size=(9, 15), channels=1, train=3)
    options = {"architecture": TINY + ",norm=batch", "iterations": 1, "tiles": 4}
    options |= {"matching_steps": 2, "network_steps": 1} if method == "dsa" else {}
    result = condense(dataset, method=method, images_per_class=3, **options)
    assert (pixels(result).shape, pixels(result).dtype) == ((36, 1, 4, 7), np.uint8)


def test_the_three_files(tiled, tmp_path):
    with zipfile.ZipFile(tiled.dataset.save(tmp_path / "small.zip")) as archive:
        names = archive.namelist()
        tiles = [np.asarray(Image.open(archive.open(name))) for name in names]
    assert names == [f"train/{name}/{n:05}.png" for name in NAMES for n in range(8)]
    assert np.array_equal(np.stack(tiles).transpose(0, 3, 1, 2), pixels(tiled))
    assert pixels(tiled).size == 3 * 2 * (3 * 12 * 16)

    with np.load(tiled.dataset.save(tmp_path / "small.npz")) as saved:
        assert sorted(saved) == ["classes", "x_train", "y_train"]
        assert np.array_equal(saved["x_train"], pixels(tiled))
    for name in ("small.zip", "small.npz"):
        assert secateur.load_dataset(tmp_path / name).summary.classes == NAMES

    grid = np.asarray(Image.open(tiled.dataset.save(tmp_path / "small.png")))
    assert grid.shape == (3 * 8 + 2, 8 * 10 + 2, 3)
    assert np.array_equal(grid[10:16, 22:30], tiles[8 + 2])


def test_classes_that_are_numbers_keep_their_labels(tmp_path):
    numbered = arrays(train=5)
    del numbered["classes"]
    numbered |= {key: 3 * numbered[key] + 1 for key in ("y_train", "y_test")}
    path = secateur.load_dataset(numbered).save(tmp_path / "numbers.npz")
    assert np.array_equal(np.load(path)["y_train"], numbered["y_train"])
    assert secateur.load_dataset(path).summary.classes == ("1", "4", "7")


def test_saving_keeps_class_names_inside_the_zip_and_refuses_the_rest(tiled, tmp_path):
    odd = secateur.load_dataset(arrays(train=1) | {"classes": np.array(["../a", "b/c", "b_c"])})
    with zipfile.ZipFile(odd.save(tmp_path / "odd.zip")) as archive:
        assert [name.split("/")[1] for name in archive.namelist()] == ["_._a", "b_c", "b_c_"]
    for dataset, path, message in [
        (tiled.dataset, "small.tar", "must end in"),
        (tiled.dataset, "no/small.zip", "cannot be written"),
        (lab.regions(), "masks.zip", "each with a class"),
    ]:
        with pytest.raises(secateur.SecateurError, match=message):
            dataset.save(tmp_path / path)
    assert [path.name for path in tmp_path.iterdir()] == ["odd.zip"]


def test_later_steps_learn_from_every_tile_and_are_scored_on_real_images(trained):
    first = step(method="random", images_per_class=2, tiles=4)
    result = secateur.run([first, {"type": "train"}], model=untrained(), dataset=insects())
    assert (result.steps[1].images, result.after.images) == (24, 150)
    chained = secateur.run(
        [{"type": "distill", "teacher": trained}], model=untrained(), dataset=result.dataset
    )
    assert (chained.steps[0].images, chained.after.images) == (24, 150)
    assert min(result.after.top1, chained.after.top1) > 0.6


@pytest.mark.parametrize(
    "options",
    [{"iterations": 4}, {"method": "dsa", "iterations": 2, "matching_steps": 3}],
    ids=["expert", "dsa"],
)
def test_it_resumes_from_any_phase_to_the_same_result(options, tmp_path):
    evaluation = {"seeds": 1, "epochs": 4}
    job = Job.parse({"steps": [step(evaluation=evaluation, **options)]})
    snapshots, events = {}, []

    def keep(event):
        events.append(event)
        if isinstance(event, Snapshot):
            phase = next(e.phase for e in reversed(events) if isinstance(e, Progress))
            paths = snapshots.setdefault("finished" if event.step_finished else phase, [])
            if len(paths) < 2:
                paths.append(tmp_path / str(len(events)))
                event.save(paths[-1])

    def run(**how):
        return execute(job, model=None, dataset=insects(train=8), **how)

    whole = run(on_event=keep)
    counts = [e.iterations for e in events if isinstance(e, Snapshot) and not e.step_finished]
    assert counts == list(range(1, len(counts) + 1))
    assert [e.iteration for e in events if isinstance(e, Point)][-1] == whole.steps[0].iterations
    assert len(snapshots) == 4 + (whole.steps[0].expert is not None)
    for paths in snapshots.values():
        later = []
        resumed = run(resume=paths[-1], on_event=later.append)
        assert np.array_equal(pixels(resumed), pixels(whole))
        assert resumed.steps[0].trials == whole.steps[0].trials
        assert sum(isinstance(event, Snapshot) for event in later) < len(counts)


def test_the_published_protocol():
    plan, originals, _ = prepared(method="dc")
    jury = CondensedEvaluator(Evaluation(protocol="published"), plan, originals, 0)
    train = jury.training("convnet", 500)
    assert (train.optimizer, train.lr, train.momentum, train.weight_decay) == (
        "sgd",
        0.01,
        0.9,
        5e-4,
    )
    assert (train.epochs, train.milestones, train.gamma, train.batch_size) == (
        1000,
        (0.5,),
        0.1,
        250,
    )
    assert train.augment is False
    assert jury.training("convnet:norm=batch", 10).augment.operations == ("crop", "noise")


def test_pools():
    assert members("itself", "lenet_bn") == ["lenet_bn"]
    assert members("itself_instance_norm", "convnet:norm=batch") == ["convnet:norm=instance"]
    assert members("itself_instance_norm", "small_resnet18_bn_ap") == ["small_resnet18"]
    assert members("width", "convnet:depth=2")[0] == "convnet:depth=2,width=32"
    sizes = {"families": 6, "batch_norm": 6, "depth": 4, "activation": 4, "norm": 5, "pooling": 3}
    assert {pool: len(set(members(pool, "mlp"))) for pool in sizes} == sizes
    result = condense(method="random", evaluation=QUICK | {"architectures": ["mlp", TINY]})
    assert [trial.architecture for trial in result.steps[0].trials] == ["mlp", TINY]


def test_pixels_that_are_not_finite_stop_the_job():
    with pytest.raises(DivergedError, match="not finite at step 2"):
        condense(method="dc", matching_steps=2, network_steps=9, network_lr=1e30)


@pytest.mark.parametrize(
    "dataset, options, message",
    [
        (insects, {"images_per_class": 61}, "'ant' has only 60 training images"),
        (lab.regions, {}, "segmentation masks"),
        (lambda: lab.colours(labelled=False), {}, "no labels"),
        (lambda: secateur.load_dataset({"x": np.eye(20), "y": np.arange(20) % 2}), {}, "pictures"),
        (insects, {"architecture": "convnet:depth=4"}, "depth of at most 3"),
        (insects, {"evaluation": {"architectures": ["lenet"]}, "image_size": [6, 6]}, "too deep"),
        (insects, {"evaluation": {"architectures": ["lenat"]}}, "did you mean 'lenet'"),
        (insects, {"tiles": 16, "image_size": [3, 8]}, "cannot be cut"),
        (insects, {"method": "dm", "distance": "mse"}, "'dm' has no `distance`"),
        (insects, {"images_per_class": 0}, "images_per_class"),
    ],
)
def test_bad_input_is_refused_before_any_work(dataset, options, message):
    events = []
    with pytest.raises(secateur.SecateurError, match=message):
        secateur.run([step(**options)], dataset=dataset(), on_event=events.append)
    assert not events


def test_jobs_that_make_no_sense():
    with pytest.raises(secateur.SecateurError, match="need a model"):
        secateur.run([step(), {"type": "train"}], dataset=insects())
    with pytest.raises(secateur.SecateurError, match="only once"):
        secateur.run([step(), step()], dataset=insects())
    with pytest.raises(secateur.SecateurError, match="needs data"):
        secateur.run([step()])
