"""A delivered file's metadata describes the model that is in it."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import secateur
from tests.onnx.exports import export

NAMES = ["ant", "bee", "cat", "ёж"]
FREE = {0: "batch", 2: "height", 3: "width"}


def delivered(folder, metadata, free=None, batch=1, **options):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    proto = onnx.load(path := export(net, torch.rand(batch, 3, 8, 8), folder / "in.onnx", free))
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, path)
    session = onnxruntime.InferenceSession(
        secateur.load_model(path, **options).save(folder / "out.onnx")
    )
    found = session.get_modelmeta().custom_metadata_map
    return {key: found[key] for key in metadata}, session


def test_class_names_follow_the_head_in_the_form_that_they_had(tmp_path):
    forms = {
        "names": (str(dict(enumerate(NAMES))), "{0: 'ёж', 1: 'bee'}"),
        "id2label": ('{"0": "ant", "1": "bee", "2": "cat", "3": "ёж"}', '{"0": "ёж", "1": "bee"}'),
        "label2id": ('{"ant": 0, "bee": 1, "cat": 2, "ёж": 3}', '{"ёж": 0, "bee": 1}'),
        "classes": (str(NAMES), "['ёж', 'bee']"),
        "labels": ("\n".join(NAMES), "ёж\nbee"),
        "num_classes": ("4", "2"),
        "description": ("ants, bees", "ants, bees"),
    }
    before, after = ({key: pair[side] for key, pair in forms.items()} for side in (0, 1))
    assert delivered(tmp_path, before)[0] == before
    assert delivered(tmp_path, before, keep_classes=["ёж", "bee"])[0] == after


def test_the_size_follows_the_input(tmp_path):
    before = {"imgsz": "[8, 8]", "input_shape": "(1, 3, 8, 8)"}
    after, _ = delivered(tmp_path, before, FREE, input_size=[3, 6, 10])
    assert after == {"imgsz": "[6, 10]", "input_shape": "(1, 3, 6, 10)"}


@pytest.mark.parametrize(
    ("free", "options", "shape"),
    [
        (None, {}, [2, 3, 8, 8]),
        (FREE, {}, [1, 3, 8, 8]),
        (FREE, {"free_size": True}, ["batch", 3, "height", "width"]),
    ],
)
def test_for_ultralytics_every_size_is_fixed_or_none_is(tmp_path, free, options, shape):
    arguments = {"batch": 2, "dynamic": bool(free)}
    before = {"imgsz": "[8, 8]", "batch": "2", "args": str(arguments)}
    after, session = delivered(tmp_path, before, free, 2, **options)
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == (shape, [shape[0], 4])
    assert after["args"] == str(arguments if options else {"batch": shape[0], "dynamic": False})
