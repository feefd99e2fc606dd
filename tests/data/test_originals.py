import gzip
import hashlib
import io
import os
import pickle
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from scipy.io import savemat

from secateur.data import downloads
from secateur.data.loading import load_dataset
from secateur.spec.datasets import Source
from secateur.spec.errors import InvalidDatasetError
from tests.data.saving import (
    as_bytes,
    feed_of,
    flat,
    folder,
    noise,
    seen,
    tarred,
    unpack,
    whole,
    zipped,
)

X, Y = noise(4, 32, 32, 3), [3, 0, 9, 3]
PLANES = X.transpose(0, 3, 1, 2).reshape(4, -1)
NAMES = [f"kind_{letter}" for letter in "jihgfedcba"]


def idx(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


MNIST = {
    f"{split}-{name}-ubyte.gz": gzip.compress(idx(array))
    for split in ("train", "t10k")
    for name, array in (("images-idx3", X[..., 0]), ("labels-idx1", Y))
}


def assert_holds(dataset, images, names):
    feed = feed_of(dataset, (images.shape[3], 32, 32))
    found, labels = unpack(whole(feed.report))
    np.testing.assert_array_equal(as_bytes(found), images)
    assert [feed.card.classes[label] for label in labels] == [names[label] for label in Y]


def test_idx_files_packed_or_not_or_both(tmp_path):
    plain = {name.removesuffix(".gz"): gzip.decompress(data) for name, data in MNIST.items()}
    for files in (MNIST, plain, MNIST | plain):
        assert_holds(load_dataset(zipped(tmp_path, files)), X[..., :1], "0123456789")


def test_all_of_fashion_mnist_from_debians_package():
    path = Path("/usr/share/datasets/fashion-mnist")
    if not path.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install dataset-fashion-mnist")
    summary = load_dataset(path).summary
    assert summary.splits == {"train": 60_000, "test": 10_000}
    assert summary.class_counts["test"] == (1000,) * 10
    assert summary.classes[9] == "Ankle boot"
    assert (*summary.mean, *summary.std) == pytest.approx((0.2860, 0.3530), abs=0.01)


def python2_batch(key):
    """A batch with the opcodes of the published ones, whose strings are plain bytes."""

    def text(data):
        return b"T" + struct.pack("<I", len(data)) + data

    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x04M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89%btb" % text(PLANES.tobytes())
    )
    labels = b"](" + b"".join(b"K" + bytes([label]) for label in Y) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(key.encode()) + labels + b"u."


def rows(*columns):
    return np.column_stack([*columns, PLANES]).astype(np.uint8).tobytes()


def cifar10(batch):
    names = pickle.dumps({"label_names": NAMES}, 2)
    return {
        "data_batch_1": batch,
        "data_batch_2": batch,
        "test_batch": batch,
        "batches.meta": names,
    }


CIFAR = {
    "10": cifar10(python2_batch("labels")),
    "10, protocol 4": cifar10(pickle.dumps({"data": PLANES, "labels": Y}, 4)),
    "100": dict.fromkeys(["train", "test"], python2_batch("fine_labels"))
    | {"meta": pickle.dumps({"fine_label_names": NAMES, "coarse_label_names": ["x"]}, 2)},
    "10, binary": dict.fromkeys(["data_batch_1.bin", "test_batch.bin"], rows(Y))
    | {"batches.meta.txt": "\n".join(NAMES).encode()},
    "100, binary": dict.fromkeys(["train.bin", "test.bin"], rows([1] * 4, Y))
    | {"fine_label_names.txt": "\n".join(NAMES).encode()},
}


@pytest.mark.parametrize("version", CIFAR)
def test_cifar(tmp_path, version):
    files = {f"cifar/{name}": data for name, data in CIFAR[version].items()}
    assert_holds(load_dataset(tarred(tmp_path, files, "w:gz")), X, NAMES)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_cifar_that_was_loaded_as_bytes_and_saved_again(tmp_path, protocol):
    files = cifar10(pickle.dumps({b"data": PLANES, b"labels": Y}, protocol))
    files["batches.meta"] = pickle.dumps({b"label_names": [n.encode() for n in NAMES]}, protocol)
    assert_holds(load_dataset(zipped(tmp_path, files)), X, NAMES)


def test_a_batch_that_is_cut_short_is_named(tmp_path):
    files = cifar10(python2_batch("labels")) | {"data_batch_2": python2_batch("labels")[:-99]}
    with pytest.raises(InvalidDatasetError, match=r"data_batch_2 .*cut short.*download it again"):
        load_dataset(zipped(tmp_path, files))


def test_a_batch_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    batch = pickle.dumps({"data": PLANES, "labels": Y, "batch_label": Maker()}, 4)
    assert_holds(load_dataset(zipped(tmp_path, cifar10(batch))), X, NAMES)
    assert not (tmp_path / "made").exists()


def test_svhn_calls_zero_ten(tmp_path):
    stream = io.BytesIO()
    savemat(stream, {"X": X.transpose(1, 2, 3, 0), "y": np.array([[3], [10], [9], [3]])})
    files = dict.fromkeys(["train_32x32.mat", "test_32x32.mat"], stream.getvalue())
    assert_holds(load_dataset(folder(tmp_path, files)), X, "0123456789")
    assert_holds(load_dataset(tmp_path / "folder/test_32x32.mat", test_share=1), X, "0123456789")


def test_tiny_imagenet(tmp_path):
    files = {
        "train/n01443537/images/n01443537_0.JPEG": flat(1),
        "train/n01443537/n01443537_boxes.txt": b"n01443537_0.JPEG\t0\t0\t8\t8",
        "train/n01629819/images/n01629819_0.JPEG": flat(2),
        "val/images/val_0.JPEG": flat(3),
        "val/val_annotations.txt": b"val_0.JPEG\tn01629819\t0\t0\t8\t8\n",
        "test/images/test_0.JPEG": flat(4),
    }
    dataset = load_dataset(zipped(tmp_path, {f"tiny/{name}": data for name, data in files.items()}))
    assert seen(dataset) == {
        "train": {1: "n01443537", 2: "n01629819"},
        "val": {3: "n01629819"},
        "test": {4: None},
    }


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("train-images-idx3-ubyte", idx(X[..., 0])[:-9]),
        ("train-images-idx3-ubyte.gz", gzip.compress(idx(X[..., 0]))[:99]),
        ("data_batch_1", python2_batch("labels")[:99]),
        ("data_batch_1.bin", rows(Y)[:-9]),
        ("train_32x32.mat", b"<html>"),
    ],
    ids=range(5),
)
def test_a_damaged_original_is_named(tmp_path, name, data):
    with pytest.raises(InvalidDatasetError, match=f"{name} cannot be read as"):
        load_dataset(zipped(tmp_path, {name: data}))


@pytest.mark.parametrize("source", get_args(Source))
def test_every_source_has_addresses_and_checksums(source):
    entries = downloads.catalogue(source)
    assert entries
    assert all(url.startswith("http") and len(md5) == 32 for url, md5 in entries)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder behind a local server, which has a small MNIST under the real file names."""
    served = folder(tmp_path, {f"mnist/{name}": data for name, data in MNIST.items()})
    entries = [
        entry._replace(md5=hashlib.md5(MNIST[entry.url.rpartition("/")[2]]).hexdigest())
        for entry in downloads.catalogue("mnist")
    ]
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(downloads, "catalogue", lambda source: entries)
        monkeypatch.setenv("SECATEUR_DATASET_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("SECATEUR_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served / "mnist"
        server.shutdown()


def test_a_download_is_fetched_once(mirror):
    assert_holds(load_dataset(source="mnist"), X[..., :1], "0123456789")
    for path in mirror.iterdir():
        path.unlink()
    assert load_dataset(source="mnist").summary.splits == {"train": 4, "test": 4}


def test_a_failed_download_leaves_nothing_and_can_be_tried_again(mirror, tmp_path):
    path = mirror / "train-images-idx3-ubyte.gz"
    path.unlink()
    with pytest.raises(InvalidDatasetError, match="404"):
        load_dataset(source="mnist")
    path.write_bytes(b"something else")
    with pytest.raises(InvalidDatasetError, match="checksum is wrong"):
        load_dataset(source="mnist")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    path.write_bytes(MNIST[path.name])
    assert load_dataset(source="mnist").summary.splits == {"train": 4, "test": 4}
