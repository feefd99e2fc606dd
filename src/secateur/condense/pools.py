"""Named lists of architectures, for cross-architecture evaluation."""

from typing import get_args

from secateur.architectures.convnet import ConvNetOptions
from secateur.spec.condensation import Pool

_VARIED = {
    "width": (32, 64, 128, 256),
    "depth": (1, 2, 3, 4),
    **{
        option: get_args(ConvNetOptions.model_fields[option].annotation)
        for option in ("activation", "norm", "pooling")
    },
}
_WITH_INSTANCE_NORM = {
    "small_vgg11_bn": "small_vgg11",
    "small_resnet18_bn": "small_resnet18",
    "small_resnet18_bn_ap": "small_resnet18",
}
_OTHER_FAMILIES = ("mlp", "lenet", "small_alexnet", "small_vgg11", "small_resnet18")


def members(pool: Pool, architecture: str) -> list[str]:
    """The pool's architectures, for images that were condensed with `architecture`."""
    convnet = architecture if is_convnet(architecture) else "convnet"
    match pool:
        case "itself":
            return [architecture]
        case "itself_instance_norm" if options_of(architecture).get("norm") == "batch":
            return [varied(architecture, norm="instance")]
        case "itself_instance_norm":
            return [_WITH_INSTANCE_NORM.get(architecture, architecture)]
        case "families":
            return [convnet, *_OTHER_FAMILIES]
        case "batch_norm":
            return [varied(convnet, norm="batch"), *(f"{name}_bn" for name in _OTHER_FAMILIES)]
    return [varied(convnet, **{pool: value}) for value in _VARIED[pool]]


def is_convnet(architecture: str) -> bool:
    return architecture.partition(":")[0] == "convnet"


def options_of(architecture: str) -> dict[str, str]:
    """The options in a ConvNet's name."""
    detail = architecture.partition(":")[2].replace(" ", "") if is_convnet(architecture) else ""
    return dict(pair.partition("=")[::2] for pair in detail.split(",") if pair)


def varied(convnet: str, **changes: object) -> str:
    """The name of a ConvNet with some options changed."""
    options = {**options_of(convnet), **changes}
    return "convnet:" + ",".join(f"{name}={value}" for name, value in options.items())
