"""The catalog of architectures: each name's constructor, input size, normalisation and classes."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from secateur.architectures import erfnet, small
from secateur.architectures.cifar_resnet import CifarResNet
from secateur.architectures.convnet import ConvNet, ConvNetOptions
from secateur.architectures.mobilenet import MobileNetV1
from secateur.architectures.timm_card import from_timm
from secateur.model.limits import MAX_TENSOR_BYTES, check_limit
from secateur.spec.base import suggest
from secateur.spec.classes import imagenet
from secateur.spec.errors import InvalidModelError, InvalidRequestError, SecateurError
from secateur.spec.models import Card

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

_TOO_LARGE = "bytes of tensors; use a smaller `input_size`, `num_classes` or architecture"
_TRANSFORM_INPUT = (
    "Taken as trained without `transform_input`. If it was fine-tuned from torchvision's weights, "
    "which turn that on, give mean=[0.5] and std=[0.5]."
)


@dataclass(frozen=True)
class Variant:
    """The arguments that an architecture is built with."""

    input_size: tuple[int, ...]
    num_classes: int
    pretrained: bool = False
    auxiliary: bool = False
    """Whether to build the auxiliary heads that some networks are trained with."""


@dataclass(frozen=True)
class Architecture:
    card: Card
    """Describes the stock network with its published weights."""
    construct: Callable[[Variant], nn.Module]
    published: bool = False
    """Whether there are weights to download."""
    unused: tuple[str, ...] = ()
    """Prefixes of tensors that its checkpoints often hold, and that it never reads."""
    doubt: str | None = None
    """What its checkpoints leave open about their normalisation."""

    def build(self, variant: Variant) -> nn.Module:
        if len(variant.input_size) != 3:
            raise InvalidRequestError(
                f"input_size: {self.card.architecture} takes [channels, height, width], "
                f"such as {list(self.card.input_size)}"
            )
        if variant.pretrained and not self.published:
            raise InvalidRequestError(
                f"pretrained: {self.card.architecture} has no published weights; send a checkpoint"
            )
        try:
            with limited_parameters():
                return self.construct(variant).eval()
        except SecateurError:
            raise
        except Exception as error:  # each library, and each HTTP client, has its own kinds
            advice = "; if the hub is out of reach, send the weights as a file" * variant.pretrained
            raise InvalidModelError(
                f"{self.card.architecture} could not be built for inputs of "
                f"{list(variant.input_size)}: {' '.join(str(error).split()):.300}{advice}"
            ) from error


def find(name: str) -> Architecture:
    """The architecture of this name. Only registries are consulted: never a path or a URL."""
    family, _, detail = name.partition(":")
    if family in _FAMILIES:
        return _FAMILIES[family](name, detail)
    if name in _NETWORKS:
        return _NETWORKS[name](name)
    known = [*_NETWORKS, "convnet", "timm:NAME", "torchvision:NAME", "hf:ORG/NAME"]
    raise InvalidRequestError(
        f"architecture: {name!r} is unknown; {_with_prefix(name) or suggest(name, known)} "
        "(a name from timm or torchvision takes its prefix, as in 'timm:resnet18')"
    )


def _with_prefix(name: str) -> str | None:
    """The fix for a name that torchvision or timm has."""
    found = []
    for family in ("torchvision", "timm"):
        with suppress(InvalidRequestError):
            found.append(repr(find(f"{family}:{name}").card.architecture))
    return f"did you mean {' or '.join(found)}?" if found else None


@contextmanager
def limited_parameters() -> Iterator[None]:
    """Refuse a huge network before its memory is asked for."""
    total = 0

    class Allocations(TorchFunctionMode):
        def __torch_function__(
            self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if func is torch.empty:  # as every layer of torch's makes its weights
                wanted = func(*args, **kwargs | {"device": "meta"}).nbytes
                check_limit(_TOO_LARGE, total + wanted, MAX_TENSOR_BYTES)
            return func(*args, **kwargs)

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        total += parameter.nbytes
        check_limit(_TOO_LARGE, total, MAX_TENSOR_BYTES)

    with nn.modules.module.register_module_parameter_registration_hook(count), Allocations():
        yield


def _cifar_resnet(depth: int, name: str) -> Architecture:
    # The widely used CIFAR checkpoints were trained with ImageNet's statistics.
    card = Card(
        architecture=name,
        input_size=(3, 32, 32),
        num_classes=10,
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
    )
    return Architecture(card, lambda v: CifarResNet(depth, v.input_size[0], v.num_classes))


def _mobilenet(name: str) -> Architecture:
    card = Card(
        architecture=name,
        input_size=(3, 224, 224),
        num_classes=1000,
        classes=tuple(imagenet().values()),
        mean=IMAGENET_MEAN,
        std=IMAGENET_STD,
        crop=0.875,
    )
    return Architecture(card, lambda v: MobileNetV1(v.input_size[0], v.num_classes))


def _erfnet(name: str) -> Architecture:
    def construct(variant: Variant) -> nn.Module:
        channels, *sides = variant.input_size
        if channels >= 16 or any(side % erfnet.STRIDE for side in sides):
            raise InvalidRequestError(
                "input_size: erfnet needs fewer than 16 channels, and a height and a width "
                f"that are multiples of {erfnet.STRIDE}"
            )
        return erfnet.ERFNet(channels, variant.num_classes)

    card = Card(architecture=name, input_size=(3, 512, 1024), num_classes=20)
    return Architecture(card, construct, unused=("encoder.output_conv.",))


def _convnet(name: str, detail: str) -> Architecture:
    pairs = (pair.replace(" ", "").partition("=") for pair in detail.split(",") if pair)
    try:
        options = ConvNetOptions.parse({key: value for key, _, value in pairs})
    except InvalidRequestError as error:
        example = "convnet:depth=3,width=64,norm=batch"
        raise InvalidRequestError(f"architecture: {error} (as in {example!r})") from None
    card = Card(architecture=name, input_size=(3, 32, 32), num_classes=10)
    return Architecture(card, lambda v: ConvNet(options, v.input_size, v.num_classes))


def _small(name: str) -> Architecture:
    card = Card(architecture=name, input_size=(3, 32, 32), num_classes=10)
    return Architecture(card, lambda v: small.NETWORKS[name](v.input_size, v.num_classes))


def _timm(name: str, detail: str) -> Architecture:
    import timm  # here, because it takes seconds

    # timm would also take "hf-hub:" and "local-dir:" names, which fetch or read what they say.
    base = detail.partition(".")[0]
    if not re.fullmatch(r"[\w.-]+", detail) or not timm.is_model(base):
        hint = suggest(base, timm.list_models())
        raise InvalidRequestError(f"architecture: timm has no model {detail!r}; {hint}")
    tagged = timm.list_pretrained(f"{base}.*")
    try:
        config = timm.get_pretrained_cfg(detail) or timm.models.PretrainedCfg()
    except RuntimeError:
        hint = suggest(detail, tagged or [base])
        raise InvalidRequestError(f"architecture: timm has no weights {detail!r}; {hint}") from None

    def construct(variant: Variant) -> nn.Module:
        channels, *sides = variant.input_size
        resized = config.fixed_input_size and variant.input_size != config.input_size
        size: dict[str, Any] = {"img_size": tuple(sides)} if resized else {}
        return timm.create_model(
            detail, variant.pretrained, num_classes=variant.num_classes, in_chans=channels, **size
        )

    card = Card(
        architecture=name,
        input_size=config.input_size,
        num_classes=config.num_classes,
        **from_timm(config.to_dict()),
    )
    return Architecture(card, construct, published=bool(config.has_weights))


def _torchvision(name: str, detail: str) -> Architecture:
    from torchvision import models  # here, because it takes seconds

    base, _, tag = detail.partition(".")
    known = [*models.list_models(models), *models.list_models(models.segmentation)]
    if base not in known:
        raise InvalidRequestError(
            f"architecture: torchvision has no classifier or segmenter {base!r}; "
            f"{suggest(base, known)}"
        )
    choices = models.get_model_weights(base).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        hint = suggest(tag.upper(), choices)
        raise InvalidRequestError(f"architecture: {base} has no weights {tag!r}; {hint}")
    preset, names = weights.transforms(), weights.meta["categories"]
    side = getattr(preset, "crop_size", preset.resize_size)[0]
    card = Card(
        architecture=name,
        input_size=(3, side, side),
        num_classes=len(names),
        classes=tuple(imagenet().values() if len(names) == len(imagenet()) else names),
        mean=preset.mean,
        std=preset.std,
        crop=min(side / preset.resize_size[0], 1.0),
        interpolation=preset.interpolation.value,
    )
    builder = models.get_model_builder(base)
    doubt = _TRANSFORM_INPUT if "transform_input" in _accepted(builder) else None
    construct = partial(_construct_torchvision, builder, weights)
    return Architecture(card, construct, published=True, doubt=doubt)


def _accepted(builder: Any) -> set[str]:
    """The arguments of a builder of torchvision's, and those that it hands on to its class."""
    signature = inspect.signature(builder)
    return {*signature.parameters, *inspect.signature(signature.return_annotation).parameters}


def _construct_torchvision(builder: Any, weights: Any, variant: Variant) -> nn.Module:
    arguments = {
        "weights_backbone": None,  # a segmenter would download these unasked
        "aux_loss": variant.auxiliary,
        "aux_logits": variant.auxiliary,
        "transform_input": variant.pretrained,
        "init_weights": True,
        "image_size": variant.input_size[1],
        "input_size": variant.input_size[1:],
    }
    module = builder(
        num_classes=variant.num_classes,
        **{key: value for key, value in arguments.items() if key in _accepted(builder)},
    )
    if variant.pretrained:
        state = builder(weights=weights, progress=False).state_dict()
        own = module.state_dict()
        for key, tensor in own.items():
            if state[key].shape == tensor.shape:
                tensor.copy_(state[key])
            elif variant.num_classes not in tensor.shape:  # a head of another width stays fresh
                raise InvalidRequestError(
                    f"input_size: the published {key!r} does not fit this size; leave it out"
                )
    return module


_NETWORKS: dict[str, Callable[[str], Architecture]] = {
    **{f"cifar_resnet{depth}": partial(_cifar_resnet, depth) for depth in (20, 32, 44, 56, 110)},
    "erfnet": _erfnet,
    "mobilenet_v1": _mobilenet,
    **dict.fromkeys(small.NETWORKS, _small),
}
_FAMILIES = {"convnet": _convnet, "timm": _timm, "torchvision": _torchvision}
