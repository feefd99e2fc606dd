"""llama.cpp's own server, as a child process that holds one file."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import httpx
import psutil
import torch
from torch import Tensor

from secateur.spec.errors import ExportError

PROGRAM = "llama-server"
_START_SECONDS = 600


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


@dataclass(frozen=True)
class LlamaServer:
    process: subprocess.Popen[bytes]
    client: httpx.Client
    log: IO[bytes]

    def tokenize(self, text: str) -> list[int]:
        return self._post("/tokenize", content=text, add_special=False)["tokens"]

    def final_states(self, ids: Sequence[int]) -> Tensor:
        """(tokens, width). No program of llama.cpp's gives the logits of a chat's every token."""
        return torch.tensor(self._post("/embeddings", content=list(ids))[0]["embedding"])

    def complete(self, ids: Sequence[int], count: int, **options: Any) -> dict[str, Any]:
        """Greedily, and with the whole prompt read anew."""
        options = {"temperature": 0, "cache_prompt": False, "return_tokens": True} | options
        return self._post("/completion", prompt=list(ids), n_predict=count, **options)

    @property
    def version(self) -> str:
        return self.client.get("/props").json()["build_info"]

    @property
    def memory_bytes(self) -> int:
        return psutil.Process(self.process.pid).memory_info().rss

    def wait(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.client.get("/health", timeout=5).is_success:
                    return
            time.sleep(0.02)
        raise self._failure("did not load the file")

    def _post(self, path: str, **body: Any) -> Any:
        try:
            answer = self.client.post(path, json=body)
        except httpx.TransportError as error:
            raise self._failure("stopped") from error
        if not answer.is_success:
            raise ExportError(f"{PROGRAM} answered {answer.text:.300}; install a recent llama.cpp")
        return answer.json()

    def _failure(self, what: str) -> ExportError:
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").splitlines() or ["no output"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
        return ExportError(f"{PROGRAM} {what} ({cause.strip():.300}); install a recent llama.cpp")


@contextmanager
def serving(
    file: Path, tokens: int, threads: int, *, on_gpu: bool = False, states: bool = False
) -> Iterator[LlamaServer]:
    """For texts of up to `tokens`. With `states` it gives those too, and is not fit for timing."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [PROGRAM, "--model", file, "--host", "127.0.0.1", "--port", port, "--parallel", 1]
    command += ["--ctx-size", tokens + 1, "--threads", threads, "--cache-ram", 0, "--no-warmup"]
    command += ["--gpu-layers", 999] if on_gpu else ["--device", "none"]
    command += ["--chat-template", "chatml"]  # it is sent tokens, and need not parse the model's
    if states:
        command += ["--embeddings", "--pooling", "none", "-b", tokens + 1, "-ub", tokens + 1]
    key = secrets.token_hex()  # other users of this machine can reach the port
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_")}
    environment |= {"LLAMA_API_KEY": key, "OMP_NUM_THREADS": str(threads)}
    with (
        TemporaryFile() as log,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {key}"},
            timeout=None,
            trust_env=False,
            verify=False,  # there is no TLS, and loading the certificates takes a while
        ) as client,
        subprocess.Popen(
            [*map(str, command)], stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        ) as process,
    ):
        try:
            server = LlamaServer(process, client, log)
            server.wait()
            yield server
        finally:
            process.kill()
