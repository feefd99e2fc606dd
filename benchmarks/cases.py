"""The models and data that the benchmarks share. The files are found in SECATEUR_TEST_DATA."""

import os
from pathlib import Path

import torch
import transformers

import secateur
from secateur.context import Context
from secateur.data.feed import Feed

SHARED = Path(os.environ.get("SECATEUR_TEST_DATA", "../shared"))
IMAGENETTE = """n01440764 n02102040 n02979186 n03000684 n03028079 n03394916 n03417042 n03425413
    n03445777 n03888257"""


def cifar10() -> secateur.Dataset:
    return secateur.load_dataset(SHARED / "data" / "cifar10.zip")


def imagenette() -> secateur.Dataset:
    return secateur.load_dataset(SHARED / "data" / "imagenette.zip")


def imagenet() -> secateur.Dataset:
    return secateur.load_dataset(SHARED / "data" / "imagenet_sample.zip")


def imagenet_model(name: str) -> secateur.Model:
    """`resnet18`, `resnet50`, `vit` or a whole timm name, with all 1,000 outputs."""
    if name != "vit":
        weights = name if "." in name else f"{name}.a1_in1k"
        return secateur.load_model(architecture=f"timm:{weights}", pretrained=True)
    module = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return secateur.capture(module, torch.zeros(1, 3, 224, 224), mean=[0.5] * 3, std=[0.5] * 3)


def cifar_checkpoint(depth: int) -> Path:
    (checkpoint,) = SHARED.glob(f"checkpoints/resnet{depth}-*.th")
    return checkpoint


def cifar_resnet(depth: int) -> secateur.Model:
    return secateur.load_model(cifar_checkpoint(depth), architecture=f"cifar_resnet{depth}")


def timm_resnet(name: str) -> secateur.Model:
    """With ImageNet's weights, and the outputs of Imagenette's ten classes."""
    options = {"pretrained": True, "keep_classes": IMAGENETTE.split()}
    return secateur.load_model(architecture=f"timm:{name}.a1_in1k", **options)


def context_for(model: secateur.Model, data: secateur.Dataset, seed: int = 0, **more) -> Context:
    """To run one step as a job would, without the scoring that a job puts around it."""
    feed = Feed(data, model.card, seed)
    model.card = feed.card
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    return Context(source=model, feed=feed, seed=seed, device=device, **more)
