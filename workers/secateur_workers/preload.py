"""Imported once by the process that jobs are forked from, so that no job pays for the imports.

Nothing here may compute: a pool of OpenMP threads does not survive a fork.
"""

import gc
from contextlib import suppress
from importlib import import_module

import secateur_workers.compute  # noqa: F401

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
