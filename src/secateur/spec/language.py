"""What processes without torch need to know of language models."""

from typing import Final, Literal

from secateur.spec.base import Record

LANGUAGE_MODELING = "language_modeling"

LLAMA_CPP: Final = "llama.cpp"
TRANSFORMERS: Final = "transformers"
DECODER_RUNTIMES = LLAMA_CPP, TRANSFORMERS
"""Both take a decoder in any precision."""

GGUF_FILE, ARCHIVE = "model.gguf", "pretrained.zip"

GgufType = Literal[
    "Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K", "Q4_1", "Q5_0", "Q5_K", "Q5_1", "Q6_K",
    "Q8_0", "F16",
]  # fmt: skip

PROMPT_TOKENS, REPLY_TOKENS = 64, 32
"""The request that a latency is for. A target's `length` sets the first."""


class Throughput(Record):
    """A language model's speed on the target, for one request at a time."""

    prompt_tokens: int
    reply_tokens: int
    prompt_tokens_per_second: float
    tokens_per_second: float
    """Of the reply."""
    memory_mb: float | None = None
    """The resident memory of llama.cpp's server, with a context just long enough."""


class Generation(Record):
    """What two models write, greedily, after the same prompt."""

    prompt: str
    before: str
    after: str
