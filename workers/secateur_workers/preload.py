"""Imported once by the process that jobs are forked from, so that no job pays for the imports.

Nothing here may compute: a pool of OpenMP threads does not survive a fork.
"""

import gc

import onnxruntime  # noqa: F401
import torch._dynamo  # noqa: F401  (which torch.export and every optimiser import on first use)

import secateur_workers.compute  # noqa: F401

# Otherwise each job's first collection would copy every page that holds an object.
gc.freeze()
