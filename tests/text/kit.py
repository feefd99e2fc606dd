"""Tiny Hugging Face models with a real tokenizer, and reviews for them to read."""

import html
import json
import re

import numpy as np
import torch
import transformers

from secateur.loading import huggingface
from secateur.spec.models import ModelOptions

GOOD = ["fine", "great", "lovely", "superb"]
BAD = ["awful", "dull", "poor", "weak"]
PLAIN = ["the", "film", "was", "a", "and", "plot", "cast", "very", ",", '"', "."]
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *PLAIN]
TEXTS = ["The film was very dull , and the cast weak .", "superb", "a fine plot 🙂"]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
}
MOODS = {0: "NEGATIVE", 1: "POSITIVE"}


def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def seeded(kind, config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return getattr(kind, "from_config", kind)(config).eval()


def encoder(family="bert", kind=transformers.AutoModelForSequenceClassification, **options):
    sizes = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 40, "pad_token_id": 1}
    return seeded(kind, transformers.AutoConfig.for_model(family, **sizes | options))


def save(network, folder, **options):
    network.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def built(path, **options):
    """The network and its card before capture, which is the slow part and the same for all."""
    network, _, card = huggingface.from_saved(path, ModelOptions.parse(options))
    return network, card


def adapted(network, config):
    """With a PEFT adapter whose weights have moved, as if by training."""
    import peft

    tuned, generator = peft.get_peft_model(network, config), torch.Generator().manual_seed(0)
    for parameter in filter(lambda p: p.requires_grad, tuned.parameters()):
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return tuned.eval()


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def amend(path, **changes):
    write(path, json.loads(path.read_text()) | changes)


def save_embedder(folder, pooling=None, more=("Normalize",)):
    """As sentence-transformers lays a model out."""
    network = encoder(kind=transformers.AutoModel)
    save(network, folder)
    kinds = ["Transformer", "Pooling", *more]
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    write(folder / "modules.json", modules)
    write(folder / "sentence_bert_config.json", {"max_seq_length": 24})
    write(folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
    return network


def encoded(model, texts=TEXTS):
    inputs = tokenizer()(texts, padding=True, return_tensors="pt")
    return {name: inputs[name] for name in model.graph.inputs}


def code_in(page):
    """The loading code of a report."""
    return html.unescape(re.search(r"import numpy as np.*?(?=</code>|</pre>)", page, re.S)[0])


def reviews(count, seed):
    """Texts of 3 to 14 words, each with its mood: 1 where its adjectives are good."""
    random = np.random.default_rng(seed)
    for index in range(count):
        words = [
            *random.choice((BAD, GOOD)[index % 2], 2),
            *random.choice(PLAIN[:8], random.integers(1, 13)),
        ]
        yield " ".join(random.permutation(words)), index % 2
