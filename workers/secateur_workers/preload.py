"""Imported once by the process that jobs are forked from, so that no job pays for the imports."""

import gc
from contextlib import suppress
from importlib import import_module

from secateur_workers import threads

threads.hold()  # first, because any import may compute
import_module("secateur_workers.compute")

# What most jobs import on first use. A name that its library drops costs only time.
for module in (
    "networkx",
    "scipy.stats",
    "sympy.tensor.tensor",
    "tabulate",
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch._inductor.ir",
    "torch.export._trace",
    "torch.export.pt2_archive._package",
):
    with suppress(ImportError):
        import_module(module)

# Otherwise each job's first collection would copy every page that holds an object.
gc.freeze()
