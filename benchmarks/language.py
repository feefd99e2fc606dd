"""GGUF files of SmolLM2-135M-Instruct against llama.cpp's own, and what making them costs.

    python -m benchmarks.language int4 budgets latency memory --work FOLDER

The peer is `llama-quantize` with an importance matrix from the same training text, and with each
type of the embedding that lets another type of the layers fit. The judge is `llama-perplexity
--kl-divergence` from the fp16 file, on 12 chunks of 512 tokens. llama.cpp's programs must be on
the path. What they make is kept in the folder, and not made twice.
"""

import argparse
import json
import os
import re
import subprocess
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch

import secateur
from benchmarks.cases import SHARED
from benchmarks.watching import peak_gb, show
from secateur.spec.events import Progress

DATA = SHARED / "data"
ARCHIVES = {"wikitext": DATA / "wikitext2.zip", "gsm8k": DATA / "gsm8k.zip"}
INT4 = {"type": "quantize", "precision": "int4"}
PEER_TYPES = "Q2_K", "Q4_0", "IQ4_NL", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"
EMBEDDING_TYPES = "Q8_0", "Q5_1", "Q5_0", "IQ4_NL"  # the first is the peer's own choice here
THREADS = torch.get_num_threads()


def llama(program, *arguments, stream="stdout"):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return getattr(done, stream)


def report(row, **figures):
    print(json.dumps({"row": row, **figures}), flush=True)


class Peer:
    """llama.cpp's own files, and its judgement of any."""

    def __init__(self, source, folder):
        self.source, self.folder = source, folder

    @cached_property
    def fp16(self):
        file = self.folder / "F16.gguf"
        return file if file.exists() else secateur.load_model(self.source).save(file)

    def text(self, data, split):
        with zipfile.ZipFile(ARCHIVES[data]) as archive:
            name = next(name for name in archive.namelist() if name.startswith(split))
            content = archive.read(name).decode()
        if name.endswith(".jsonl"):
            chats = (json.loads(line)["messages"] for line in content.strip().split("\n"))
            content = "\n\n".join("\n".join(turn["content"] for turn in chat) for chat in chats)
        (file := self.folder / f"{data}.{split}.txt").write_text(content[:200_000])
        return file

    def quantized(self, kind, data, embedding="Q8_0"):
        matrix = self.folder / f"{data}.imatrix.gguf"
        if not matrix.exists():
            text = self.text(data, "train")
            llama(
                "imatrix", "-m", self.fp16, "-f", text, "--chunks", 32, "-o", matrix, "-t", THREADS
            )
        if not (file := self.folder / f"{data}.{kind}.{embedding}.gguf").exists():
            draft = file.with_suffix(".draft")  # so that an interrupted run leaves no short file
            options = "--imatrix", matrix, "--token-embedding-type", embedding
            llama("quantize", *options, self.fp16, draft, kind, THREADS)
            draft.replace(file)
        return file

    def fitting(self, mb):
        """For each type of the embedding, the widest of the rest that fits to within a percent."""
        found = {}
        for embedding in EMBEDDING_TYPES:
            if kinds := [kind for kind in PEER_TYPES if self._mb(kind, embedding) <= 1.01 * mb]:
                found.setdefault(kinds[-1], embedding)
        return found.items()

    def _mb(self, kind, embedding):
        options = "--dry-run", "--token-embedding-type", embedding
        said = llama("quantize", *options, self.fp16, kind, stream="stderr")
        before, after = (float(x) * 2**20 for x in re.findall(r"size += +(\S+) MiB \(", said)[-2:])
        return (self.fp16.stat().st_size - before + after) / 1e6

    def kl(self, file, data):
        base, verdict = self.folder / f"{data}.logits", file.with_suffix(f".{data}.txt")
        common = "--kl-divergence-base", base, "-c", 512, "-t", THREADS
        if not base.exists():
            llama(
                "perplexity",
                "-m",
                self.fp16,
                "-f",
                self.text(data, "test"),
                "--chunks",
                12,
                *common,
            )
        if not verdict.exists() or verdict.stat().st_mtime < file.stat().st_mtime:
            verdict.write_text(llama("perplexity", "-m", file, "--kl-divergence", *common))
        return float(re.search(r"Mean +KLD: +(\S+)", verdict.read_text())[1])

    def milliseconds(self, file):
        """For the request that a latency budget is of.

        With flash attention, which `llama-server` and `llama-cli` use unasked and this does not.
        """
        request = "-p", 0, "-n", 0, "-pg", "64,32", "-t", 1, "-r", 2, "--flash-attn", 1
        runs = json.loads(llama("bench", "-m", file, *request, "-o", "json"))
        return runs[0]["avg_ns"] / 1e6


def job(source, data, steps, file):
    """Runs in a process of its own, so that its peak of memory is its own."""
    began, model = time.monotonic(), secateur.load_model(source)
    dataset = data and secateur.load_dataset(ARCHIVES[data])
    layers = {}

    def watch(event):
        show(event)
        if isinstance(event, Progress) and event.phase.startswith("layer "):
            layers.setdefault(event.phase, time.monotonic())

    result = secateur.run(steps, model=model, dataset=dataset, on_event=watch)
    result.model.save(file)
    return {
        "mb": round(file.stat().st_size / 1e6, 1),
        "seconds": round(time.monotonic() - began),
        "cpu_seconds": round(sum(os.times()[:4])),
        "step_seconds": [round(step.seconds) for step in result.steps],
        "layer_seconds": [round(end - start) for start, end in pairwise(layers.values())],
        "peak_gb": round(peak_gb(), 2),
        "steps": [step["type"] for step in result.plan],
        "report_kl": result.after.metrics["kl"],
        "verdict": result.verdict,
        "notes": result.notes,
    }


def ours(*arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def judged(peer, file, *datasets):
    return {"mb": round(file.stat().st_size / 1e6, 1)} | {d: peer.kl(file, d) for d in datasets}


def rivals(peer, mb, *datasets):
    for kind, embedding in peer.fitting(mb):
        file = peer.quantized(kind, "wikitext", embedding)
        report(kind, embedding=embedding, **judged(peer, file, *datasets))


def int4(peer, _):
    """Calibrated on WikiText, and scored on that and on GSM8K."""
    made = ours(peer.source, "wikitext", [INT4], file := peer.folder / "int4.gguf")
    report("int4", **made | judged(peer, file, *ARCHIVES))
    rivals(peer, made["mb"], *ARCHIVES)


def budgets(peer, options):
    for mb in options.megabytes:
        steps = [{"type": "compress", "budget": {"size_mb": mb}, "minutes": options.minutes}]
        made = ours(peer.source, "wikitext", steps, file := peer.folder / f"{mb:g}.gguf")
        report(f"{mb:g} MB", **made | judged(peer, file, "wikitext"))
        rivals(peer, mb, "wikitext")


def latency(peer, options):
    """Three quarters of the Q8_0 file's time, for GSM8K's chats."""
    int8 = secateur.run([{"type": "quantize"}], model=secateur.load_model(peer.source)).model
    steps = [{"type": "compress", "budget": {"latency": 0.75}, "minutes": options.minutes}]
    source = int8.save(peer.folder / "int8.safetensors")
    made = ours(source, "gsm8k", steps, file := peer.folder / "latency.gguf")
    usual = peer.quantized("Q8_0", "gsm8k")

    def timed(file):
        turns = (peer.milliseconds(file) / peer.milliseconds(usual) for _ in range(5))
        return {"share": round(median(turns), 3)} | judged(peer, file, "gsm8k")

    report("latency 0.75", **made | timed(file))
    for kind in ("Q4_0", "IQ4_NL", "Q4_K_M"):
        for embedding in ("Q8_0", "Q4_0"):
            file = peer.quantized(kind, "gsm8k", embedding)
            report(kind, embedding=embedding, **timed(file))


def memory(peer, options):
    """int4 of a random Llama, which at 16 layers has a billion parameters."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    tokenizer, folder = secateur.load_model(peer.source).tokenizer, peer.folder / "random"
    for layers in options.layers:
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=layers, vocab_size=len(tokenizer), tie_word_embeddings=True
        )
        transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(
            folder
        )
        tokenizer.save_pretrained(folder)
        report(f"{layers} layers", **ours(folder, "wikitext", [INT4], peer.folder / "random.gguf"))


def main():
    rows = {row.__name__: row for row in (int4, budgets, latency, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=rows)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, nargs="+", default=[80, 105, 120])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 16])
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for row in options.rows:
        rows[row](Peer(options.model, options.work), options)


if __name__ == "__main__":
    main()
