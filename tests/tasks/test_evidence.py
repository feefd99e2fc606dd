"""What a result says is true of the files beside it, and of the samples as they were given."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import secateur
from secateur.pipeline import conclusion
from secateur.report.code import array, image
from secateur.report.usage import usages
from secateur.runtimes import ort
from secateur.spec.errors import ExportError, InvalidRequestError
from secateur.spec.speed import Target
from tests.tasks.problems import Ending, problem, run_report_code

RANDOM = np.random.default_rng(0)
PRUNE = {"type": "prune", "budget": {"macs": 0.5}, "passes": 0}
HALF = {"type": "quantize", "precision": "fp16"}


@pytest.fixture(scope="module")
def int8():
    case = problem("binary")
    require = {"max_drop": 0.05, "size_mb": 0.001}
    return secateur.run(
        [{"type": "quantize"}], model=case.model(), dataset=case.data(), require=require
    )


def test_a_folder_holds_one_results_files_plan_and_acceptance(int8, tmp_path):
    report = int8.save(tmp_path).read_text()
    assert int8.accepted is False and [x.partition(":")[0] for x in int8.unmet] == ["size_mb"]
    assert "Not accepted (size_mb" in report and "Not accepted" in int8.verdict
    assert json.loads((tmp_path / "plan.json").read_text()) == [*int8.plan] != []

    later = secateur.run([PRUNE], model=int8.model, dataset=problem("binary").data())
    assert later.before.file == "model.int8.onnx" and later.before.size_mb < later.after.size_mb
    assert later.before.size_mb == pytest.approx(
        (tmp_path / later.before.file).stat().st_size / 1e6
    )
    assert later.before.loss == int8.after.loss != int8.before.loss
    assert "larger" in later.verdict and later.accepted is None
    later.save(tmp_path)
    assert not (tmp_path / "model.int8.onnx").exists()


def test_evidence_is_not_written_beside_other_weights(tmp_path):
    case = problem("binary")
    result = secateur.run([PRUNE], model=case.model(), dataset=case.data())
    next(result.model.parameters()).data[0, 0] += 1
    with pytest.raises(InvalidRequestError, match=r"have changed.*result\.model\.save"):
        result.save(tmp_path)
    assert not [*tmp_path.iterdir()]


def test_a_model_is_exported_once_for_its_check_and_its_delivery(monkeypatch, tmp_path):
    case, exported = problem("binary"), []
    translate = ort.translate_onnx
    monkeypatch.setattr(ort, "translate_onnx", lambda m: exported.append(m) or translate(m))
    result = secateur.run([PRUNE], model=case.model(), dataset=case.data())
    result.model.save(tmp_path / "model.onnx")
    assert len(exported) == 2  # the input's, for its size, and the result's


def test_a_file_that_gives_other_answers_fails_the_job(monkeypatch):
    case = problem("binary")
    other = secateur.capture(Ending(case.net, torch.neg), torch.zeros(2, 8))
    monkeypatch.setattr(conclusion, "deployed_file", lambda _: ort.onnx_file(other))
    with pytest.raises(ExportError, match="on 5 of 5 of your samples, its outputs are off"):
        secateur.run([PRUNE], model=case.model(), dataset=case.data())


def test_code_that_prepares_samples_otherwise_fails_the_job_before_any_step(monkeypatch):
    case, events = problem("binary"), []
    for modality in (array, image):
        monkeypatch.setattr(modality, "normalising", lambda card: ["x = x / 255"])
    with pytest.raises(ExportError, match="the inputs that it prepares are off"):
        secateur.run(
            [PRUNE], model=case.model(mean=[0.1]), dataset=case.data(), on_event=events.append
        )
    assert all(event.step is None for event in events)


def sensitive(*shape):
    """Every pixel matters to it, so a shift of one shows."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 6)), torch.zeros(2, *shape)


@pytest.mark.parametrize(
    ("size", "dtype", "shape", "options"),
    [
        ((23, 17, 3), np.uint8, (3, 12, 12), {"crop": 0.8, "mean": [0.4, 0.5, 0.6], "std": [0.2]}),
        ((12, 12, 3), np.uint8, (3, 12, 12), {"crop": 0.8, "channel_order": "bgr"}),
        ((23, 17, 3), np.uint8, (1, 12, 10), {"resize": "stretch", "crop": 0.75}),
        ((23, 17), np.uint8, (3, 12, 12), {"resize": "letterbox", "interpolation": "bicubic"}),
        ((12, 12), np.uint16, (1, 12, 12), {}),
        ((12, 12), np.uint8, (144,), {}),
    ],
)
def test_the_reports_code_takes_an_image_file_to_the_scored_outputs(
    size, dtype, shape, options, tmp_path
):
    random = np.random.default_rng(0)
    (tmp_path / "test").mkdir()
    for n in range(4):
        image = Image.fromarray(random.integers(np.iinfo(dtype).max, size=size, dtype=dtype))
        image.save(tmp_path / "test" / f"{n}.png")
    data = secateur.load_dataset(tmp_path, layout="unlabelled")
    model, seen = secateur.capture(*sensitive(*shape), **options), []

    def watch(outputs, _):
        seen.append(outputs[0])
        return 0.0

    result = secateur.run([HALF], model=model, dataset=data, metric=watch)
    found = run_report_code(result, tmp_path, tmp_path / "test" / "0.png")["outputs"][0]
    assert min(np.abs(found - each.numpy()).max() for each in seen) < 0.03  # a grey level


@pytest.mark.parametrize(
    ("x", "shape", "options"),
    [
        (np.float32(255 * RANDOM.random((4, 6, 6, 3))), (3, 6, 6), {}),
        (np.float32(80 * RANDOM.random((4, 3, 6, 6))), (6, 6, 3), {"pixel_max": 80.5}),
        (RANDOM.integers(256, size=(4, 6, 6, 4), dtype=np.uint8), (4, 6, 6), {}),
    ],
)
def test_the_reports_code_takes_an_array_as_it_was_given(x, shape, options, tmp_path):
    net, example = sensitive(*shape)
    data = secateur.load_dataset({"x_test": x}, **options)
    result = secateur.run([HALF], model=secateur.capture(net, example), dataset=data)
    white = options.get("pixel_max", 255 if x.dtype == np.uint8 else 1)
    moved = np.moveaxis(x[:1], *((3, 1) if x.shape[1] == 6 else (1, 3))) / white
    expected = net(torch.tensor(moved).float()).detach().numpy()
    assert run_report_code(result, tmp_path, x[0])["outputs"] == pytest.approx(
        expected, abs=1e-2 * float(expected.std())
    )


def test_names_from_a_file_are_shown_as_text_and_never_run(monkeypatch, tmp_path):
    case, sources = problem("binary"), []
    names = ['it\'s "one"\n', "\\{x} \U0001f600"]
    run = exec
    monkeypatch.setattr(
        "secateur.pipeline.end_to_end.exec",
        lambda source, scope: sources.append(source) or run(source, scope),
        raising=False,
    )
    result = secateur.run([PRUNE], model=case.model(classes=names), dataset=case.data())
    assert "classes = given" in sources[-1] and not any("it's" in source for source in sources)
    assert run_report_code(result, tmp_path, case.arrays["x_test"][0])["classes"] == names


def test_the_code_is_for_the_target_and_says_what_int4_needs():
    files = dict.fromkeys(["model.int4.onnx", "model.pt2"], 1)
    int4, program = usages(files, problem("binary").model().card, Target(device="cuda"))
    assert "CUDAExecutionProvider" in int4.code and "onnxruntime  # 1.23 or later" in int4.code
    assert '.to("cuda")' in program.code and 'device="cuda"' in program.code
