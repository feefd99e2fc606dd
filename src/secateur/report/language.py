"""What a report says of a language model: its figures, and how to run its files."""

from collections.abc import Iterator

from secateur.report.figures import amount, percent, size
from secateur.spec.evaluation import Measures
from secateur.spec.language import ARCHIVE, GGUF_FILE

USAGES = {
    GGUF_FILE: (
        "For llama.cpp, with the tokenizer and any chat template",
        f"llama-cli -m {GGUF_FILE}     # a chat in the terminal\n"
        f"llama-server -m {GGUF_FILE}  # or in a browser, with OpenAI's API",
    ),
    ARCHIVE: (
        "For transformers, once it is unpacked",
        "from transformers import pipeline\n\n"
        'print(pipeline("text-generation", "pretrained")("Once upon a time"))',
    ),
    "model.safetensors": (
        "For Secateur: to compress again",
        'import secateur\n\nmodel = secateur.load_model("model.safetensors")',
    ),
}
"""Each file's purpose, and its code."""


def decoder_figures(before: Measures, after: Measures) -> Iterator[tuple[str, str, str]]:
    """Each as a label, a value and a detail. None for other models."""
    if "kl" in after.metrics:
        yield "KL divergence", f"{after.metrics['kl']:.3g}", "from the input's float weights"
        yield "Same next token", percent(after.metrics["agreement"]), "as those weights"
    if (was := before.throughput) and (now := after.throughput):
        for label, old, new in (
            ("Reading", was.prompt_tokens_per_second, now.prompt_tokens_per_second),
            ("Writing", was.tokens_per_second, now.tokens_per_second),
        ):
            yield label, f"{amount(new)} tokens/s", f"from {amount(old)}"
        if was.memory_mb and now.memory_mb:
            yield "Memory", size(1e6 * now.memory_mb), f"from {size(1e6 * was.memory_mb)}"


def decoder_basis(after: Measures) -> Iterator[str]:
    if request := after.throughput:
        yield (
            f"Latency is for a prompt of {request.prompt_tokens} tokens and a reply of "
            f"{request.reply_tokens}, and MACs are for one token."
        )
