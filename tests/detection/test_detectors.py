"""Detectors from end to end: layouts, AP, pruning, and the code that deploys them."""

import copy
import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.testing import assert_close
from torchvision.models import detection

import secateur
from secateur.data.batch import Batch
from secateur.data.boxes import CROWD, DIFFICULT
from secateur.data.feed import Feed
from secateur.report.usage import usages
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from secateur.tasks import task_of
from secateur.tasks.detection.layouts import detect, tensors_of
from tests.detection import scenes
from tests.detection.nets import NETS, SIDE, as_xyxy, yolov8
from tests.onnx.exports import export
from tests.prune.kit import Kit, Net

X = torch.rand(3, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


@cache
def captured(layout):
    return secateur.capture(NETS[layout](Kit(narrow=False)), X, classes=scenes.NAMES)


def coco_scores(labels, detections):
    truth = COCO()
    truth.dataset = copy.deepcopy(labels) | {"info": {}}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
@pytest.mark.parametrize("through_onnx", [False, True])
def test_dead_channels_go_first(layout, through_onnx, tmp_path):
    def load(narrow):
        net = NETS[layout](Kit(narrow))
        if through_onnx:
            return secateur.load_model(export(net, X[:1], tmp_path / "m.onnx"), task="detection")
        return secateur.capture(net, X, task="detection") if narrow else captured(layout)

    wide, narrow = load(False), load(True)
    assert (wide.card.detections, wide.card.num_classes) == (layout, 3)
    assert wide.card.resize == "letterbox"
    share = sum(map(torch.numel, narrow.parameters())) / sum(map(torch.numel, wide.parameters()))
    pruned = secateur.run([{"type": "prune", "budget": {"params": share}}], model=wide).model
    assert_close(list(pruned.parameters()), list(narrow.parameters()))
    loaded = secateur.load_model(pruned.save(tmp_path / "m.safetensors"))
    assert_close(loaded(X), NETS[layout](Kit(narrow=False))(X), atol=1e-5, rtol=1e-5)
    loaded.train()(X).square().sum().backward()
    assert all(parameter.grad is not None for parameter in loaded.parameters())


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (yolov8, {"detections": "yolov5"}, "yolov5 has scores from 0 to 1.*inferred"),
        (yolov8, {"detections": "detr"}, r"\(N, 7, 20\) do not fit \(detr is logits"),
        (yolov8, {"resize": "crop"}, "would hide objects"),
        (lambda k: k.conv(X[0, :, 0, 0] > -1, torch.ones(85) > 0), {}, "wrap the model"),
        (
            lambda k: Net(lambda s, x: [y / SIDE / 2 for y in s.net(x)], net=as_xyxy(k)),
            {"detections": "xyxy"},
            "boxes in input pixels",
        ),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(net, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        secateur.capture(net(Kit(narrow=False)), X, task="detection", **options)


def test_ap_is_pycocotools_with_crowds_and_in_any_resample(tmp_path):
    labels, random = scenes.coco_json("val", 24), np.random.default_rng(0)
    for box in labels["annotations"][::5]:
        box["iscrowd"] = 1
    scenes.write(
        scenes.coco(tmp_path, 24) / "annotations/instances_val2017.json", json.dumps(labels)
    )
    card = captured("xyxy").card
    (batch,) = Feed(secateur.load_dataset(tmp_path), card).report.batches(24)
    # Three loose copies of each label, and of the padding, under any class.
    boxes = batch.labels[..., :4].repeat(1, 3, 1).clamp(min=0)
    boxes = boxes + torch.from_numpy(random.uniform(0, 2, boxes.shape)).float()
    boxes[..., 2:] += 2 * (boxes[..., 2:] <= boxes[..., :2])
    output = boxes, torch.from_numpy(random.random((*boxes.shape[:2], 3))).float()
    task = task_of(card)
    for metric in (metrics := [task.metric(), *task.other_metrics()]):
        metric.add(output, batch)

    found = detect(output, card)
    for drawn in (np.arange(24), random.integers(24, size=24)):
        images, annotations, detections = [], [], []
        for key, number in enumerate(drawn.tolist()):
            image = labels["images"][number]
            images.append(image | {"id": key})
            own = [box for box in labels["annotations"] if box["image_id"] == image["id"]]
            annotations += [box | {"image_id": key} for box in own]
            scale = np.array([image["width"], image["height"]] * 2) / SIDE
            for box, score, kind in zip(*(x.tolist() for x in found[number]), strict=True):
                left, top, right, bottom = box * scale
                entry = {"image_id": key, "category_id": scenes.IDS[kind], "score": score}
                detections.append(entry | {"bbox": [left, top, right - left, bottom - top]})
        annotations = [box | {"id": key} for key, box in enumerate(annotations, 1)]
        truth = labels | {"images": images, "annotations": annotations}
        expected = coco_scores(truth, detections).stats[:2]
        assert expected[0] > 0.05
        assert [metric.score_of(drawn) for metric in metrics] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("flag", "score"), [(CROWD, 1), (DIFFICULT, 0.5)])
def test_a_small_box_is_forgiven_inside_a_crowd_but_not_inside_a_difficult_object(flag, score):
    labels = torch.tensor([[[0.0, 0, 20, 20, 0, flag], [22, 22, 30, 30, 0, 0]]])
    boxes = torch.tensor([[[0.0, 0, 20, 20], [2, 2, 6, 6], [22, 22, 30, 30]]])
    metric = task_of(captured("xyxy").card).metric()
    metric.add((boxes, torch.tensor([[[0.9], [0.8], [0.7]]])), Batch((X[:1],), labels))
    assert metric.score == pytest.approx(score)


def test_evaluate_gives_each_class_its_ap(tmp_path):
    data = secateur.load_dataset(scenes.coco(tmp_path))
    (result,) = secateur.run([{"type": "evaluate"}], model=captured("yolov8"), dataset=data).steps
    kinds = [kind for *_, boxes in scenes.scenes("val") for kind, *_ in boxes]
    supports = {name: kinds.count(kind) for kind, name in enumerate(scenes.NAMES)}
    assert {each.name: each.support for each in result.per_class} == supports
    assert np.mean([each.ap for each in result.per_class]) == pytest.approx(result.score)


def test_without_labels_the_confident_boxes_stand_for_them():
    task = task_of(captured("xyxy").card)
    boxes = torch.tensor([[[0.0, 0, 10, 10], [20, 20, 30, 30]]])
    scores = torch.tensor([[[0.9, 0, 0], [0, 0.3, 0]]])
    batch = Batch((X[:1],), task.as_labels((boxes, scores), None))
    metric = task.metric()
    metric.add((boxes + torch.tensor([0, 0, 0, -2.8]), scores), batch)
    assert metric.score == 0.5  # an IoU of 0.72 passes five of the ten thresholds


def test_the_divergence_weighs_what_is_found_and_the_probe_has_its_curvature():
    task, batch = task_of(captured("xyxy").card), Batch((X[:1],))
    boxes = torch.tensor([[[2.0, 2, 22, 12], [8, 8, 28, 18]]])
    reference = boxes, torch.tensor([[[0.8, 0.1, 0.1], [0.01, 0.01, 0.01]]])

    def moved(place):
        shifted = boxes.clone()
        shifted[0, place] += 2
        return float(task.divergence((shifted, reference[1]), reference, batch))

    assert moved(0) > 1000 * moved(1) > 0 == float(task.divergence(reference, reference, batch))

    many = [x.repeat(20_000, 1, 1).requires_grad_() for x in reference]
    task.fisher_probe(many, batch, torch.Generator().manual_seed(0)).backward()
    hessian = torch.autograd.functional.hessian(
        lambda *output: task.divergence(output, reference, batch).sum(), reference
    )
    for place, x in enumerate(many):
        curvature = hessian[place][place].reshape(x[0].numel(), -1).diag()
        assert_close(x.grad.var(0).flatten(), curvature, rtol=0.05, atol=1e-9)


@pytest.mark.parametrize("layout", NETS)
def test_the_deployment_code_finds_the_boxes_that_were_scored(layout, tmp_path, monkeypatch):
    source = export(NETS[layout](Kit(narrow=False)), X[:1], tmp_path / "source.onnx")
    model = secateur.load_model(source, classes=scenes.NAMES)
    assert (model.card.detections, model.card.task_guessed) == (layout, True)
    model.save(tmp_path / "model.onnx")
    scenes.write(tmp_path / "data/val/image.png", (64, 40))
    (tmp_path / "image.jpg").write_bytes((tmp_path / "data/val/image.png").read_bytes())
    (batch,) = Feed(secateur.load_dataset(tmp_path / "data"), model.card).report.batches(1)
    (found,) = detect(model(batch.main_input), model.card)
    boxes, scores, classes = (x[found.scores >= 0.5] for x in found)
    if model.card.resize == "letterbox":  # the image is 32x20, below 6 rows of padding
        boxes = 2 * (boxes - torch.tensor([0, 6, 0, 6]))
    else:
        boxes = boxes * torch.tensor([2, 1.25, 2, 1.25])

    monkeypatch.chdir(tmp_path)
    exec(usages({"model.onnx": 1}, model.card)[0].code, scope := {})
    assert [label for label, _, _ in scope["detections"]] == classes.tolist() != []
    assert np.allclose([score for _, score, _ in scope["detections"]], scores, atol=1e-4)
    assert np.allclose([box for *_, box in scope["detections"]], boxes, atol=1e-3)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_job_needs_no_labels_and_reports_boxes(labelled, tmp_path):
    data = secateur.load_dataset(scenes.coco(tmp_path), layout=None if labelled else "unlabelled")
    model = captured("yolov8")
    steps = [
        {"type": "prune", "budget": {"macs": 0.4}},
        {"type": "distill", "epochs": 1},
        {"type": "quantize"},
    ]
    steps = steps[:1] if labelled else steps
    result = secateur.run(steps, model=model, dataset=data)
    before, after = result.before, result.after
    assert (after.metric, after.against_input) == ("ap", not labelled)
    assert after.drop == pytest.approx(before.score - after.score)
    assert labelled or before.score == 1
    result.save(tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "<h2>Boxes</h2>" in page
    assert "AP before and after" in page


class Backbone(torch.nn.Sequential):
    out_channels = 32


@pytest.mark.parametrize("family", ["ssd", "retinanet", "fcos"])
def test_torchvision_detectors_are_captured_up_to_their_filter(family):
    torch.manual_seed(0)
    backbone = Backbone(torch.nn.Conv2d(3, 32, 8, 8))
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    options = {"score_thresh": 0, "nms_thresh": 1, "detections_per_img": 1000}
    if family == "ssd":
        backbone.out_channels = [32]
        anchors = detection.anchor_utils.DefaultBoxGenerator([[2]])
        net = detection.ssd.SSD(backbone, anchors, (40, 40), 3, **options)
    else:
        kind = detection.FCOS if family == "fcos" else detection.RetinaNet
        net = kind(backbone, 3, 40, 60, anchor_generator=anchors, **options)
    x = X[:, :, :24]
    model = secateur.capture(net.eval(), x)
    assert model.state_dict().keys() == net.state_dict().keys()
    assert (model.card.detections, model.card.num_classes, model.card.class_offset) == (
        "xyxy",
        3,
        1,
    )
    output, theirs = model(x), net(list(x))[1]
    ours = torch.cat([output["boxes"][1], 100 * output["scores"][1, :, 2:]], 1)
    wanted = torch.cat([theirs["boxes"], 100 * theirs["scores"][:, None]], 1)[theirs["labels"] == 2]
    assert len(wanted) == len(ours)
    assert (wanted[:, None] - ours).abs().amax(2).amin(1).max() < 1e-3


def test_a_two_stage_detector_is_refused():
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    net = detection.FasterRCNN(Backbone(torch.nn.Conv2d(3, 32, 1)), 2, rpn_anchor_generator=anchors)
    with pytest.raises(InvalidModelError, match=r"two-stage.*backbone"):
        secateur.capture(net, X)


@pytest.mark.parametrize("layout", ["yolo_end2end", "detr_sigmoid"])
def test_candidates_that_a_graph_ranks_are_compared_in_any_order(layout):
    model, batch = captured(layout), Batch((X,))
    task, reference = task_of(model.card), tensors_of(model(X))
    assert task.divergence([x.flip(1) for x in reference], reference, batch).abs().max() < 1e-7
    assert (task.divergence([x.roll(1, 0) for x in reference], reference, batch) > 0).all()


@pytest.mark.parametrize(
    ("row", "options", "layout"),
    [
        ([16, 16, 8, 8, 0.9, 0.99], {}, "yolov5"),
        ([16, 16, 8, 8, 0.9, 1.0], {}, "yolov5"),
        ([12, 12, 20, 20, 0.9, 0], {"classes": ["cat"]}, "yolo_end2end"),
    ],
)
def test_a_detector_of_one_class_that_finds_its_object_scores_one(row, options, layout, tmp_path):
    rows = torch.tensor([row, [4, 4, 4, 4, 0, row[5]]])
    net = Net(lambda s, x: rows + 0 * x.mean((1, 2, 3))[:, None, None])
    model = secateur.capture(net, X, task="detection", **options)
    assert (model.card.detections, model.card.num_classes) == (layout, 1)
    scenes.write(tmp_path / "images/val/a.png", (SIDE, SIDE))
    scenes.write(tmp_path / "labels/val/a.txt", "0 0.5 0.5 0.25 0.25")
    scenes.write(tmp_path / "classes.txt", "cat")
    data = secateur.load_dataset(tmp_path)
    assert secateur.run([{"type": "evaluate"}], model=model, dataset=data).after.score == 1


@pytest.mark.parametrize(
    ("logits", "layout"), [([-3, -4, 5], "detr"), ([-3, -4, -5], "detr_sigmoid"), ([3, 1, 2], None)]
)
def test_a_detr_with_no_names_is_told_by_how_it_says_no_object(logits, layout):
    def forward(s, x):
        zero = 0 * x.mean((1, 2, 3))[:, None, None]
        return zero + torch.tensor(logits), zero + torch.full((4,), 0.5)

    if layout:
        assert secateur.capture(Net(forward), X).card.detections == layout
    else:
        with pytest.raises(InvalidRequestError, match="could be detr or detr_sigmoid; state which"):
            secateur.capture(Net(forward), X, task="detection")


def test_rt_detr_finds_what_transformers_finds(tmp_path):
    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic", out_indices=[2]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone, encoder_in_channels=[8], feat_strides=[8], encode_proj_layers=[0],
        encoder_hidden_dim=32, encoder_ffn_dim=8, d_model=32, decoder_in_channels=[32],
        num_feature_levels=1, decoder_ffn_dim=8, decoder_layers=1, num_queries=6, num_labels=3,
    )  # fmt: skip
    net = transformers.RTDetrForObjectDetection(config)
    with torch.no_grad():
        for _ in range(30):  # settled batch norms keep the choice of queries clear of ties
            net.train()(X)
    processor = transformers.RTDetrImageProcessor(size={"height": SIDE, "width": SIDE})
    for part in (net.eval(), processor):
        part.save_pretrained(tmp_path)
    model = secateur.load_model(tmp_path)
    expected = processor.post_process_object_detection(net(X), 0, [(SIDE, SIDE)] * 3)
    for ours, theirs in zip(detect(model(X), model.card), expected, strict=True):
        assert_close([x[:6] for x in ours], [theirs[key] for key in ("boxes", "scores", "labels")])
