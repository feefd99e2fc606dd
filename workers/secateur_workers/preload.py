"""Imported once by the process that jobs are forked from, so that no job pays for the imports."""

import gc
from contextlib import suppress
from importlib import import_module

from secateur_workers import threads

threads.hold()  # first, because any import may compute
import_module("secateur_workers.compute")

# What torch.export and the optimisers import on first use. A name that torch drops costs only time.
for module in (
    "networkx",
    "torch._dynamo",
    "torch._functorch.aot_autograd",
    "torch.export._trace",
    "torch.export.pt2_archive._package",
):
    with suppress(ImportError):
        import_module(module)

# Otherwise each job's first collection would copy every page that holds an object.
gc.freeze()
