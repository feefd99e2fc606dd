"""A decoder's measures, the `evaluate` step, and what two decoders write."""

import math
from typing import Any

from secateur.language.context import LanguageContext
from secateur.language.corpus import Passage
from secateur.language.model import LanguageModel
from secateur.language.scoring import METRICS, DecoderScorer, TokenScores
from secateur.spec.evaluation import Evaluate, EvaluateResult, Measures
from secateur.spec.language import Generation

_PROMPTS, _OPENING_TOKENS, _REPLY_TOKENS = 3, 32, 48


def evaluate(
    model: LanguageModel, step: Evaluate, context: LanguageContext
) -> tuple[LanguageModel, EvaluateResult]:
    passages = context.corpus.scored(step.split, step.images)
    judge = DecoderScorer(context.source, passages, context.device, context.part(0, 0.4).reporter)
    scores = judge.score(model, context.part(0.4, 1).reporter, context.runtime)
    return model, EvaluateResult(**dict(measures(model, scores, context, step.split)))


def measures(
    model: LanguageModel,
    scores: TokenScores,
    context: LanguageContext,
    split: str | None = None,
    before: TokenScores | None = None,
) -> Measures:
    score, low, high = scores.estimate(context.metric)
    paired: dict[str, Any] = {}
    if before:
        drop, least, most = scores.drop(before, context.metric)
        paired = {
            "drop": drop,
            "drop_interval": (least, most),
            "agreement": scores.value("agreement"),
        }
    return Measures(
        macs=model.macs,
        params=model.params,
        file=context.runtime.file,
        size_mb=context.runtime.size(model) / 1e6,
        split=split or context.corpus.report_split,
        images=len(scores.counts),
        metric=context.metric,
        score=score,
        interval=(low, high),
        metrics={name: scores.value(name) for name in METRICS},
        against_input=context.metric in ("kl", "agreement"),
        loss=math.log(scores.value("perplexity")),
        **paired,
    )


def generations(
    before: LanguageModel, after: LanguageModel, context: LanguageContext
) -> tuple[Generation, ...]:
    """From the start of the report's first passages."""
    prompts = [_prompt(passage) for passage in context.corpus.scored()[:_PROMPTS]]
    replies = [context.runtime.replies(model, prompts, _REPLY_TOKENS) for model in (before, after)]
    texts = (before.tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompts, *replies))
    return tuple(Generation(prompt=p, before=b, after=a) for p, b, a in zip(*texts, strict=True))


def _prompt(passage: Passage) -> list[int]:
    """A chat up to the assistant's first word, or a text's opening."""
    first = int(passage.scored.nonzero()[0])
    end = first if first > 1 else min(_OPENING_TOKENS, len(passage.ids) // 2)
    return passage.ids[:end].tolist()
