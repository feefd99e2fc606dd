"""A job whose result is a dataset."""

import zipfile

import numpy as np

from tests.service.workload import training


def test_a_condensed_dataset_downloads_and_trains_like_any_other(work, tmp_path):
    client = work.client
    step = {"type": "condense", "images_per_class": 2, "tiles": 4, "method": "random"}
    step |= {"architecture": "convnet:width=8,depth=1", "evaluation": {"seeds": 1, "epochs": 2}}
    job = client.submit([step], dataset=work.dataset)
    result = client.wait(job, timeout=1200)
    assert result.model is None
    assert result.after.top1 == result.steps[0].trials[0].condensed.mean

    made = client.dataset(result.dataset)
    assert (made.status, made.lineage.job, made.lineage.dataset) == ("ready", job.id, work.dataset)
    assert made.files.keys() == {"dataset.zip", "dataset.npz", "grid.png", "splits.npz"}
    with zipfile.ZipFile(client.download(made.id, "dataset.zip", tmp_path)) as archive:
        assert len(archive.namelist()) == made.summary.splits["train"] == 32
    with np.load(client.download(made.id, "dataset.npz", tmp_path)) as arrays:
        assert arrays["x_train"].shape == (32, 3, 4, 4)

    trained = work.run([training(10)], model=work.untrained, dataset=made.id)
    assert (trained.steps[0].images, trained.after.images) == (32, 80)
    assert trained.after.top1 > 0.5
