import io

import numpy as np
import pytest
import torch

from secateur.data.feed import IGNORE
from secateur.data.loading import load_dataset
from secateur.spec.errors import InvalidDatasetError, MismatchError
from tests.data.saving import as_bytes, feed_of, noise, unpack, whole, zipped

X, Y = noise(6, 8, 8, 3), np.array([0, 1, 2, 2, 1, 0])


def npz(*arrays, **named):
    stream = io.BytesIO()
    np.savez_compressed(stream, *arrays, **named)
    return stream.getvalue()


def report(dataset, input_size=(3, 8, 8), **fields):
    return whole(feed_of(dataset, input_size, **fields).report)


@pytest.mark.parametrize(
    "content",
    [
        npz(x=X, y=Y),
        npz(X, Y),
        npz(images=X, labels=Y[:, None]),
        npz(X_train=X[:2], Y_train=Y[:2], X_test=X, Y_test=Y),
        npz(train_images=X[:2], train_labels=Y[:2], val_images=X, val_labels=Y),
        npz(data=X.transpose(0, 3, 1, 2), target=np.eye(3)[Y]),
        npz(x=X, y=Y - 1),
        npz(x_train=X, y_train=Y, x_test=X / 255, y_test=Y),
        npz(x=X / 255, y=Y.astype(float)),
        npz(x=(X / 255).astype(">f4"), y=Y.astype(">i2")),
        npz(x=X.astype(np.int64), y=np.array(["ant", "bee", "cat"])[Y]),
        npz(x=np.asfortranarray(X), y=Y, class_names=["z", "y", "x"]),
    ],
    ids=range(12),
)
def test_ways_to_save_the_same_arrays(tmp_path, content):
    (tmp_path / "upload").write_bytes(content)
    images, labels = unpack(report(load_dataset(tmp_path / "upload", test_share=1)))
    np.testing.assert_array_equal(as_bytes(images), X)
    assert labels.tolist() == Y.tolist()


def test_one_npz_for_each_split(tmp_path):
    files = {"d/train.npz": npz(x=X, y=Y, classes=["a", "b", "c"]), "d/test.npz": npz(X[:2], Y[:2])}
    summary = load_dataset(zipped(tmp_path, files)).summary
    assert (summary.splits, summary.classes) == ({"train": 6, "test": 2}, ("a", "b", "c"))


@pytest.mark.parametrize(
    ("shape", "input_size"),
    [((5,), (5,)), ((3, 20), (3, 20)), ((20,), (1, 20)), ((16, 16), (16, 16)), ((2, 5), (10,))],
)
@pytest.mark.parametrize("low", [-50, 0])
def test_vectors_and_signals_reach_the_model_unchanged(shape, input_size, low):
    x = torch.rand(6, *shape, generator=torch.Generator().manual_seed(0)) * 100 + low
    split = feed_of(load_dataset({"x_test": x, "y_test": Y}), input_size, weights="random").report
    torch.testing.assert_close(whole(split, augment=True).main_input, x.view(6, *input_size))


def test_grey_images_serve_a_colour_model_and_an_mlp():
    dataset = load_dataset({"x_test": X[..., 0], "y_test": Y})
    np.testing.assert_array_equal(as_bytes(report(dataset).main_input), X[..., [0, 0, 0]])
    np.testing.assert_allclose(
        report(dataset, (64,)).main_input, X[..., 0].reshape(6, 64) / 255, 1e-6
    )


def test_images_that_are_normalised_already_are_not_normalised_again():
    x = torch.linspace(-2, 2, 6 * 192).view(6, 3, 8, 8)
    fields = {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    torch.testing.assert_close(report(load_dataset({"x_test": x}), **fields).main_input, x)
    raw = load_dataset({"x_test": x}, normalized=False)
    torch.testing.assert_close(report(raw, **fields).main_input, (x - 0.5) / 0.25)


@pytest.mark.parametrize("void", [-1, -100, 255])
def test_masks_with_unlabelled_pixels(void):
    masks = noise(6, 8, 8).astype(int) % 3
    dataset = load_dataset({"x_test": X, "y_test": np.array([0, 1, void])[masks]})
    np.testing.assert_array_equal(report(dataset).labels, np.array([0, 1, IGNORE])[masks])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"foo": X}, "no inputs among the arrays 'foo'"),
        ({"x": X, "y": Y[:5]}, "6 inputs, and labels of shape"),
        ({"x": X, "y": Y * np.nan}, "labels hold NaN"),
        ({"x": X, "y": noise(6, 4, 4)}, "one label for each pixel"),
        ({"x": X, "images": X}, "second array"),
        ({"x": X[:0], "y": Y[:0]}, "one sample along the first axis"),
        ({"x_train": X, "x_test": X * np.nan}, "NaN"),
        ({"x": [[1, 2], [3]]}, "one shape"),
    ],
)
def test_arrays_that_make_no_dataset(arrays, message):
    with pytest.raises(InvalidDatasetError, match=message):
        load_dataset(arrays)


def test_objects_are_never_unpickled(tmp_path):
    (tmp_path / "upload").write_bytes(npz(x=X, y=Y.astype(object)))
    with pytest.raises(InvalidDatasetError, match="not of Python objects"):
        load_dataset(tmp_path / "upload")


def test_an_array_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("SECATEUR_MAX_FILE_BYTES", "10KB")
    content = npz(x=np.zeros((100, 100)))
    (tmp_path / "bare").write_bytes(content)
    for path in (tmp_path / "bare", zipped(tmp_path, {"data.npz": content})):
        with pytest.raises(InvalidDatasetError, match="SECATEUR_MAX_FILE_BYTES"):
            load_dataset(path)


@pytest.mark.parametrize(
    ("shape", "input_size", "message"),
    [
        ((20, 3), (3, 20), "move the channel axis first"),
        ((5,), (6,), "check input_size"),
        ((5, 8, 8), (3, 8, 8), "takes 3 channels"),
    ],
)
def test_samples_that_do_not_fit_the_model(shape, input_size, message):
    with pytest.raises(MismatchError, match=message):
        feed_of(load_dataset({"x": np.zeros((6, *shape)), "y": Y}), input_size)


@pytest.mark.parametrize("top", [1.9, 5, 255, 4000])
def test_floats_reach_the_model_as_given(top):
    x = np.float32(X.transpose(0, 3, 1, 2) / 255 * top)
    data = load_dataset({"x_test": x, "y_test": x[:, :, ::-1]})
    images, targets = unpack(report(data))
    np.testing.assert_array_equal(images, x)
    np.testing.assert_array_equal(targets, x[:, :, ::-1])


def test_floats_past_one_need_their_scale_for_a_mean_that_is_for_pixels():
    x, fields = np.float32(X.transpose(0, 3, 1, 2)), {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    with pytest.raises(MismatchError, match=r"pixel_max=255.*normalized=True"):
        report(load_dataset({"x_test": x}), **fields)
    scaled = report(load_dataset({"x_test": x}, pixel_max=255), **fields)
    np.testing.assert_allclose(scaled.main_input, (x / 255 - 0.5) / 0.25, atol=1e-6)
    own = report(load_dataset({"x_test": x}), mean=(128,) * 3, std=(64,) * 3)
    np.testing.assert_allclose(own.main_input, (x - 128) / 64)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_a_channels_last_model_gets_arrays_and_masks_unaugmented(axes):
    x, masks = np.float32(X / 100), X[..., 0] % 3
    feed = feed_of(load_dataset({"x_test": x.transpose(axes), "y_test": masks}), (8, 8, 3))
    images, labels = unpack(whole(feed.report, augment=True))
    np.testing.assert_array_equal(images, x)
    np.testing.assert_array_equal(labels, masks)
