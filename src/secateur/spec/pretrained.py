"""What a model from Hugging Face keeps, so that it can be written for its own libraries again."""

from typing import Annotated

from pydantic import Field

from secateur.spec.base import Record
from secateur.spec.evaluation import Measures

ENCODER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
"""sentence-transformers' settings of an encoder. Its early releases named them by family."""
SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    *ENCODER_FILES,
    "config_sentence_transformers.json",
)
"""Kept beside `config.json`, and that of each module in `modules.json`."""

# A length in the pattern itself would compile to tens of megabytes, since `\w` is all of Unicode.
SettingsName = Annotated[
    str, Field(pattern=r"^([A-Za-z0-9_][\w.-]*/)?\w[\w-]*\.json$", max_length=200)
]


class Evidence(Record):
    """What the job that made a model measured."""

    checksum: int
    """Of the weights that it holds for."""
    verdict: str
    before: Measures
    after: Measures


class Pretrained(Record):
    settings: dict[SettingsName, str] = Field(max_length=64)
    """The text of each of the source's JSON files, but for `tokenizer.json`."""
    evidence: Evidence | None = None
