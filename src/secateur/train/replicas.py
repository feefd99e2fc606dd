"""The other processes of a run on several devices. The calling process is rank 0.

They only add their share to each step's gradient: reports, snapshots and the decision to stop are
rank 0's. They are started as a module rather than by `multiprocessing`, which would run the
user's script again.
"""

import io
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import distributed

from secateur.memory import reusing_memory
from secateur.model.module import Model
from secateur.spec.errors import InvalidRequestError
from secateur.train.learner import Learner, Mode
from secateur.train.plan import TrainingPlan

_READY = b"\0"
_PATIENCE = timedelta(hours=1)  # the others wait while rank 0 scores the holdout


@dataclass(frozen=True)
class Orders:
    """What a replica reads from its standard input."""

    model: Model
    plan: TrainingPlan
    mode: Mode
    state: bytes
    """The learner's. Pickled as it is, it would come back on rank 0's GPU."""
    device: torch.device
    world: int
    threads: int
    meeting: Path


def check_devices(device: torch.device, world: int) -> None:
    if world > 1 and distributed.is_initialized():
        raise InvalidRequestError(
            "devices: this process is in a torch.distributed group already; use one device"
        )
    if device.type == "cuda" and (device.index or 0) + world > torch.cuda.device_count():
        raise InvalidRequestError(
            f"devices: {world} GPUs were asked for, and there are {torch.cuda.device_count()}"
        )


@contextmanager
def replicas(model: Model, learner: Learner, world: int) -> Iterator[None]:
    """Have `world - 1` other processes train in step with `learner`, a learner of `model`."""
    if world == 1:
        yield
        return
    with ExitStack() as stack:
        meeting = Path(stack.enter_context(TemporaryDirectory(prefix="secateur-"))) / "store"
        threads = max(1, torch.get_num_threads() // world)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        _rehearse(learner)
        torch.save(learner.state_dict(), saved := io.BytesIO())
        state = saved.getvalue()
        # Kept answers are on this device, and of its share of each batch.
        plan = replace(learner.plan, answers=learner.plan.answers and {})
        orders = Orders(model, plan, learner.mode, state, learner.device, world, threads, meeting)
        stack.callback(_leave)  # after the replicas have ended, or they would report the loss
        processes = [stack.enter_context(_started(rank)) for rank in range(1, world)]
        for process in processes:
            _brief(process, orders)
        _join(orders, rank=0)
        learner.share()
        yield


def _rehearse(learner: Learner) -> None:
    """Find how many passes fit in memory, before running out could strand the other devices."""
    buffers = [buffer.clone() for buffer in learner.model.buffers()]
    for batch in learner.batches():
        learner.backward(batch)
        break
    for buffer, before in zip(learner.model.buffers(), buffers, strict=True):
        buffer.copy_(before)


@contextmanager
def _started(rank: int) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", __name__, str(rank)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, bufsize=-1, stdin=pipe, stdout=pipe, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def _brief(process: subprocess.Popen[bytes], orders: Orders) -> None:
    assert process.stdin and process.stdout
    with suppress(BrokenPipeError):
        pickle.dump(orders, process.stdin)
        process.stdin.flush()
    while (byte := process.stdout.read(1)) != _READY:
        if not byte:
            raise RuntimeError(f"a training process ended at its start, status {process.wait()}")


def _join(orders: Orders, rank: int) -> None:
    # Left alone, gloo would listen on the host's public address, and torch would relabel every
    # later traceback of the caller's with a rank.
    variable, hook = "GLOO_SOCKET_IFNAME", sys.excepthook
    ours = variable not in os.environ
    if ours:
        os.environ[variable] = next(n for _, n in socket.if_nameindex() if n in ("lo", "lo0"))
    try:
        distributed.init_process_group(
            "nccl" if orders.device.type == "cuda" else "gloo",
            store=distributed.FileStore(str(orders.meeting), orders.world),
            rank=rank,
            world_size=orders.world,
            timeout=_PATIENCE,
        )
    finally:
        sys.excepthook = hook
        if ours:
            del os.environ[variable]


def _leave() -> None:
    if not distributed.is_initialized():
        return
    if distributed.get_backend() == "nccl":
        # Destroying an NCCL group waits for every rank, and the others are gone.
        distributed.distributed_c10d._abort_process_group()
    else:
        distributed.destroy_process_group()


def _end_with_parent() -> None:
    os.read(0, 1)  # nothing more is sent, so this returns when rank 0's end of the pipe closes
    os._exit(0)


def _serve(rank: int) -> None:
    orders: Orders = pickle.load(sys.stdin.buffer)
    watch = threading.Thread(target=_end_with_parent, daemon=True)
    watch.start()
    torch.set_num_threads(orders.threads)
    device = orders.device
    if device.type == "cuda":
        device = torch.device("cuda", (device.index or 0) + rank)
        torch.cuda.set_device(device)
    learner = Learner(orders.model, orders.plan, orders.mode, device, (rank, orders.world))
    learner.load_state_dict(torch.load(io.BytesIO(orders.state), "cpu", weights_only=True))
    os.write(1, _READY)
    os.dup2(2, 1)  # nobody reads the pipe from here on
    _join(orders, rank)
    learner.share()
    with reusing_memory():
        for batch in learner.batches():
            learner.step(batch)
    watch.join()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
