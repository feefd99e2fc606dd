"""Running a module beside a `Model`, layer by layer, to find where the two part."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from secateur.memory import is_out_of_memory
from secateur.model.comparison import difference, outputs
from secateur.model.execution import Interpreter, run_with_hooks
from secateur.model.graph import Node, Stored, leaves
from secateur.model.inputs import Inputs
from secateur.model.module import Model

_SAMPLED = 4099
"""Values kept of each layer's output. A prime, so that a stride seldom lands on one channel."""


class WatchingCalls(TorchFunctionMode):
    """Tells `seen` of each torch function's name, the ids of its arguments, and its result."""

    def __init__(self, seen: Callable[[str, list[int], Any], None]) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._seen(getattr(func, "__name__", ""), [*map(id, leaves([args, kwargs]))], result)
        return result


@dataclass(frozen=True)
class Parting:
    """Where a module stops computing what the model does."""

    matched: tuple[Node, ...]
    """The model's layers that it was in step with until then."""
    suspects: tuple[str, ...]
    """The modules that have run since the last of those, the latest first."""
    reason: str


class _OutOfStepError(Exception):
    pass


class Lockstep:
    """Knows a layer by its tensors, so it is the same whether the module calls it or `F.linear`."""

    def __init__(self, model: Model, weights: Mapping[str, Tensor], inputs: Inputs) -> None:
        """`weights` are the module's tensors, under the model's keys."""
        self._inputs = inputs
        self._layers: dict[tuple[str, int], list[tuple[Node, Tensor]]] = defaultdict(list)
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.nodes = [node for node in model.graph.nodes if _tensor_of(node) in weights]

        def record(env: Interpreter, node: Node) -> Any:
            if isinstance(result := env.call(node), Tensor):
                key = node.kind, id(weights[_tensor_of(node)])
                self._layers[key].append((node, _sample(result)))
                self._shapes[node.name] = result.shape
            return result

        hooks = {node.name: record for node in self.nodes}
        self._outputs = outputs(
            partial(run_with_hooks, model.graph, model.tensor, hooks=hooks), inputs
        )

    def run(self, call: Callable[..., Any], modules: Mapping[str, nn.Module]) -> Parting | None:
        """None if the outputs are the model's. `modules` are all that `call` may run, by path."""
        matched: list[Node] = []
        running: list[str] = []
        recent: list[str] = []

        def enter(path: str, *_: Any) -> None:
            running.append(path)
            recent.append(path)

        def leave(*_: Any) -> None:
            running.pop()

        def compare(kind: str, arguments: list[int], result: Any) -> None:
            calls = [each for key in arguments for each in self._layers.get((kind, key), ())]
            if calls:
                matched.append(self._match(calls, result))
                recent[:] = running

        def watched(*inputs: Tensor) -> Any:
            with WatchingCalls(compare):
                return call(*inputs)

        with ExitStack() as hooks:
            for path, module in modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(enter, path)))
                hooks.enter_context(module.register_forward_hook(leave))
            try:
                reason = difference(self._outputs, outputs(watched, self._inputs))
            except _OutOfStepError as error:
                reason = str(error)
            except Exception as error:  # the user's forward may raise anything
                if is_out_of_memory(error):
                    raise
                reason = (
                    f"it raises {type(error).__name__}: {str(error).partition(chr(10))[0]:.200}"
                )
        suspects = tuple(dict.fromkeys(reversed([*recent, *running])))
        return Parting(tuple(matched), suspects, reason) if reason else None

    def _match(self, calls: list[tuple[Node, Tensor]], result: Tensor) -> Node:
        """Which of a layer's calls in the model gave this result."""
        for node, sample in calls:
            same_shape = result.shape == self._shapes[node.name]
            if same_shape and not difference([sample], [_sample(result)]):
                return node
        raise _OutOfStepError(f"{_tensor_of(calls[0][0])} meets other values than it should")


def _tensor_of(node: Node) -> str:
    """The key of a layer's weight, or of its bias where the weight is computed."""
    held = (node.args.get(name) for name in ("weight", "bias"))
    return next((each.name for each in held if isinstance(each, Stored)), "")


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // _SAMPLED | 1].clone()
