"""The modules that hold a model's layers under their source's names.

The graph calls the layers directly. So whatever needs a holder's own `forward` would be accepted
and have no effect, and is refused.
"""

from typing import Any, NoReturn

from torch import nn

from secateur.spec.errors import InvalidRequestError

_FIX = "model.apply_to(net) gives your own module with the cuts in it"


class FixedChildren(nn.Module):
    """A layer may be exchanged for another, which the graph then calls. Nothing else may."""

    def __setattr__(self, name: str, value: Any) -> None:
        self._check_child(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._check_child(name, module)
        super().add_module(name, module)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"the model has no {name!r}: of its source it keeps only the layers that have "
                f"tensors, and dropout; {_FIX}"
            ) from None

    def _check_child(self, name: str, new: object) -> None:
        old = vars(self).get("_modules", {}).get(name)
        added = old is None and isinstance(new, nn.Module)
        if added or (isinstance(old, Holder) and not isinstance(new, Holder)):
            raise InvalidRequestError(
                f"{name}: the model's graph would never call what you put there, since only its "
                f"convolutions, linears, norms and dropout are modules that run; {_FIX}"
            )


class Holder(FixedChildren):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def _never_runs(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidRequestError(
            f"{self._path} only holds layers, which the model's graph calls, so it cannot be "
            f"called and a hook on it would never fire; hook one of its layers, or {_FIX}"
        )

    forward = register_forward_hook = register_forward_pre_hook = _never_runs
    register_backward_hook = register_full_backward_hook = _never_runs
    register_full_backward_pre_hook = _never_runs
