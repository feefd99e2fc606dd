"""One small detection dataset, written in each layout."""

import json

import numpy as np
from PIL import Image

NAMES = ["cat", "dog", "no"]
IDS = [1, 7, 30]
SIZES = [(64, 40), (40, 64), (48, 48), (80, 32)]


def scenes(split, count=6):
    """Each image's name, its size, and its boxes as (class, left, top, right, bottom)."""
    random = np.random.default_rng(len(split))
    for number in range(count):
        size, boxes = SIZES[number % len(SIZES)], []
        for place in range(number % 4):
            near = random.integers(0, np.array(size) // 2)
            far = near + random.integers(8, np.array(size) // 2)
            boxes.append(((number + place) % 3, *near.tolist(), *far.tolist()))
        yield f"{number:03}", size, boxes


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        random = np.random.default_rng(list(path.name.encode()))
        coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        coarse.resize(content).save(path)


def coco_json(split, count=6):
    images, annotations = [], []
    for number, (name, (width, height), boxes) in enumerate(scenes(split, count)):
        key = 10 + 3 * number
        images.append({"id": key, "file_name": f"{name}.png", "width": width, "height": height})
        for kind, left, top, right, bottom in boxes:
            box = [left, top, right - left, bottom - top]
            fields = {"image_id": key, "category_id": IDS[kind], "bbox": box, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "area": box[2] * box[3], **fields})
    categories = [
        {"id": i, "name": n, "supercategory": "pets"} for i, n in zip(IDS, NAMES, strict=True)
    ]
    return {"images": images, "annotations": annotations, "categories": categories}


def coco(root, count=6):
    for split in ("train", "val"):
        write(root / f"annotations/instances_{split}2017.json", json.dumps(coco_json(split, count)))
        for name, size, _ in scenes(split, count):
            write(root / f"{split}2017/{name}.png", size)
    return root


def roboflow(root):
    for split, folder in (("train", "train"), ("val", "valid")):
        labels = coco_json(split)
        labels["categories"].insert(0, {"id": 0, "name": "pets", "supercategory": "none"})
        write(root / folder / "_annotations.coco.json", json.dumps(labels))
        for name, size, _ in scenes(split):
            write(root / folder / f"{name}.png", size)
    return root


def yolo(root, place="{kind}/{split}", config=None):
    config = (
        config or "path: /home/x/pets\ntrain: images/train\nval: images/val\nnames: [cat, dog, no]"
    )
    write(root / "data.yaml", config)
    for split in ("train", "val"):
        images, labels = (root / place.format(kind=k, split=split) for k in ("images", "labels"))
        for name, (width, height), boxes in scenes(split):
            write(images / f"{name}.png", (width, height))
            lines = [
                f"{kind} {(a + c) / 2 / width} {(b + d) / 2 / height} {(c - a) / width} "
                f"{(d - b) / height}\n"
                for kind, a, b, c, d in boxes
            ]
            if boxes or name == "000":  # one file is empty, and one missing
                write(labels / f"{name}.txt", "".join(lines))
    return root


def yolo_from_windows(root):
    config = (
        "train: C:\\data\\train\\images\nval: ../val/images\nnames:\n  0: cat\n  2: no\n  1: dog"
    )
    return yolo(root, "pets/{split}/{kind}", config.replace("\n", "\r"))


def voc(root):
    for split in ("train", "val"):
        stems = []
        for name, (width, height), boxes in scenes(split):
            stems.append(stem := f"{2007 + (split == 'val')}_{name}")
            write(root / f"JPEGImages/{stem}.png", (width, height))
            objects = "".join(
                f"<object><name>{NAMES[kind]}</name><bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
                f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
                for kind, a, b, c, d in boxes
            )
            size = f"<size><width>{width}</width><height>{height}</height></size>"
            text = f"<annotation><filename>old.jpg</filename>{size}{objects}</annotation>"
            write(root / f"Annotations/{stem}.xml", text)
        write(root / f"ImageSets/Main/{split}.txt", "\n".join(stems))
    return root
