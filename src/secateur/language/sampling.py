"""Having a decoder write."""

from collections.abc import Sequence

import torch
from torch import Tensor

from secateur.language.decoder import Decoder
from secateur.language.forward import DecoderLayer, FinalNorm, KeyValueCache, OutputLayer, embed
from secateur.model.products import cpu_has_bfloat16
from secateur.spec.events import Reporter

_RESIDENT_BYTES = 2**30
"""On a CPU, the layers that stay in float32 from token to token. The rest are converted anew."""


@torch.no_grad()
def continued(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    length: int,
    device: torch.device,
    reporter: Reporter,
    random: torch.Generator | None = None,
) -> Tensor:
    """Each prompt, gone on with to `length` tokens: by sampling, or without `random` greedily."""
    shape, norm, output = model.architecture, FinalNorm(model, device), OutputLayer(model, device)
    room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _RESIDENT_BYTES
    count = min(shape.layers, shape.layers * room // (4 * model.params))
    # Converting takes most of the time, and a sample has no need of float32.
    rough = count < shape.layers and bool(random) and _runs_as_stored(model, device)
    count = shape.layers if rough else count
    resident = [DecoderLayer(model, index, device, rough=rough) for index in range(count)]
    size = 2, len(prompts), shape.groups, length, shape.head_size
    caches = [KeyValueCache(torch.empty(size, device=device)) for _ in range(shape.layers)]
    ids = torch.tensor([[*prompt, *[-1] * (length - len(prompt))] for prompt in prompts])
    for end in range(min(map(len, prompts)), length):
        start = caches[0].length
        x = embed(model, ids[:, start:end], device, start)
        for index, cache in enumerate(caches):
            layer = resident[index] if index < count else DecoderLayer(model, index, device)
            layer.cache = cache
            x = layer(x)
        logits = output(norm(x[:, -1]))[:, : model.tokens].cpu()
        chosen = logits.argmax(1) if random is None else draw(logits, random)
        ids[:, end] = chosen.where(ids[:, end] < 0, ids[:, end])
        reporter.progress("writing text", end / length)
    return ids


def _runs_as_stored(model: Decoder, device: torch.device) -> bool:
    types = {model.weights[name].dtype for name in model.matrices}
    plain = types == {torch.bfloat16} and not model.rounded
    return plain and device.type == "cpu" and cpu_has_bfloat16()


def draw(logits: Tensor, random: torch.Generator) -> Tensor:
    """A token for each row, by its probability. `multinomial` draws a number for every logit."""
    totals = logits.softmax(1).cumsum_(1)
    aims = torch.rand(len(logits), 1, generator=random).to(totals) * totals[:, -1:]
    return torch.searchsorted(totals, aims)[:, 0]
