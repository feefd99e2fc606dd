import pickle
import stat
import tarfile
import zipfile
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secateur.data import archives
from secateur.data.loading import load_dataset
from secateur.spec.errors import InvalidDatasetError, InvalidRequestError
from tests.data.saving import PETS, PETS_SEEN, flat, folder, seen, tarred, zipped

CONTAINERS = {
    "folder": folder,
    "zip": zipped,
    "stored zip": partial(zipped, method=zipfile.ZIP_STORED),
    "bzip2 zip": partial(zipped, method=zipfile.ZIP_BZIP2),
    "lzma zip": partial(zipped, method=zipfile.ZIP_LZMA),
    "tar": tarred,
    "tar.gz": partial(tarred, mode="w:gz"),
    "tar.xz": partial(tarred, mode="w:xz"),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_dataset_even_after_pickling(tmp_path, container):
    dataset = load_dataset(CONTAINERS[container](tmp_path, PETS))
    assert seen(dataset) == PETS_SEEN
    assert seen(pickle.loads(pickle.dumps(dataset))) == PETS_SEEN


def test_a_folder_that_holds_one_archive_is_that_archive(tmp_path):
    zipped(tmp_path, PETS).rename(tmp_path / "pets.zip")
    assert seen(load_dataset(tmp_path)) == PETS_SEEN


def test_utf8_names_without_their_flag(tmp_path):
    path = zipped(tmp_path, {f"{name}/{i}.png": flat(i) for name in ("cafXX", "b") for i in (0, 1)})
    path.write_bytes(path.read_bytes().replace(b"cafXX", "café".encode()))
    assert load_dataset(path).summary.classes == ("b", "café")


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize(
    "name", ["../x.png", "a/../../x.png", "..\\x.png", "{}/x.png", "C:\\x.png"]
)
def test_paths_that_leave_the_archive_are_refused(tmp_path, pack, name):
    (inner := tmp_path / "inner").mkdir()
    path = pack(inner, PETS | {name.format(tmp_path): flat(0)})
    with pytest.raises(InvalidDatasetError, match="leads outside"):
        load_dataset(path)
    assert sorted(tmp_path.rglob("*")) == [inner, path]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_in_a_tar_are_refused(tmp_path, kind):
    entry = tarfile.TarInfo("train/cat/link.png")
    entry.type, entry.linkname = kind, "train/cat/0.png"
    with tarfile.open(path := tarred(tmp_path, PETS), "a") as archive:
        archive.addfile(entry)
    with pytest.raises(InvalidDatasetError, match=r"link\.png' is a link"):
        load_dataset(path)


def test_links_in_a_zip_or_a_folder_are_refused(tmp_path):
    entry = zipfile.ZipInfo("train/cat/link.png")
    entry.external_attr = stat.S_IFLNK << 16
    (folder(tmp_path, PETS) / entry.filename).symlink_to("0.png")
    for path in (zipped(tmp_path, PETS | {entry: b"0.png"}), tmp_path / "folder"):
        with pytest.raises(InvalidDatasetError, match=r"link\.png' is a link"):
            load_dataset(path)


@pytest.mark.parametrize("container", ["zip", "lzma zip", "tar", "tar.gz"])
@pytest.mark.parametrize(("limit", "value"), [("BYTES", "10KB"), ("FILES", "6")])
def test_limits_name_their_setting(tmp_path, monkeypatch, container, limit, value):
    monkeypatch.setenv(f"SECATEUR_MAX_DATASET_{limit}", value)
    assert seen(load_dataset(CONTAINERS[container](tmp_path, PETS))) == PETS_SEEN
    with pytest.raises(InvalidDatasetError, match=f"SECATEUR_MAX_DATASET_{limit}"):
        load_dataset(CONTAINERS[container](tmp_path, PETS | {"zeros": bytes(10_000)}))


def test_an_archive_that_expands_implausibly_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_RATIO_FROM", 2**20)
    with pytest.raises(InvalidDatasetError, match="200 times its size"):
        load_dataset(zipped(tmp_path, PETS | {"zeros": bytes(2**22)}))


def test_a_member_larger_than_it_states_is_not_expanded(tmp_path):
    with zipfile.ZipFile(tmp_path / "upload", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cat/0.png", flat(0) + bytes(2**20))
        archive.infolist()[0].file_size = 100
    with pytest.raises(InvalidDatasetError, match="damaged in the archive"):
        load_dataset(tmp_path / "upload")


def test_a_tar_header_is_never_expanded_without_bound(tmp_path):
    with pytest.raises(InvalidDatasetError, match="impossible size"):
        load_dataset(tarred(tmp_path, {"a" * 2**21: b""}, "w:gz"))


def test_a_setting_that_makes_no_sense(tmp_path, monkeypatch):
    monkeypatch.setenv("SECATEUR_LOADER_WORKERS", "many")
    with pytest.raises(InvalidRequestError, match="loader_workers"):
        load_dataset(zipped(tmp_path, PETS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"Rar!\x1a\x07", "RAR"),
        (flat(0), "not a zip"),
    ],
)
def test_other_files_are_told_what_they_are(tmp_path, content, message):
    (tmp_path / "upload").write_bytes(content)
    with pytest.raises(InvalidDatasetError, match=message):
        load_dataset(tmp_path / "upload")


def test_a_missing_path_and_archives_inside_archives(tmp_path):
    with pytest.raises(InvalidDatasetError, match="No such file"):
        load_dataset(tmp_path / "absent.zip")
    with pytest.raises(InvalidDatasetError, match="unpack those first"):
        load_dataset(zipped(tmp_path, {"train.zip": b"", "test.zip": b""}))


@pytest.mark.parametrize(("container", "size"), [("zip", 500), ("tar.gz", 200), ("tar", 3072)])
def test_an_archive_cut_short_is_refused(tmp_path, container, size):
    path = CONTAINERS[container](tmp_path, PETS)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(InvalidDatasetError, match="cut short"):
        load_dataset(path)


@settings(max_examples=150)
@given(
    st.sampled_from(sorted(set(CONTAINERS) - {"folder"})), st.integers(0, 999), st.integers(0, 7)
)
def test_a_flipped_bit_gives_a_dataset_or_a_plain_error(tmp_path, container, place, bit):
    path = CONTAINERS[container](tmp_path, PETS)
    data = bytearray(path.read_bytes())
    data[len(data) * place // 1000] ^= 1 << bit
    path.write_bytes(data)
    try:
        found = seen(load_dataset(path))
    except InvalidDatasetError:
        return
    assert {level for split in found.values() for level in split} <= {10, 11, 12, 20, 21, 22}
