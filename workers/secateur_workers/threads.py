"""torch's thread count: one in the fork server, and the machine's own again in each job.

OpenMP starts its threads at the first parallel operator. A child that is forked after that has
none of them, and its own first parallel operator waits for them for ever.
"""

import torch

_MACHINE = torch.get_num_threads()


def hold() -> None:
    """From here on, no operator starts a thread."""
    torch.set_num_threads(1)


def release(count: int | None) -> None:
    """Use `count` threads, or by default as many as torch would have taken."""
    torch.set_num_threads(count or _MACHINE)
