"""The service from end to end, on both set-ups."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

from secateur.client import FailedError, ServiceError
from tests.service.servers import until
from tests.service.workload import NET, training

HALF = {"type": "prune", "budget": {"macs": 0.5}}


@pytest.fixture(scope="module")
def pruned(work):
    job = work.submit([HALF], name="half")
    return job, work.client.wait(job)


def frames(response):
    for block in response.text.strip().split("\n\n"):
        yield dict(line.split(": ", 1) for line in block.splitlines())


def test_the_delivered_file_gives_the_reported_score(work, pruned):
    job, result = pruned
    model = work.client.model(result.model)
    assert {"model.safetensors", "model.pt2", "model.onnx"} <= model.files.keys()
    assert model.macs == result.after.macs <= result.before.macs / 2
    assert (model.name, model.lineage.job, model.lineage.model) == ("half", job, work.trained)

    arrays = np.load(work.data_file)
    images = (arrays["x_test"] / 255 - model.card.mean) / model.card.std
    session = onnxruntime.InferenceSession(work.download(model.id, "model.onnx"))
    (logits,) = session.run(None, {"input": images.transpose(0, 3, 1, 2).astype(np.float32)})
    assert (logits.argmax(1) == arrays["y_test"]).mean() == pytest.approx(result.after.top1)

    info = work.client.job(job)
    assert (info.attempt, info.resumed_from, info.progress.fraction) == (1, 0, 1)
    assert info.created_at <= info.started_at <= info.finished_at


def test_a_job_that_changes_nothing_names_its_input(work):
    assert work.run([{"type": "evaluate"}]).model == work.trained


def test_a_chained_distill_is_taught_by_the_model_before_pruning(work, pruned):
    steps = [{**training(1), "type": "distill"}]
    implied = work.run(steps, model=pruned[1].model)
    named = work.run([{**steps[0], "teacher": work.trained}], model=pruned[1].model)
    assert work.weights(implied.model) == work.weights(named.model)
    assert work.client.model(implied.model).lineage.ancestor == work.trained


def test_checkpoints_are_models(work):
    job = work.submit([training(3, checkpoint_every=1, keep="last")])
    work.client.wait(job)
    kept = list(work.client.checkpoints(job))
    iterations = [model.lineage.iteration for model in kept]
    assert len(kept) >= 2
    assert iterations == [iterations[0] * n for n in range(1, len(kept) + 1)]
    assert work.weights(kept[0].id) != work.weights(kept[1].id)
    assert work.run([{"type": "evaluate"}], model=kept[0].id).after.top1 > 0.5


def test_an_upload_is_described_and_its_original_goes_with_it(work):
    before = work.deployment.blobs()
    upload = work.client.add_model(work.download(work.trained, "model.safetensors"), name="again")
    (original,) = {key for key in work.deployment.blobs() - before if key.startswith("upload")}
    model = work.client.ready(upload)
    # 8x8 outputs of a 3x3 conv from 3 to 8 channels, 4x4 from 8 to 8, and a 32x4 head.
    assert model.macs == 64 * 27 * 8 + 16 * 72 * 8 + 32 * 4
    assert list(model.files) == ["model.safetensors"]
    assert work.client.dataset(work.dataset).summary.splits == {"train": 320, "test": 80}
    work.client.delete(model)
    assert original not in work.deployment.blobs()


def test_an_unreadable_upload_is_invalid_and_fails_the_jobs_that_cite_it(work, tmp_path):
    (path := tmp_path / "weights.pth").write_text("<!DOCTYPE html><html>Sign in</html>")
    upload = work.client.add_model(path, architecture="cifar_resnet20")
    with pytest.raises((FailedError, ServiceError), match=f"{upload.id} is invalid"):
        work.run([{"type": "evaluate"}], model=upload.id)
    model = work.client.model(upload)
    assert (model.status, model.error.code, model.files) == ("invalid", "invalid_model", {})
    assert "weights.pth" in model.error.detail
    with pytest.raises(ServiceError, match=r"model: .* is invalid") as refusal:
        work.submit([{"type": "evaluate"}], model=upload.id)
    assert refusal.value.status == 422


def test_a_budget_out_of_reach_fails_at_the_first_attempt(work):
    job = work.submit([{"type": "prune", "budget": {"macs": 0.001}}])
    with pytest.raises(FailedError) as failure:
        work.client.wait(job)
    assert failure.value.code == "budget_unreachable"
    assert work.client.job(job).attempt == 1
    assert list(work.client.events(job))[-1].level == "error"


def test_a_running_job_can_be_watched_and_cancelled(work, service):
    client = work.client
    teacher = client.add_model(**NET)
    job = work.endless()
    behind = work.submit([{**training(1), "type": "distill", "teacher": teacher.id}])
    until(lambda: client.job(job).progress.eta_seconds)
    (worker,) = client.workers()
    assert (worker.jobs, worker.hardware.gpus) == ((job,), ())

    assert client.ready(teacher).status == "ready"  # checks do not wait behind the job
    assert client.job(behind).waiting_for == "a CPU slot to come free"
    for needed in (work.trained, work.dataset, teacher, job):
        with pytest.raises(ServiceError) as refusal:
            client.delete(needed)
        assert (refusal.value.status, refusal.value.code) == (409, "in_use")

    client.cancel(behind)
    client.delete(teacher)
    assert [client.cancel(job).status for _ in range(2)] == ["cancelled"] * 2
    until(lambda: job not in service.job_processes(), seconds=30)
    assert client.job(behind).started_at is None


def test_the_log_streams_and_resumes(work, service):
    job = work.submit([training(1)])
    url = f"/v1/jobs/{job}/events/stream"
    live = list(frames(service.http.get(url)))
    lines = [json.loads(frame["data"]) for frame in live if "id" in frame]
    assert lines == service.http.get(f"/v1/jobs/{job}/events").json()["data"]
    assert [line["id"] for line in lines] == list(range(1, len(lines) + 1))
    assert (live[-1]["event"], json.loads(live[-1]["data"])["status"]) == ("end", "succeeded")
    resumed = frames(service.http.get(url, headers={"Last-Event-ID": "2"}))
    assert [json.loads(frame["data"]) for frame in resumed if "id" in frame] == lines[2:]


def test_deleting_frees_the_space(work, service):
    job = work.submit([training(1)])
    model = work.client.wait(job).model
    work.client.delete(job)
    assert work.download(model, "model.onnx").stat().st_size
    work.client.delete(model)
    assert not [key for key in service.blobs() if key.startswith(job)]
    assert service.http.get(f"/v1/models/{model}").status_code == 404


def test_data_on_the_servers_disk(work, service):
    root = service.folder / "data"
    shutil.copy(work.data_file, root / "here.npz")
    dataset = work.client.add_dataset(path=str(root / "here.npz"))
    assert work.run([{"type": "evaluate"}], dataset=dataset.id).after.images == 80
    work.client.delete(dataset)
    assert (root / "here.npz").exists()

    (root / "link.npz").symlink_to(work.data_file)
    for outside in (
        work.data_file,
        root / ".." / work.data_file.name,
        root / "link.npz",
        "here.npz",
    ):
        with pytest.raises(ServiceError, match="SECATEUR_DATA_ROOTS"):
            work.client.add_dataset(path=str(outside))


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_two_processes_train_as_one_does(work):
    steps = [training(1, optimizer="sgd", keep="last")]
    # Group norm, because each process's batch norm would see only its own share of a batch.
    model = work.client.add_model(**{**NET, "architecture": "convnet:width=8,depth=1,norm=group"})
    results = [work.run(steps, model=model.id, devices=devices) for devices in (1, 2)]
    one, two = (load_file(work.download(r.model, "model.safetensors")) for r in results)
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=1e-4)


@pytest.mark.parametrize("backing", ["embedded"], indirect=True)
def test_a_real_checkpoint_gives_its_published_score(service, shared):
    options = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    checkpoint = shared / "checkpoints" / "resnet20-12fca82f.th"
    model = service.client.add_model(checkpoint, architecture="cifar_resnet20", **options)
    dataset = service.client.add_dataset(shared / "data" / "cifar10.zip")
    job = service.client.submit([{"type": "evaluate"}], model=model, dataset=dataset)
    assert service.client.wait(job, timeout=900).after.top1 == 0.9173
