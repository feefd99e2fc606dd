"""Measured budgets, int8 and frontiers over HTTP."""

import onnxruntime
import pytest

from secateur.client import ServiceError
from secateur.store import searches


@pytest.fixture(scope="module")
def work(_shared_service):
    return _shared_service(None)[1]


def test_each_point_of_a_frontier_is_a_model(work):
    """The service has one slot, so the search does without the children that it may have."""
    step = {"type": "compress", "budget": {"macs": 0.6}, "cuts": ["channels"], "epochs": 0}
    job = work.submit([{**step, "workers": 3}])
    (search,) = work.client.wait(job, timeout=600).steps
    with work.deployment.database.read() as db:
        assert searches.logs(db, job) == {0: search.log.model_dump(mode="json")}
    frontier = search.frontier
    for point in frontier:
        model = work.client.model(point.model)
        assert model.macs == point.macs and "model.onnx" in model.files
    assert len({point.model for point in frontier}) == len(frontier)


def test_a_quantized_model_has_its_int8_file(work):
    result = work.run([{"type": "quantize"}])
    path = work.download(result.model, "model.int8.onnx")
    assert path.stat().st_size == result.steps[0].int8_bytes
    assert onnxruntime.InferenceSession(path).get_outputs()[0].shape == ["batch", 4]


def test_samples_go_out_and_readings_come_back(work):
    samples = (
        work.run([{"type": "profile", "export": True, "samples": 8, "align": 1}]).steps[0].samples
    )
    # The imaginary phone spends a millijoule on each kilobyte of the file.
    sizes = [work.client.model(sample.model).files["model.onnx"].size for sample in samples]
    readings = [
        {"sample": s.name, "energy_mj": n / 1e3} for s, n in zip(samples, sizes, strict=True)
    ]
    steps = [
        {"type": "profile", "readings": readings},
        {"type": "prune", "budget": {"energy": 0.8}},
    ]
    result = work.run(steps)
    assert not result.steps[1].costs[0].measured
    assert work.client.model(result.model).files["model.onnx"].size < 0.85 * sizes[0]


def test_what_no_worker_can_measure_is_refused_at_once(work):
    jobs = len(list(work.client.jobs()))
    with pytest.raises(ServiceError, match="no worker has 1024 core") as refusal:
        work.submit([{"type": "prune", "budget": {"latency": 0.5}}], target={"threads": 1024})
    assert refusal.value.code == "no_meter" and len(list(work.client.jobs())) == jobs
