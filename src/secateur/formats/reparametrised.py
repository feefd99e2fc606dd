"""A checkpoint that was saved with pruning hooks, weight norm or spectral norm still on."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from math import prod

import torch
from torch import Tensor

from secateur.formats.archives import StoredTensor
from secateur.model.validation import malformed


def _weight_norm(direction: Tensor, gain: Tensor) -> Tensor:
    return direction * gain / direction.square().sum_to_size(gain.shape).sqrt()


def _spectral_norm(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    rows = weight if len(weight) == len(left) else weight.transpose(0, 1)
    return weight / (left @ rows.flatten(1) @ right)


_FORMS: dict[tuple[str, ...], Callable[..., Tensor]] = {
    ("{}_orig", "{}_mask"): torch.mul,
    ("{}_v", "{}_g"): _weight_norm,
    ("parametrizations.{}.original1", "parametrizations.{}.original0"): _weight_norm,
    ("{}_orig", "{}_u", "{}_v"): _spectral_norm,
    (
        "parametrizations.{}.original",
        "parametrizations.{}.0._u",
        "parametrizations.{}.0._v",
    ): _spectral_norm,
}
"""What torch stores in place of a tensor, starting with the part that has its shape."""


def resolved(
    tensors: Mapping[str, StoredTensor], names: Collection[str]
) -> dict[str, StoredTensor]:
    """The tensors with each such set of parts replaced by its value.

    `names` are the last parts of the architecture's own keys, such as `weight`.
    """
    result = dict(tensors)
    forms = [(form, name) for form in _FORMS for name in names if form[0].format(name) not in names]
    firsts = tuple(form[0].format(name) for form, name in forms)
    for key in (key for key in tensors if key.endswith(firsts)):
        for form, name in forms:
            layer = key.removesuffix(form[0].format(name))
            keys = [layer + part.format(name) for part in form]
            if keys[0] == key and all(each in result for each in keys):
                result[layer + name] = _computed(_FORMS[form], [result.pop(k) for k in keys])
    return result


def _computed(function: Callable[..., Tensor], parts: list[StoredTensor]) -> StoredTensor:
    shape = parts[0].shape
    stride = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return StoredTensor(
        tuple(parts), torch.float32, shape, partial(_fetch, function, parts), stride
    )


def _fetch(function: Callable[..., Tensor], parts: list[StoredTensor]) -> Tensor:
    with malformed("pruning mask or weight norm"):
        # On shapes first, since parts that do not belong together could broadcast to any size.
        function(*(torch.empty(part.shape, device="meta") for part in parts)).view(parts[0].shape)
        return function(*(part.read().float() for part in parts)).flatten().view(torch.uint8)
