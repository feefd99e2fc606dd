"""Tiny decoders of every family, with tokenizers of every kind, and text that they can learn."""

import json
import random
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache

import gguf
import httpx
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CRIES = {"cat": "purrs", "dog": "barks", "owl": "hoots", "cow": "moos", "frog": "croaks"}
_PLACES = "garden", "barn", "kitchen", "forest", "river", "cellar"

_LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_WINDOWED = {"sliding_window": 8, "head_dim": 32, "query_pre_attn_scalar": 48}
VARIANTS = {
    "llama": ("llama", "smollm", {"tie_word_embeddings": True}),
    "llama3": ("llama", "llama3", {"rope_parameters": _LLAMA_3, "attention_bias": True}),
    "mistral": ("mistral", "sentencepiece", {"head_dim": 32}),
    "qwen2": ("qwen2", "qwen", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", "qwen", {"head_dim": 32}),
    "gemma": ("gemma", "gemma", {"head_dim": 32}),
    "gemma2": ("gemma2", "gemma", {**_WINDOWED, "attn_logit_softcapping": 2.0}),
    "gemma3": (
        "gemma3_text",
        "gemma",
        {**_WINDOWED, "num_hidden_layers": 4, "sliding_window_pattern": 3},
    ),
    "gpt2": ("gpt2", "gpt2", {}),
}
"""Each with its `model_type`, its kind of tokenizer, and what sets its config apart."""


def sentences(count, seed=0):
    draw, lines = random.Random(seed), []
    for _ in range(count):
        animal, place, n = draw.choice([*_CRIES]), draw.choice(_PLACES), draw.randrange(10, 30)
        lines.append(f"The {animal} in the {place} {_CRIES[animal]} {n} times. It's the {place}.")
    return lines


def chats(count, seed=0):
    return [
        {"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]}
        for a, b in (line.split(". ") for line in sentences(count, seed))
    ]


@cache
def tokenizer(kind):
    pieces = kind in ("sentencepiece", "gemma")
    made = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True) if pieces else models.BPE())
    bare = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    plain = splitters.ByteLevel(add_prefix_space=False)
    by_threes = _QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
    made.pre_tokenizer = {
        "gpt2": plain,
        "smollm": splitters.Sequence([splitters.Digits(individual_digits=True), plain]),
        "qwen": splitters.Sequence([splitters.Split(Regex(_QWEN), "isolated"), bare]),
        "llama3": splitters.Sequence([splitters.Split(Regex(by_threes), "isolated"), bare]),
    }.get(kind, splitters.Metaspace())
    trainer = trainers.BpeTrainer(
        vocab_size=370,
        special_tokens=_SPECIAL,
        initial_alphabet=[] if pieces else splitters.ByteLevel.alphabet(),
        show_progress=False,
    )
    made.train_from_iterator([*sentences(200), "user assistant"], trainer)
    made.decoder = decoders.ByteLevel()
    if pieces:
        rules = json.loads(made.to_str())
        vocabulary = rules["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        made = Tokenizer.from_str(json.dumps(rules))
        made.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
        made.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    if kind == "gemma":
        made.normalizer, made.pre_tokenizer = normalizers.Replace(" ", "▁"), None
    if pieces or kind == "llama3":
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="<|im_end|>",
        chat_template=None if kind == "gpt2" else TEMPLATE,
    )


def network(variant="llama", **changes):
    """With random norms and biases too, since fresh ones would hide a mistake in them."""
    family, _, settings = VARIANTS[variant]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 256, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        **sizes | settings | changes,
        vocab_size=448,
        max_position_embeddings=128,
        initializer_range=0.1,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    made = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in made.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return made.eval()


def save(made, folder, variant="llama"):
    made.save_pretrained(folder)
    tokenizer(VARIANTS[variant][1]).save_pretrained(folder)
    return folder


def trained():
    """A Llama of four layers that has learnt the sentences, as text and as chats."""
    made, tokens = network(num_hidden_layers=4), tokenizer("smollm")
    asked = [tokens.apply_chat_template(chat["messages"], tokenize=False) for chat in chats(300)]
    lines = [line + "\n" for line in sentences(300)]
    ids = torch.tensor(tokens.encode("".join(lines + asked))).unfold(0, 64, 1)
    optimizer = torch.optim.Adam(made.parameters(), 4e-3)
    for _ in range(80):
        batch = ids[torch.randint(len(ids), (8,))]
        made(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return made


def in_llama_cpp(file, text):
    """The tokens that llama.cpp makes of a text, and its logits for each."""
    output = file.with_suffix(".logits")
    command = "llama-results", "-m", file, "-p", text, "-o", output, "-t", "1", "-c", "128"
    subprocess.run(command, check=True, capture_output=True)
    ids, logits = (torch.tensor(each.data) for each in gguf.GGUFReader(output).tensors)
    return ids.long(), logits.view(len(ids), -1)


def quantized_by_llama_cpp(file, kind):
    made = file.with_name(f"{kind}.gguf")
    subprocess.run(["llama-quantize", file, made, kind, "1"], check=True, capture_output=True)
    return made


@contextmanager
def llama_server(file):
    """As a user starts it. Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    command = "llama-server", "-m", file, "--port", str(port), "-t", "1"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(0.05)
            yield url
        finally:
            server.kill()


def assert_same_file(first, second):
    assert first.types == second.types
    assert all(torch.equal(first.tensor(name), second.tensor(name)) for name in first.weights)


def chat(command, question):
    """What `llama-cli` prints for one turn."""
    options = "-p", question, "--single-turn", "--temp", "0", "-n", "20", "-t", "1"
    ran = subprocess.run(
        [*command, *options], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    return ran.stdout
