"""A PEFT adapter, such as LoRA's, merged into the weights that it was trained on."""

from dataclasses import fields
from typing import Any

from secateur.formats.weights import listing
from secateur.loading.huggingface.repository import ADAPTER_CONFIG, Repository
from secateur.loading.huggingface.weights import read_weights
from secateur.spec.errors import InvalidModelError

_MERGEABLE = ("LORA", "IA3", "LOHA", "LOKR")
# Settings that name code to import, or only say how the adapter was initialised or wrapped.
_IGNORED = (
    "auto_mapping", "megatron_config", "megatron_core", "runtime_config", "task_type",
    "base_model_name_or_path", "loftq_config", "eva_config", "corda_config",
)  # fmt: skip
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The initialisations that leave the base's weights as they are. PiSSA's and others change them."""
_MERGE_YOURSELF = "merge it with peft's merge_and_unload(), and save that with save_pretrained"


def merge_adapter(network: Any, repository: Repository) -> tuple[Any, set[str]]:
    """The network with the repository's adapter in it, and the weights that this replaced whole."""
    import peft  # here, because it takes seconds

    given = repository.json(ADAPTER_CONFIG)
    if (method := given.get("peft_type")) not in _MERGEABLE:
        raise InvalidModelError(
            f"its adapter's peft_type is {method!r:.40}, and only {', '.join(_MERGEABLE)} are "
            f"merged here; {_MERGE_YOURSELF}"
        )
    for name in ("layer_replication", "alora_invocation_tokens"):
        if given.get(name):
            raise InvalidModelError(f"its adapter sets `{name}`; {_MERGE_YOURSELF}")
    if (start := given.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
        raise InvalidModelError(
            f"its adapter's init_lora_weights is {start!r:.40}, which changed the base's weights "
            f"too; {_MERGE_YOURSELF}"
        )
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[peft.PeftType(method)]
    known = {field.name for field in fields(kind) if field.init} - {*_IGNORED, "init_lora_weights"}
    adapted = peft.PeftModel(network, kind(**{k: v for k, v in given.items() if k in known}))

    state = read_weights(repository, files=("adapter_model.safetensors", "adapter_model.bin"))
    wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    shapes = {key: tensor.shape for key, tensor in (adapted.state_dict() | wanted).items()}
    misfits = {key for key, tensor in state.items() if shapes.get(key) != tensor.shape}
    if misfits := misfits or wanted.keys() - state.keys():
        raise InvalidModelError(
            f"its adapter does not fit {type(network).__name__} at {listing(sorted(misfits))}; "
            "give the base that it was trained on, and `classes` if it brings a head of its own"
        )
    peft.set_peft_model_state_dict(adapted, state)
    whole = {key.removeprefix("base_model.model.") for key in state}
    return adapted.merge_and_unload().requires_grad_(), whole
