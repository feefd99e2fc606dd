"""A simulated GPU. It computes on the CPU, and remembers which tensors would be on `cuda:0`.

It finds tensors on the wrong device, as CUDA would by raising. It knows nothing of kernels,
precision, memory or speed.
"""

import traceback
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")

aten = torch.ops.aten
_CROSS_DEVICES = (aten.copy_.default, aten.set_.source_Storage_storage_offset)
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_")
_Generator = torch.Generator


def _tensors(tree):
    """Those with real memory, which leaves out meta tensors and the fakes of an export."""
    return [x for x in tree_leaves(tree) if type(x) in (Tensor, nn.Parameter) and not x.is_meta]


def _on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_gpu", False)


def _placed(tree, on_gpu):
    """The mark is on the storage, so views and `.data` share it."""
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(tree):
            tensor.untyped_storage().on_gpu = on_gpu
    return tree


def _names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, to_gpu):
        context.to_gpu = to_gpu
        return _placed(tensor.clone(), to_gpu)

    @staticmethod
    def backward(context, gradient):
        return _placed(gradient.clone(), not context.to_gpu), None


class _PlacedGenerator(_Generator):
    def __new__(cls, device=CPU):
        return super().__new__(cls, CPU)

    def __init__(self, device=CPU):
        self._on_gpu = _names_gpu(device)

    @property
    def device(self):
        return GPU if self._on_gpu else CPU


class Simulation:
    def __init__(self):
        self.kernels = 0
        """The operators that ran on the GPU."""
        self.faults = set()
        self.in_hook = False

    def report(self, fault):
        frames = traceback.extract_stack()
        own = [f"{f.filename}:{f.lineno}" for f in frames if "/secateur/" in f.filename]
        self.faults.add(f"{fault} at {' from '.join(own[:-4:-1])}")


class _Python(TorchFunctionMode):
    """Above autograd: whatever names a device or asks for one."""

    def __init__(self, simulation):
        super().__init__()
        self.simulation = simulation

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        real = (
            bool(args) and isinstance(args[0], Tensor) and type(args[0]) in (Tensor, nn.Parameter)
        )
        on_gpu = real and _on_gpu(args[0])
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if on_gpu and attribute in ("device", "is_cpu"):
                return GPU if attribute == "device" else False
            return function(*args)
        if name == "register_hook":  # a backward pass runs outside this mode
            return function(args[0], lambda gradient: self._within(args[1], gradient))
        if on_gpu and name in ("numpy", "__array__") and not kwargs.get("force"):
            self.simulation.report("NumPy reads a GPU tensor")

        to_gpu = any(map(_names_gpu, [*args[1:2], kwargs.get("device")]))
        if (generator := kwargs.get("generator")) is not None:
            draws_on_gpu = to_gpu or any(map(_on_gpu, _tensors(args)))
            if _names_gpu(generator.device) != draws_on_gpu:
                self.simulation.report(f"{name} has a generator of the other device")
        if to_gpu:
            args, kwargs = tree_map(lambda x: CPU if _names_gpu(x) else x, (args, kwargs))
        result = function(*args, **kwargs)

        if name in ("to", "cpu", "type_as", "as_tensor") and real and not result.is_meta:
            others = [*args[1:2], kwargs.get("device")]
            if like := _tensors(others):
                to_gpu = _on_gpu(like[0])
            elif name != "cpu" and not any(isinstance(x, str | torch.device) for x in others):
                return result
            return result if _on_gpu(result) == to_gpu else _Transfer.apply(result, to_gpu)
        if name in ("__deepcopy__", "new_tensor"):
            return _placed(result, on_gpu)
        return _placed(result, True) if to_gpu else result

    def _within(self, function, *args):
        with _Python(self.simulation), mock.patch.object(self.simulation, "in_hook", True):
            return function(*args)


class _Kernels(TorchDispatchMode):
    """Below autograd: every operator's tensors must be on one device, scalars aside."""

    def __init__(self, simulation):
        super().__init__()
        self.simulation = simulation

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        in_autograd = torch._C._current_graph_task_id() >= 0 and not self.simulation.in_hook
        if operator is aten.zeros.default and in_autograd:
            return _placed(result, True)  # autograd's own, which it makes beside the gradients
        tensors = _tensors((args, kwargs))
        if not any(map(_on_gpu, tensors)) or operator in _CROSS_DEVICES:
            return result
        self.simulation.kernels += 1
        kind = operator.overloadpacket.__name__
        if kind in _TAKE_HOST_INDICES:
            tensors = _tensors([args[0], args[2:]])
        # A scalar on the host is passed by value, unless it is joined to others or written to.
        strays = [x for x in tensors if not _on_gpu(x) and (x.ndim or kind in ("stack", "cat"))]
        if strays or (operator._schema.is_mutable and not all(map(_on_gpu, _tensors(args[0])))):
            self.simulation.report(f"{operator} mixes devices")
        return _placed(result, True)


@contextmanager
def simulated_gpu():
    """Jobs within it compute on the simulated GPU, whatever their `device`."""
    simulation, fork_rng = Simulation(), torch.random.fork_rng
    replacements = {
        "secateur.pipeline.execution._choose_device": lambda _: GPU,
        "torch.Generator": _PlacedGenerator,
        "torch.cuda.default_generators": (_Generator(),),
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.get_device_name": lambda *_: "simulated",
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.mem_get_info": lambda *_: (2**33, 2**33),
        "torch.cuda.memory_allocated": lambda *_: 0,
        "torch.cuda.memory_reserved": lambda *_: 0,
        "torch.cuda.synchronize": lambda *_: None,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_, **__: None,
        "torch.random.fork_rng": lambda *_, **__: fork_rng([]),
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        with _Python(simulation), _Kernels(simulation):
            yield simulation
