"""Feeds damaged model files to the three readers. Each must load, or be refused cleanly.

    python benchmarks/fuzz_readers.py --seconds 240

A case is a reader and a seed, so a finding can be run again with `--reader` and `--start`. Cases
run in a child process, which lets a crash or a hang count as a finding like any other.
"""

import argparse
import io
import json
import multiprocessing
import resource
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from secateur import SecateurError, capture, load_model
from secateur.model import operators

CHECKPOINT_OPTIONS = {"architecture": "convnet:width=2,depth=1,norm=batch", "input_size": (1, 4, 4)}
NUMBERS = [0, 1, -1, 2, 3, -2, 7, 255, 2**16, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
ODDITIES = [*NUMBERS, 2**64, 0.5, 1e308, None, True, "", "input", "a.b", "__class__", '"', [], {}]
SECONDS_A_CASE = 20
MEMORY_BYTES = 16 * 2**30


class Sample(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Linear(8, 3)

    def forward(self, x: torch.Tensor) -> dict[str, Any]:
        left, right = F.max_pool2d(F.relu(self.norm(self.conv(x))), 2).chunk(2, 1)
        hidden = F.dropout((left * right).reshape(x.shape[0], -1), 0.1, self.training)
        return {"logits": self.head(hidden), "more": (F.pad(left, (1, 1)),)}


def damage_bytes(data: bytes, random: Random) -> bytes:
    """Overwrite, delete or repeat a few short runs."""
    result = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 8])):
        at, source = (random.randrange(len(result) + 1) for _ in range(2))
        length = random.choice([1, 1, 1, 4, 16])
        new = random.choice([random.randbytes(length), b"\xff" * length, result[source:][:length]])
        result[at : at + random.choice([length, length, 0])] = random.choice([new, new, new, b""])
    return bytes(result)


def damage_json(text: str | bytes, random: Random) -> str:
    """Delete a part, or replace it by an odd value or by another part of the same kind."""
    document = json.loads(text)
    for _ in range(random.choice([1, 1, 2, 3])):
        places = list(_places(document))
        parent, key = random.choice(places)
        alike = [p[k] for p, k in places if type(p[k]) is type(parent[key])]
        if random.random() < 0.15:
            del parent[key]
        else:
            odd = NUMBERS if isinstance(parent[key], int) else ODDITIES
            parent[key] = json.loads(json.dumps(random.choice(random.choice([odd, alike]))))
    return json.dumps(document)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def add_any_operator(text: str, random: Random) -> str:
    """Append a call of some allowed operator, with arguments of the right types and wild values."""
    header = json.loads(text)
    graph = header["graph"]
    tensors = [{"value": "input"}, *({"value": node["name"]} for node in graph["nodes"])]
    tensors += [{"tensor": name} for name in graph["roles"]]

    def argument(kind: str) -> Any:
        if kind.startswith("Optional["):
            return random.choice([None, argument(kind[9:-1])])
        if kind.startswith("List["):
            return [argument(kind[5:-1]) for _ in range(random.choice([0, 1, 2, 2, 2, 3]))]
        choices = {
            "Tensor": tensors,
            "bool": [False, True],
            "str": ["", "sum", "none", "reflect"],
            "ScalarType": [{"torch": name} for name in ("float32", "int64", "bool", "qint8")],
            "Layout": [{"torch": "strided"}],
            "MemoryFormat": [{"torch": "channels_last"}],
            "Device": [{"device": "input"}],
        }
        return random.choice(choices.get(kind, random.choice([NUMBERS, NUMBERS[:5], NUMBERS[:5]])))

    op = random.choice(_allowed_operators())
    schema = operators.resolve(op)._schema.arguments
    given = [a for a in schema if not a.has_default_value() or random.random() < 0.5]
    args = {a.name: argument(str(a.real_type)) for a in given}
    graph["nodes"].append({"name": "added", "op": op, "args": args})
    returns = operators.resolve(op)._schema.returns
    single = [str(result.real_type) for result in returns] == ["Tensor"]
    graph["output"]["dict"]["added"] = {"value": "added" if single else ["added", 0]}
    return json.dumps(header)


@cache
def _allowed_operators() -> list[str]:
    allowed = []
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        op = name.removeprefix("aten::") + ("" if "." in name else ".default")
        try:
            operators.resolve(op)
        except SecateurError:
            continue
        allowed.append(op)
    return allowed


def with_member(data: bytes, suffix: str, change: Callable[[bytes], bytes | str]) -> bytes:
    """A zip with one member changed, and its checksum right."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))
    return result.getvalue()


def with_header(data: bytes, change: Callable[[str], str]) -> bytes:
    """A `model.safetensors` with Secateur's part of its header changed."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["__metadata__"]["secateur"] = change(header["__metadata__"]["secateur"])
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


@cache
def sound_files() -> dict[str, bytes]:
    """One good file of each kind, the same every time."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        net, example = Sample().eval(), torch.randn(2, 1, 4, 4)
    free = torch.export.export(net, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    fixed = torch.export.export(net, (example,)).run_decompositions()
    model = capture(net, example)
    model.masks = {"head.weight": model.tensor("head.weight") > 0}
    weights = {"state_dict": load_model(**CHECKPOINT_OPTIONS).state_dict(), "x": nn.PReLU()}
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.safetensors"))
        torch.export.save(free, Path(folder, "free.pt2"))
        torch.export.save(fixed, Path(folder, "fixed.pt2"))
        torch.save(weights, Path(folder, "zip.pth"))
        torch.save(weights, Path(folder, "old.pth"), _use_new_zipfile_serialization=False)
        return {path.stem: path.read_bytes() for path in Path(folder).iterdir()}


def damaged_checkpoint(random: Random) -> bytes:
    if random.random() < 0.5:
        return with_member(sound_files()["zip"], "data.pkl", lambda d: damage_bytes(d, random))
    return damage_bytes(sound_files()[random.choice(["old", "zip"])], random)


def damaged_program(random: Random) -> bytes:
    data = sound_files()[random.choice(["free", "fixed"])]
    if random.random() < 0.1:
        return damage_bytes(data, random)
    member = random.choice(["models/model.json"] * 3 + ["weights_config.json"])
    return with_member(data, member, lambda text: damage_json(text, random))


def damaged_model(random: Random) -> bytes:
    data = sound_files()["model"]
    if random.random() < 0.1:
        return damage_bytes(data, random)
    return with_header(data, lambda text: damage_json(text, random))


def wild_operator(random: Random) -> bytes:
    return with_header(sound_files()["model"], lambda text: add_any_operator(text, random))


READERS = {
    "checkpoint": damaged_checkpoint,
    "program": damaged_program,
    "model": damaged_model,
    "operator": wild_operator,
}


def run_case(reader: str, seed: int, path: Path) -> str:
    """Raises whatever is not a refusal."""
    path.write_bytes(READERS[reader](Random(seed)))
    try:
        model = load_model(path, **CHECKPOINT_OPTIONS if reader == "checkpoint" else {})
    except SecateurError:
        return "refused"
    with torch.no_grad():
        model(model.example())
    return "loaded"


def _serve(cases: Connection, path: Path) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    while True:
        try:
            cases.send(run_case(*cases.recv(), path))
        except Exception as error:
            cases.send(f"raised {error!r:.200}")


def fuzz(reader: str, seed: int, seconds: float, path: Path) -> Counter[str]:
    counts: Counter[str] = Counter()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, path))
        child.start()
        theirs.close()
        while time.monotonic() < deadline:
            ours.send((reader, seed))
            try:
                outcome = ours.recv() if ours.poll(SECONDS_A_CASE) else "hung"
            except EOFError:
                outcome = "crashed"
            counts[outcome.split()[0]] += 1
            seed += 1
            if outcome not in ("loaded", "refused"):
                print(f"--reader {reader} --start {seed - 1}: {outcome}", flush=True)
                break
        child.kill()
        child.join()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=240, help="shared among the readers")
    parser.add_argument("--reader", choices=READERS, help="only this one")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    sound_files()
    readers = [arguments.reader] if arguments.reader else list(READERS)
    findings = 0
    with tempfile.TemporaryDirectory() as folder:
        for reader in readers:
            share = arguments.seconds / len(readers)
            counts = fuzz(reader, arguments.start, share, Path(folder, "case"))
            findings += counts.total() - counts["loaded"] - counts["refused"]
            print(f"{reader}: {counts.total()} cases, {dict(counts)}", flush=True)
    raise SystemExit(findings > 0)


if __name__ == "__main__":
    main()
