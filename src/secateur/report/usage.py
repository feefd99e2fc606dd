"""What each delivered file is for, and the code that loads it."""

from dataclasses import dataclass

from secateur.report import language
from secateur.report.loading_code import filler, loading_code
from secateur.spec.models import Card
from secateur.spec.previews import Wiring
from secateur.spec.quantization import file_name
from secateur.spec.runtimes import INT4_RUNTIME
from secateur.spec.speed import Target
from secateur.spec.text import TOKENIZER_FILE

PLAN_FILE = "plan.json"

_ONNX_FILES = {
    file_name("int8"): "In int8, for ONNX Runtime or OpenVINO on a CPU",
    file_name("fp16"): "In fp16: half the size",
    file_name("int4"): f"With 4-bit weights: the smallest. It needs ONNX Runtime {INT4_RUNTIME}",
    file_name(None): "For ONNX Runtime, or any runtime that reads ONNX",
}


@dataclass(frozen=True)
class Usage:
    file: str
    size: int
    purpose: str
    code: str


def usages(
    files: dict[str, int],
    card: Card | None,
    target: Target | None = None,
    wiring: Wiring | None = None,
) -> list[Usage]:
    """For files by name, with their sizes. The one that is best to deploy comes first."""
    known = _for_model(card, target or Target(), wiring or Wiring()) if card else {}
    listed = [Usage(name, files[name], *known[name]) for name in known if name in files]
    return listed + [Usage(n, size, *_for_other(n)) for n, size in files.items() if n not in known]


def _for_model(card: Card, target: Target, wiring: Wiring) -> dict[str, tuple[str, str]]:
    if card.task_info.generates:
        return language.USAGES
    on_gpu = target.device == "cuda"
    zeros = ", ".join(
        f"{each.name}=" * each.keyword + filler("torch", card, each, ', device="cuda"' * on_gpu)
        for each in card.signature
    )
    return {
        **{
            name: (purpose, str(loading_code(name, card, target, wiring)))
            for name, purpose in _ONNX_FILES.items()
        },
        TOKENIZER_FILE: ("For `tokenizers`, to make the inputs as the code above does", ""),
        "model.pt2": (
            "For PyTorch, with no need of Secateur or of the model's class",
            'import torch\n\nmodel = torch.export.load("model.pt2").module()'
            + '.to("cuda")' * on_gpu
            + f"\noutputs = model({zeros})  # any batch size",
        ),
        "model.safetensors": (
            "For Secateur: to train further, or to compress again",
            'import secateur\n\nmodel = secateur.load_model("model.safetensors")  # an nn.Module\n'
            "outputs = model(model.example())",
        ),
        "masked.pt": (
            "For the original class, with zeros for what was cut, and so no faster",
            'import torch\n\nstate = torch.load("masked.pt", weights_only=True)\n'
            "# your_model.load_state_dict(state)",
        ),
    }


def _for_other(name: str) -> tuple[str, str]:
    if name == PLAN_FILE:
        command = f"secateur run --recipe {PLAN_FILE} --model MODEL --dataset DATASET"
        return "The steps that make this model again, from these weights or retrained ones", command
    if name.endswith(".png"):
        return "A picture of the images, with a row for each class", ""
    if name == "splits.npz":
        return "With the real images for scoring; what a later job on this dataset reads", ""
    purpose = "As class folders" if name.endswith(".zip") else "As NumPy arrays"
    return purpose, f'import secateur\n\ndata = secateur.load_dataset("{name}")'
