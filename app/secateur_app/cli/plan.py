"""A recipe with its inputs, checked as far as is possible without reading them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from secateur.report.folder import REPORT_FILE, RESULT_FILE
from secateur.report.summary import SUMMARY_FILE
from secateur.report.usage import PLAN_FILE
from secateur.spec.base import Spec
from secateur.spec.errors import InvalidRequestError
from secateur.spec.language import GGUF_FILE
from secateur.spec.models import Card
from secateur.spec.service import MODEL_FILE
from secateur_app import hub_names
from secateur_app.cli.recipes import Inputs, Recipe

_HUBS = ("timm:", "torchvision:", "hf:")
_URLS = ("https://", "http://", "s3://")
_RESULT = (
    REPORT_FILE,
    RESULT_FILE,
    SUMMARY_FILE,
    PLAN_FILE,
    MODEL_FILE,
    "model.pt2",
    "model.onnx",
    GGUF_FILE,
    "masked.pt",
    "dataset.zip",
    "dataset.npz",
    "grid.png",
)


@dataclass(frozen=True)
class InputReference:
    """A model or dataset input: a path, options alone (such as an architecture), or an id."""

    path: Path | None
    options: dict[str, Any]
    id: str | None = None

    @property
    def name(self) -> str:
        if self.path:
            return self.path.absolute().name
        if url := self.options.get("url"):
            return url.partition("?")[0].rpartition("/")[2]
        return self.id or self.options.get("architecture") or self.options["source"]

    @property
    def may_generate(self) -> bool:
        """Whether it could turn out to be a language model, once it is read."""
        if architecture := self.options.get("architecture"):
            return bool(architecture.startswith("hf:"))
        return Path(self.name).suffix not in (".pt2", ".onnx")


@dataclass(frozen=True)
class Invocation:
    recipe: Recipe
    model: InputReference | None
    dataset: InputReference | None
    otherwise: Callable[[], Recipe] | None = None
    """Where `recipe` is for a language model with no data: the one for any other model."""

    def __post_init__(self) -> None:
        self.recipe.check_inputs(has_model=bool(self.model), has_dataset=bool(self.dataset))

    def recipe_for(self, card: Card | None) -> Recipe:
        generates = card is not None and card.task_info.generates
        return self.otherwise() if self.otherwise and not generates else self.recipe

    @property
    def title(self) -> str:
        return self.recipe.name or " on ".join(s.name for s in (self.model, self.dataset) if s)


def sources(
    model: str | None, dataset: str | None, inputs: Inputs
) -> tuple[InputReference | None, InputReference | None]:
    options = inputs.model
    if meant := hub_names.from_page(model or "") or hub_names.meant_by(options.architecture or ""):
        raise InvalidRequestError(f"for that model of the Hugging Face Hub, write {meant}")
    if model and model.startswith(_HUBS) and not Path(model).exists():
        options = options.model_copy(update={"architecture": model, "pretrained": True})
        model = None
    return (
        _source("model", model, options, needs_no_file=bool(options.architecture)),
        _source("dataset", dataset, inputs.dataset, needs_no_file=bool(inputs.dataset.source)),
    )


def _source(
    kind: str, given: str | None, spec: Spec, *, needs_no_file: bool
) -> InputReference | None:
    options = spec.model_dump(mode="json", exclude_unset=True)
    if given and given.startswith(_URLS):
        return InputReference(None, {**options, "url": given})
    if given is None:
        return InputReference(None, options) if needs_no_file or options.get("url") else None
    if re.fullmatch(kind + r"_[0-9a-f]{26}", given):
        if options:
            raise InvalidRequestError(
                f"{kind}.{next(iter(options))}: {given} got its options when it was uploaded; "
                "leave this out, or give the file again"
            )
        return InputReference(None, {}, given)
    if not (path := Path(given).expanduser()).exists():
        meant = kind == "model" and not path.parent.exists() and hub_names.meant_by(given)
        hint = f"; for the model on the Hugging Face Hub, write {meant}" if meant else ""
        raise InvalidRequestError(f"--{kind}: there is no file or folder {given}{hint}")
    return InputReference(path, options)


@contextmanager
def output_folder(wanted: Path | None, names: Sequence[str] = ()) -> Iterator[Path]:
    """A folder that holds no result yet, or none of `names`.

    It is made at the start, so that no job ends with nowhere to go.
    """
    folder, number = wanted or Path("secateur-out"), 1
    while taken := [folder / name for name in names or _RESULT if (folder / name).exists()]:
        if wanted:
            raise InvalidRequestError(f"--out: {taken[0]} would be lost; name another folder")
        folder = Path(f"secateur-out-{(number := number + 1)}")
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidRequestError(f"--out: {folder} cannot be used ({error.strerror})") from None
    try:
        yield folder
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
