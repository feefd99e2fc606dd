"""Where a decoder will live: which types each runtime loads, and scoring and timing it there."""

import re
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from secateur.host import cpu_cores, cpu_name
from secateur.language import llama_server
from secateur.language.decoder import Decoder
from secateur.language.forward import final_states
from secateur.language.gguf_check import check_gguf
from secateur.language.gguf_file import gguf_size, write_gguf
from secateur.language.grids import FLOAT, types_for
from secateur.language.pretrained import BITS, load_pretrained, pretrained_size, write_pretrained
from secateur.language.sampling import continued
from secateur.language.vocabulary import endings
from secateur.spec.errors import ExportError, InvalidRequestError, MeterError
from secateur.spec.events import Reporter
from secateur.spec.language import ARCHIVE, GGUF_FILE, LLAMA_CPP, TRANSFORMERS
from secateur.spec.speed import Target

Ids = Sequence[int]


class Response(NamedTuple):
    """What it took to read a prompt and to write a reply."""

    prompt_ms: float
    reply_ms: float
    """From the reply's first token to its last."""
    memory_bytes: int | None = None


Responder = Callable[[Ids, int], Response]
"""From a prompt, and the count of tokens to write."""


@dataclass(frozen=True)
class DecoderRuntime(ABC):
    """What it cannot run itself is simulated: in float32, on the deployed file's values."""

    target: Target
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    """Where the job computes."""

    file: ClassVar[str]
    mixes_types: ClassVar[bool]
    """Whether each matrix is best given a type of its own."""

    @property
    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def types_for(self, model: Decoder, name: str) -> list[str]:
        """The types that it loads this matrix in, by rising size."""

    @abstractmethod
    def size(self, model: Decoder) -> int:
        """The bytes of the deployed file."""

    @abstractmethod
    def responder(self, model: Decoder, tokens: int) -> AbstractContextManager[Responder]:
        """The deployed file, loaded for timing prompts and replies of so many tokens together."""

    @property
    def installed(self) -> bool:
        return True

    @property
    def hardware(self) -> str:
        return torch.cuda.get_device_name() if self.target.device == "cuda" else cpu_name()

    def check(self) -> None:
        """Refuse a target that this machine cannot time."""
        if self.target.device == "cuda" and not torch.cuda.is_available():
            raise MeterError('target.device: this machine has no CUDA GPU; write "cpu"')
        if self.target.threads > (cores := cpu_cores()):
            raise MeterError(f"target.threads: this machine has {cores} cores; ask for no more")

    def admit(self, model: Decoder) -> None:
        """Refuse now a model whose file would fail its check at the end."""
        return

    def final_states(
        self, model: Decoder, texts: Sequence[Tensor], reporter: Reporter
    ) -> list[Tensor]:
        return final_states(model, texts, self.device, reporter)

    def replies(self, model: Decoder, prompts: Sequence[Ids], count: int) -> list[Ids]:
        """Greedy, and of at most `count` tokens."""
        length = min(max(map(len, prompts)) + count, model.architecture.context)
        texts, stops = continued(model, prompts, length, self.device, Reporter()), endings(model)
        replies = [ids[len(p) :][:count].tolist() for ids, p in zip(texts, prompts, strict=True)]
        return [r[: next((n for n, t in enumerate(r) if t in stops), None)] for r in replies]


class LlamaCpp(DecoderRuntime):
    file, mixes_types = GGUF_FILE, True

    @property
    def installed(self) -> bool:
        return llama_server.is_installed()

    @property
    def version(self) -> str:
        said = subprocess.run([llama_server.PROGRAM, "--version"], capture_output=True, text=True)
        return found[1] if (found := re.search("version: (.*)", said.stderr)) else "unknown"

    def check(self) -> None:
        if not self.installed:
            raise MeterError(
                f"target.runtime: speed in llama.cpp cannot be measured, since "
                f"{llama_server.PROGRAM} is not on the path; install llama.cpp, or give a size"
            )
        super().check()

    def types_for(self, model: Decoder, name: str) -> list[str]:
        return types_for(model.weights[name].shape[1])

    def size(self, model: Decoder) -> int:
        return gguf_size(model)

    def admit(self, model: Decoder) -> None:
        with TemporaryDirectory() as folder:
            write_gguf(model, file := Path(folder, GGUF_FILE))
            if self.installed:
                check_gguf(model, file)

    def final_states(
        self, model: Decoder, texts: Sequence[Tensor], reporter: Reporter
    ) -> list[Tensor]:
        if not self.installed:
            return super().final_states(model, texts, reporter)
        states = []
        with self._serving(model, max(map(len, texts)), torch.get_num_threads(), True) as server:
            for done, ids in enumerate(texts, 1):
                states.append(server.final_states(ids.tolist()).to(self.device))
                reporter.progress("scoring in llama.cpp", done / len(texts))
        return states

    def replies(self, model: Decoder, prompts: Sequence[Ids], count: int) -> list[Ids]:
        if self.installed:
            tokens, threads = max(map(len, prompts)) + count, torch.get_num_threads()
            # The server refuses to hand over a reply that is not valid UTF-8.
            with self._serving(model, tokens, threads) as server, suppress(ExportError):
                return [server.complete(prompt, count)["tokens"] for prompt in prompts]
        return super().replies(model, prompts, count)

    @contextmanager
    def responder(self, model: Decoder, tokens: int) -> Iterator[Responder]:
        # It is made to write one letter, so that it neither stops early nor writes invalid UTF-8.
        letter = [(model.tokenizer.encode("a", add_special_tokens=False)[-1], 1e4)]
        with self._serving(model, tokens, self.target.threads) as server:

            def respond(prompt: Ids, count: int) -> Response:
                took = server.complete(prompt, count, logit_bias=letter)["timings"]
                return Response(took["prompt_ms"], took["predicted_ms"], server.memory_bytes)

            yield respond

    @contextmanager
    def _serving(
        self, model: Decoder, tokens: int, threads: int, states: bool = False
    ) -> Iterator[llama_server.LlamaServer]:
        on_gpu = self.target.device == "cuda"
        with TemporaryDirectory() as folder:
            write_gguf(model, file := Path(folder, GGUF_FILE))
            with llama_server.serving(
                file, tokens, threads, on_gpu=on_gpu, states=states
            ) as server:
                yield server


class Transformers(DecoderRuntime):
    file, mixes_types = ARCHIVE, False

    @property
    def version(self) -> str:
        return version("transformers")

    def types_for(self, model: Decoder, name: str) -> list[str]:
        """compressed-tensors packs only `nn.Linear`, which GPT-2's layers are not."""
        linear = name.startswith("blk.") and not model.architecture.family.transposed
        fitting = types_for(model.weights[name].shape[1])
        return [kind for kind in fitting if kind == FLOAT or (linear and kind in BITS)]

    def size(self, model: Decoder) -> int:
        return pretrained_size(model)

    @contextmanager
    def responder(self, model: Decoder, tokens: int) -> Iterator[Responder]:
        threads = torch.get_num_threads()
        with TemporaryDirectory() as folder:
            write_pretrained(model, Path(folder))
            network = load_pretrained(Path(folder)).to(self.target.device)

            @torch.inference_mode()
            def respond(prompt: Ids, count: int) -> Response:
                ids, cache, times = list(prompt), None, [time.perf_counter()]
                for _ in range(count):
                    given = torch.tensor([ids], device=self.target.device)
                    output = network(given, past_key_values=cache, use_cache=True, logits_to_keep=1)
                    ids, cache = [int(output.logits.argmax())], output.past_key_values
                    times.append(time.perf_counter())
                return Response(1e3 * (times[1] - times[0]), 1e3 * (times[-1] - times[1]))

            torch.set_num_threads(self.target.threads)
            try:
                yield respond
            finally:
                torch.set_num_threads(threads)


def runtime_for(model: Decoder, target: Target, device: torch.device) -> DecoderRuntime:
    """A target that names no runtime takes the one that the model was made for, or llama.cpp."""
    name = target.runtime
    if name == Target().runtime:
        name = model.runtime or LLAMA_CPP
    if (kind := {LLAMA_CPP: LlamaCpp, TRANSFORMERS: Transformers}.get(name)) is None:
        raise InvalidRequestError(
            f'target.runtime: {name} does not generate text; write "{LLAMA_CPP}" or '
            f'"{TRANSFORMERS}"'
        )
    if target.batch > 1:
        raise InvalidRequestError("target.batch: a language model is timed on one request; write 1")
    return kind(target.model_copy(update={"runtime": name}), device)
