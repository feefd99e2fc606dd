"""ONNX files that cannot be read say why, and what to do."""

from contextlib import suppress
from random import Random

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import secateur
from benchmarks.fuzz_onnx import damaged_onnx, sound_model
from secateur.spec.errors import InvalidModelError


def written(folder, body, opset=17, functions="", kind="float"):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "mine" : 1]>'
    text = f"{header} g ({kind}[1, 4] x) => (float[1, 4] y) {{ {body} }} {functions}"
    onnx.save(onnx.parser.parse_model(text), folder / "m.onnx")
    return folder / "m.onnx"


def function(name, body):
    return f'<domain: "mine", opset_import: ["" : 17, "mine" : 1]> {name} (x) => (y) {{ {body} }} '


BRANCH = "b () => (float[1, 4] z) { z = Relu (x) }"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "[one] a = Det (x) [two] b = Det (a) [three] y = mine.Relu (b)",
            "Det in node 'one' and 1 more; mine.Relu in node 'three'",
        ),
        ("[q] a = QuantizeLinear (x, x) y = Det (a)", "already quantised .*'q'.*float file"),
        (f"y = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (x)", "control flow .*tracing"),
        ("y = NonMaxSuppression (x, x)", "suppression inside .*leave `nms` out"),
        ("s = Cast <to = 7> (x) [r] y = Reshape (x, s)", "'r' has a size .* input's values"),
        ("y = Relu (nothing)", "Relu node '#0' is malformed"),
        ("a = Relu (y) y = Relu (a)", "form a cycle"),
        ("y = Softmax <axis = 0> (x)", "fixed at 1, and cannot be freed"),
        ("s = Constant <value_ints = [1000000000]> () y = ConstantOfShape (s)", "limit"),
    ],
)
def test_the_cause_is_named(body, message, tmp_path):
    with pytest.raises(InvalidModelError, match=message):
        secateur.load_model(written(tmp_path, body))


def test_old_opsets_and_byte_images_are_refused(tmp_path):
    with pytest.raises(InvalidModelError, match=r"opset is 9.*convert_version"):
        secateur.load_model(written(tmp_path, "y = Relu (x)", opset=9))
    with pytest.raises(InvalidModelError, match=r"UINT8.*as floats"):
        secateur.load_model(written(tmp_path, "y = Cast <to = 1> (x)", kind="uint8"))


def test_the_newest_opset_is_read(tmp_path):
    path = written(tmp_path, "y = Relu (x)", opset=onnx.defs.onnx_opset_version())
    assert [node.kind for node in secateur.load_model(path).graph.nodes] == ["relu"]


def test_functions_are_inlined_within_the_limit_on_nodes(tmp_path):
    functions = function("f0", "y = Neg (x)") + "".join(
        function(f"f{n + 1}", f"a = mine.f{n} (x) y = mine.f{n} (a)") for n in range(40)
    )
    model = secateur.load_model(written(tmp_path, "y = mine.f2 (x)", functions=functions))
    assert len(model.graph.nodes) == 4
    with pytest.raises(InvalidModelError, match=r"limit of .* nodes"):
        secateur.load_model(written(tmp_path, "y = mine.f40 (x)", functions=functions))


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../weights", "outside its own folder"),
        ("{root}/weights", "outside its own folder"),
        ("link", "not beside it"),
        ("missing", "'missing', which is not beside it.*zip"),
        ("short", "cut short"),
    ],
)
def test_external_data_must_be_whole_and_in_the_folder(location, message, tmp_path):
    (folder := tmp_path / "upload").mkdir()
    model = sound_model()
    tensor = model.graph.initializer[-1]
    (tmp_path / "weights").write_bytes(tensor.raw_data)
    (folder / "short").write_bytes(tensor.raw_data[:-4])
    (folder / "link").symlink_to(tmp_path / "weights")
    place = location.format(root=tmp_path)
    onnx.external_data_helper.set_external_data(tensor, place, 0, len(tensor.raw_data))
    tensor.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InvalidModelError, match=message):
        secateur.load_model(folder / "m.onnx")


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_a_damaged_file_runs_or_is_refused(seed, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(damaged_onnx(Random(seed)))
    model = None
    with suppress(secateur.SecateurError):
        model = secateur.load_model(path)
    assert model is None or model(model.example(2)).shape == model.output_shape
