"""Compress a detector, and score the delivered file with pycocotools, apart from the engine.

python -m benchmarks.detection fastestdet [--steps '[{"type": "quantize"}]']
python -m benchmarks.detection detr [--minutes 60] [--peer [SETTING ...]]

`--peer` scores and times ONNX Runtime's own int8 too, by default in all of its settings.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor, nn
from torchvision.ops import batched_nms

import secateur
from benchmarks import ort_peer
from benchmarks.cases import SHARED
from benchmarks.latency import file_shares
from benchmarks.watching import show
from secateur.data.feed import Feed
from secateur.evaluation.paired import set_aside

DATA = SHARED / "data/coco_sample.zip"
MAX_DROP = {"fastestdet": 0.015, "detr": 0.02}
PEER_IMAGES = 64
PEERS = "dynamic", "static", "convolutions", "convolutions+dynamic"


class FastestDet(nn.Module):
    """Decodes its (N, 85, 22, 22) cells as corners and scores."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        steps = torch.arange(22.0)
        self.register_buffer("cells", torch.cartesian_prod(steps, steps).flip(1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.network(images).flatten(2).transpose(1, 2)
        objectness, shift, size, classes = rows.split([1, 2, 2, 80], 2)
        centres, halves = (self.cells + shift.tanh()) / 22, size.sigmoid() / 2
        boxes = 352 * torch.cat([centres - halves, centres + halves], 2)
        return boxes, objectness**0.6 * classes**0.4


def load(name: str) -> secateur.Model:
    if name == "detr":
        hub = "hf:facebook/detr-resnet-50"
        return secateur.load_model(architecture=hub, pretrained=True, input_size=(3, 512, 512))
    wrapped = FastestDet(secateur.load_model(SHARED / "checkpoints/fastestdet.onnx"))
    return secateur.capture(
        wrapped, torch.rand(2, 3, 352, 352), detections="xyxy", channel_order="bgr"
    )


def coco_ap(file: Path, model: secateur.Model, names: set[str]) -> tuple[float, float]:
    """AP and AP50 of an ONNX file on the validation images of these names."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, card, found = onnxruntime.InferenceSession(file, options), model.card, []
    with zipfile.ZipFile(DATA) as archive, contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = json.loads(archive.read("annotations/instances_val2017.json"))
        truth.createIndex()
        images = [each for each in truth.dataset["images"] if each["file_name"] in names]
        for entry in images:
            image = Image.open(archive.open(f"val2017/{entry['file_name']}")).convert("RGB")
            x = np.asarray(image.resize(card.input_size[:0:-1], Image.BILINEAR)) / 255
            x = x[..., ::-1] if card.channel_order == "bgr" else x
            x = ((x - (card.mean or 0)) / (card.std or 1)).transpose(2, 0, 1)[None]
            outputs = session.run(None, {session.get_inputs()[0].name: x.astype(np.float32)})
            first, second = (torch.from_numpy(each[0]) for each in outputs)
            if card.detections == "detr":
                scores, ids = first.softmax(1)[:, :-1].max(1)
                boxes = torch.cat([second[:, :2] - second[:, 2:] / 2, second[:, 2:]], 1)
            else:
                scores, classes = second.max(1)
                kept = batched_nms(first, scores, classes, 0.45)[:100]
                boxes = torch.cat([first[:, :2], first[:, 2:] - first[:, :2]], 1)[kept] / 352
                scores, ids = scores[kept], torch.tensor(sorted(truth.cats))[classes[kept]]
            found += [
                {
                    "image_id": entry["id"],
                    "bbox": box.tolist(),
                    "score": float(s),
                    "category_id": int(i),
                }
                for box, s, i in zip(boxes * torch.tensor(image.size * 2), scores, ids, strict=True)
            ]
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.params.imgIds = [each["id"] for each in images]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0], 100 * evaluation.stats[1]


def peer_file(source: Path, feed: Feed, setting: str) -> Path:
    name = onnxruntime.InferenceSession(source).get_inputs()[0].name
    batches = feed.train.subset(PEER_IMAGES, 0).batches(1)
    feeds = [{name: batch.main_input.contiguous().numpy()} for batch in batches]
    for part in setting.split("+"):
        if (made := source.with_stem(f"{source.stem}-{part}")).exists():
            source = made
        elif part == "dynamic":
            source = ort_peer.dynamic(source, made)
        else:
            operators = ["Conv"] if part == "convolutions" else ort_peer.PRODUCTS
            source = ort_peer.static(source, made, feeds, "minmax", operators)
    return source


def compare(files: dict[str, Path], model: secateur.Model, feed: Feed) -> None:
    """Score each file on the report's images, and time it against the first."""
    samples = feed.report.samples
    names = {Path(samples.tree.names[file]).name for file in samples.inputs[feed.report.indices]}
    print(f"\n| By pycocotools, on {len(names)} images | AP | AP50 | Speed |\n|---|---|---|---|")
    shares = [1, *file_shares([*files.values()])]
    for (title, file), share in zip(files.items(), shares, strict=True):
        ap, ap50 = coco_ap(file, model, names)
        print(f"| {title} | {ap:.2f} | {ap50:.2f} | {1 / share:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MAX_DROP)
    parser.add_argument("--steps", type=json.loads, help="by default compress, with max_drop")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--peer", nargs="*", choices=PEERS)
    arguments = parser.parse_args()
    search = {"max_drop": MAX_DROP[arguments.model], "minutes": arguments.minutes}
    model, data, start = load(arguments.model), secateur.load_dataset(DATA), time.process_time()
    steps = arguments.steps or [{"type": "compress", **search}]
    result = secateur.run(steps, model=model, dataset=data, on_event=show)
    before, after = result.before, result.after
    print(f"{time.process_time() - start:.0f} CPU s, {after.macs / before.macs:.2f} of the MACs")
    print(f"{before.latency_ms} ms before, and {after.latency_ms} after", *result.notes, sep="\n")
    print(f"AP as reported: {100 * before.metrics['ap']:.2f}, then {100 * after.metrics['ap']:.2f}")

    feed = Feed(data, model.card)
    if after.images < len(feed.report):  # the search took the other half
        set_aside(feed)
    with tempfile.TemporaryDirectory() as folder:
        suffix = ".int8.onnx" if result.model.int8 else ".onnx"
        files = {
            "Before": model.save(Path(folder, "before.onnx")),
            "After": result.model.save(Path(folder, f"after{suffix}")),
        }
        if arguments.peer is not None:
            for setting in arguments.peer or PEERS:
                files[f"ONNX Runtime, {setting}"] = peer_file(files["Before"], feed, setting)
        compare(files, model, feed)


if __name__ == "__main__":
    main()
