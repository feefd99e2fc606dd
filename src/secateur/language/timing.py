"""The time that two decoders take for one request, in turns on the target."""

from functools import partial
from statistics import median
from typing import NamedTuple

import torch

from secateur.cost.turns import TimingPolicy, take_turns
from secateur.language.context import LanguageContext
from secateur.language.decoder import Decoder
from secateur.language.runtimes import Responder, Response
from secateur.spec.errors import InvalidRequestError
from secateur.spec.language import PROMPT_TOKENS, REPLY_TOKENS, Throughput
from secateur.spec.speed import Comparison

# A request is itself a sum over dozens of calls, so it takes few rounds.
QUICK = TimingPolicy({"latency": 3}, 0.02, 0.25)
CAREFUL = TimingPolicy({"latency": 7}, 0.01, 2)


class Timed(NamedTuple):
    latency: Comparison
    before: Throughput
    after: Throughput


def request_length(model: Decoder, stated: int | None) -> tuple[int, int]:
    """The tokens of the prompt and of the reply."""
    most = model.architecture.context - 1
    reply = min(REPLY_TOKENS, most // 2)
    if stated and stated > most - reply:
        raise InvalidRequestError(
            f"target.length: the model's prompts have at most {most - reply:,} tokens"
        )
    return stated or min(PROMPT_TOKENS, most - reply), reply


def time_requests(
    before: Decoder, after: Decoder, context: LanguageContext, policy: TimingPolicy = CAREFUL
) -> Timed:
    runtime, random = context.runtime, torch.Generator().manual_seed(0)
    length, count = request_length(before, runtime.target.length)
    prompt = torch.randint(before.tokens, (length,), generator=random).tolist()
    responses: tuple[list[Response], list[Response]] = [], []

    def meter(respond: Responder, seen: list[Response]) -> float:
        context.reporter.progress("measuring", 0)
        seen.append(response := respond(prompt, count))
        return response.prompt_ms + response.reply_ms

    def throughput(seen: list[Response]) -> Throughput:
        memory = seen[-1].memory_bytes
        return Throughput(
            prompt_tokens=length,
            reply_tokens=count,
            prompt_tokens_per_second=1e3 * length / median(each.prompt_ms for each in seen),
            tokens_per_second=1e3 * (count - 1) / median(each.reply_ms for each in seen),
            memory_mb=memory and memory / 1e6,
        )

    with (
        runtime.responder(before, length + count) as first,
        runtime.responder(after, length + count) as second,
        context.reporter.timing(),
    ):
        for respond in (first, second):  # the first call pages the file in
            respond(prompt, 1)
        meters = [partial(meter, *each) for each in zip((first, second), responses, strict=True)]
        latency = take_turns(meters, "latency", policy)
    return Timed(latency, *map(throughput, responses))
