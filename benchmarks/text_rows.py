"""A search on a text model, beside ONNX Runtime's dynamic int8 on the samples of its report."""

import argparse
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import secateur
from benchmarks.cases import SHARED
from benchmarks.text import published
from benchmarks.text_peer import peers, runner
from benchmarks.watching import show
from secateur.data.feed import Feed
from secateur.evaluation.paired import set_aside
from secateur.evaluation.scoring import Scorer


def arguments(description: str, cases: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--samples", type=int, help="of each split, for a quick try")
    parser.add_argument("--model", help="another name on the Hub, or a folder")
    parser.add_argument("--out", type=Path, default=Path("text-out"))
    return parser.parse_args()


def dataset(name: str, samples: int | None, **options) -> secateur.Dataset:
    data = secateur.load_dataset(SHARED / "data" / name, **options)
    splits = {key: own.take(np.arange(len(own))[:samples]) for key, own in data.splits.items()}
    return replace(data, splits=splits)


def source(name: str, **options) -> secateur.Model:
    return (
        secateur.load_model(name, **options) if Path(name).is_dir() else published(name, **options)
    )


def beside_dynamic_int8(name: str, data: secateur.Dataset, given: argparse.Namespace) -> None:
    """The delivered file and the peer take turns on each row, alone and on one thread."""
    steps = [{"type": "compress", "max_drop": 0.01, "minutes": given.minutes}]
    result = secateur.run(steps, model=source(name), dataset=data, on_event=show)
    result.save(given.out)
    print(result.verdict, result.plan, *result.notes, sep="\n", flush=True)

    files = {"ours": given.out / result.after.file, "peer": peers(name, given.out)[1]}
    runners, seconds = {who: runner(file) for who, file in files.items()}, Counter()
    card, names = result.model.card, result.model.graph.output
    set_aside(feed := Feed(data, card))  # which leaves the half that steered nothing
    scorers = {who: Scorer(feed.report, headline_only=True) for who in files}
    for batch in feed.report.batches(1):
        inputs = {spec.name: x.numpy() for spec, x in zip(card.inputs, batch.inputs, strict=True)}
        for who, run in runners.items():
            start = time.process_time()
            outputs = run(inputs)
            seconds[who] += time.process_time() - start
            scorers[who].add(
                dict(zip(names, map(torch.from_numpy, outputs), strict=True)), None, batch
            )

    before = result.before
    print(f"{before.metric} in float: {before.score:.2%}, on {before.images} of {before.split}")
    for who, scorer in scorers.items():
        print(
            f"{files[who].name}: {100 * (before.score - scorer.headline.score):.2f} points lost, "
            f"at {seconds['peer'] / seconds[who]:.2f} times the speed of dynamic int8"
        )
