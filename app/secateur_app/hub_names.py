"""Recognising a model of the Hugging Face Hub that was given without its `hf:`."""

import re

_NAME = r"\w[\w.-]*/\w[\w.-]*"
_PAGE = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?!datasets/|spaces/)"
    r"(?P<name>\w[\w.-]*(?:/(?!tree/)\w[\w.-]*)?)(?:/tree/(?P<revision>[\w.-]+))?/?(?:[?#].*)?"
)


def from_page(url: str) -> str | None:
    """The architecture whose page this is. The address of one of its files is no page."""
    if not (page := _PAGE.fullmatch(url)):
        return None
    revision = page["revision"] or "main"
    return f"hf:{page['name']}" + f"@{revision}" * (revision != "main")


def meant_by(given: str) -> str | None:
    """The same, for its page or for a bare ORG/NAME."""
    return from_page(given) or (f"hf:{given}" if re.fullmatch(_NAME, given) else None)
