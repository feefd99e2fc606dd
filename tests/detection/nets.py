"""Small detectors with the heads of YOLOv5 and YOLOv8, written from the formats' descriptions."""

import torch
from torch import nn

from tests.prune.kit import RGB, Net, flags

SIDE, CLASSES, STRIDES, BINS = 32, 3, (8, 16), 4
STEM, FINE, COARSE, HIDDEN = flags(8, 1, 6), flags(8, 0, 3), flags(12, 2, 5, 7), flags(6, 4)


def block(k, inputs, outputs, **options):
    conv = k.conv(inputs, outputs, bias=False, **options)
    return nn.Sequential(conv, k.norm(outputs), nn.SiLU())


def pyramid(k):
    """Maps at both strides. The coarse one passes a split, and flows back into the fine one."""
    halves = [k.n(HIDDEN), k.n(STEM)]

    def forward(s, x):
        fine = s.fine(s.stem(x))
        kept, changed = s.down(fine).split(halves, 1)
        coarse = s.merge(torch.cat([kept, changed, changed + s.inner(changed)], 1))
        return s.lateral(torch.cat([s.up(coarse), fine], 1)), coarse

    return Net(
        forward,
        stem=block(k, RGB, STEM, stride=4),
        fine=block(k, STEM, FINE, stride=2),
        down=block(k, FINE, torch.cat([HIDDEN, STEM]), stride=2),
        inner=block(k, STEM, STEM),
        merge=block(k, torch.cat([HIDDEN, STEM, STEM]), COARSE, size=1),
        up=nn.Upsample(scale_factor=2),
        lateral=block(k, torch.cat([COARSE, FINE]), FINE, size=1),
    )


def cells(stride):
    """(rows, columns, 2): each cell's column and row."""
    steps = torch.arange(SIDE // stride).float()
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)


def yolov5(k):
    """(N, A, 5 + C), decoded in place as its older releases do."""

    def forward(s, x):
        rows = []
        for maps, head, stride in zip(s.pyramid(x), s.heads, STRIDES, strict=True):
            batch, _, height, width = maps.shape
            y = head(maps).view(batch, 3, 5 + CLASSES, height, width).permute(0, 1, 3, 4, 2)
            y = (y + 1).sigmoid().clone()
            y[..., :2] = (2 * y[..., :2] - 0.5 + cells(stride)) * stride
            y[..., 2:4] = (2 * y[..., 2:4]) ** 2 * s.anchors * stride
            rows.append(y.reshape(batch, -1, 5 + CLASSES))
        return torch.cat(rows, 1)

    heads = [k.conv(inputs, flags(3 * (5 + CLASSES)), 1) for inputs in (FINE, COARSE)]
    anchors = torch.tensor([[1.0, 1.5], [2, 1], [2, 2]]).view(3, 1, 1, 2)
    return Net(forward, pyramid=pyramid(k), heads=nn.ModuleList(heads), anchors=anchors).eval()


def yolov8(k):
    """(N, 4 + C, A). Each edge's distance is the mean of a distribution over bins."""

    def forward(s, x):
        levels = zip(s.pyramid(x), s.boxes, s.classes, strict=True)
        joined = torch.cat([torch.cat([b(m), c(m)], 1).flatten(2) for m, b, c in levels], 2)
        bins, logits = joined.split([4 * BINS, CLASSES], 1)
        shares = bins.view(x.shape[0], 4, BINS, -1).transpose(1, 2).softmax(1)
        near, far = (shares * s.bins).sum(1).chunk(2, 1)
        boxes = torch.cat([s.centres + (far - near) / 2, near + far], 1) * s.strides
        return torch.cat([boxes, logits.sigmoid()], 1)

    def branches(width):
        return nn.ModuleList(
            nn.Sequential(block(k, inputs, HIDDEN), k.conv(HIDDEN, flags(width), 1))
            for inputs in (FINE, COARSE)
        )

    return Net(
        forward,
        pyramid=pyramid(k),
        boxes=branches(4 * BINS),
        classes=branches(CLASSES),
        bins=torch.arange(BINS).float().view(-1, 1, 1),
        centres=torch.cat([cells(stride).flatten(0, 1) + 0.5 for stride in STRIDES]).T.contiguous(),
        strides=torch.cat([torch.full([(SIDE // s) ** 2], float(s)) for s in STRIDES]),
    ).eval()


def as_xyxy(k):
    def forward(s, x):
        centre, size, scores = s.net(x).transpose(1, 2).split([2, 2, CLASSES], 2)
        return torch.cat([centre - size / 2, centre + size / 2], 2), scores

    return Net(forward, net=yolov8(k)).eval()


def as_detr(k):
    def forward(s, x):
        boxes, scores = s.net(x).transpose(1, 2).split([4, CLASSES], 2)
        logits = 9 * torch.cat([scores, 1 - scores.mean(2, keepdim=True)], 2)
        return {"logits": logits, "pred_boxes": (boxes / SIDE).clamp(0, 1)}

    return Net(forward, net=yolov8(k)).eval()


def as_detr_sigmoid(k):
    def forward(s, x):
        output = s.net(x)
        return output | {"logits": output["logits"][..., :CLASSES] - 4}

    return Net(forward, net=as_detr(k)).eval()


def as_end2end(k):
    """(N, 12, 6): the best pairs of a box and a class, the best first."""

    def forward(s, x):
        boxes, scores = s.net(x)
        best, places = scores.flatten(1).topk(12)
        boxes = boxes.gather(1, (places // CLASSES)[..., None].expand(-1, -1, 4))
        return torch.cat([boxes, best[..., None], (places % CLASSES)[..., None].float()], 2)

    return Net(forward, net=as_xyxy(k)).eval()


NETS = {
    "yolov5": yolov5,
    "yolov8": yolov8,
    "yolo_end2end": as_end2end,
    "xyxy": as_xyxy,
    "detr": as_detr,
    "detr_sigmoid": as_detr_sigmoid,
}
