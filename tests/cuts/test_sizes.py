import pytest

from secateur.spec.errors import BudgetError
from tests.speed.rig import run, trained
from tests.train.lab import colours

QUICK = {"epochs": 0, "images": 32, "cuts": ["channels"]}


@pytest.fixture
def dense_bytes(tmp_path):
    return trained().save(tmp_path / "dense.onnx").stat().st_size


@pytest.mark.parametrize("kind", ["prune", "decompose"])
def test_a_float_file_keeps_to_its_size(chip, tmp_path, dense_bytes, kind):
    budget = {"size_mb": 0.6 * dense_bytes / 1e6}
    model = run(kind, trained(), colours(), budget=budget, images=32, passes=0).model
    assert 0.5 < model.save(tmp_path / "cut.onnx").stat().st_size / dense_bytes <= 0.6


@pytest.mark.parametrize(
    ("size", "int8", "cut"), [(0.6, True, False), (0.15, True, True), (0.5, False, True)]
)
def test_compress_spends_bits_before_parameters(chip, tmp_path, dense_bytes, size, int8, cut):
    result = run("compress", trained(), colours(), budget={"size": size}, int8=int8, **QUICK)
    form, (step,) = result.model.quantization, result.steps
    file = result.model.save(tmp_path / (f"m.{form.precision}.onnx" if int8 else "m.onnx"))
    assert file.stat().st_size <= size * dense_bytes and step.savings_unit == "size"
    assert ("channels" in step.savings, form is not None) == (cut, int8)


def test_a_size_out_of_reach_is_refused(chip):
    for kind in ("prune", "compress"):
        with pytest.raises(BudgetError, match="MB"):
            run(kind, trained(), colours(), budget={"size_mb": 0.0005})
