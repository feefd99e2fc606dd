"""`compress` beside the simple tricks, and the replay of its plan.

python -m benchmarks.search short-of-time            ResNet-20, 400 images, from 0.2 to 5 minutes
python -m benchmarks.search half resnet18            or `vit`, or a timm name: beside a resize
python -m benchmarks.search classifier               DistilBERT within one point
python -m benchmarks.search embedder all-MiniLM-L12-v2
python -m benchmarks.search recovery                 ResNet-18: `decompose`, then `distill`

`--minutes` changes the allowance, and `--replay` builds the plan again and compares the weights.
benchmarks.detection has DETR.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch

import secateur
from benchmarks.bench.imagenet import logits_of, plain_resize
from benchmarks.cases import SHARED, cifar10, cifar_resnet, context_for, imagenet, imagenet_model
from benchmarks.latency import shares
from benchmarks.text import CLASSIFIER, published
from benchmarks.watching import peak_gb, show
from secateur.prune.resolution import lower_resolution, smaller_sizes
from secateur.tasks.classification import paired_interval


def search(goal: dict, replay: bool, **inputs) -> secateur.Result:
    result = secateur.run([{"type": "compress", **goal}], on_event=show, **inputs)
    (step,), before, after = result.steps, result.before, result.after
    built = sum(bool(t.design.levels) and t.divergence is not None for t in step.log.trials)
    peak = peak_gb()
    print(
        f"{goal}: {' + '.join(step.chosen.recipe)} in {step.seconds:.0f} s and {peak:.1f} GB, of "
        f"{built} cut models. {after.metric} {before.score:.4f} -> {after.score:.4f}, "
        f"{result.speed.speedup:.2f} times as fast\n{result.verdict}",
        flush=True,
    )
    if replay:
        again = secateur.run(result.plan, **inputs)
        torch.testing.assert_close(
            again.model.state_dict(), result.model.state_dict(), atol=0, rtol=0
        )
        seconds = sum(each.seconds for each in again.steps if each.type != "distill")
        print(f"replayed to equal weights in {seconds / step.seconds:.2f} of that, recovery aside")
    return result


def short_of_time(arguments: argparse.Namespace) -> None:
    model, whole = cifar_resnet(20), cifar10()
    feed, arrays = context_for(cifar_resnet(20), whole).data, {}
    mean, std = (torch.tensor(x).view(3, 1, 1) for x in (model.card.mean, model.card.std))
    for name, split in (("train", feed.train.subset(400, 0)), ("test", feed.report)):
        batch = next(split.batches(len(split)))
        pixels = ((batch.main_input * std + mean) * 255).round().byte()
        arrays |= {f"x_{name}": pixels.numpy(), f"y_{name}": batch.labels.numpy()}
    inputs, budget = {"model": model, "dataset": secateur.load_dataset(arrays)}, {"params": 0.8}
    print(f"prune: {secateur.run([{'type': 'prune', 'budget': budget}], **inputs).after.top1:.4f}")
    for minutes in [arguments.minutes] if arguments.minutes else [0.2, 0.4, 1, 5]:
        search({"budget": budget, "minutes": minutes}, arguments.replay, **inputs)


def half(arguments: argparse.Namespace) -> None:
    dense, data = imagenet_model(arguments.model or "resnet18"), imagenet()
    if arguments.samples:
        name = context_for(dense, data).data.report.name
        some = np.random.default_rng(0).permutation(len(data.splits[name]))[: arguments.samples]
        data = replace(data, splits={**data.splits, name: data.splits[name].take(some)})
    goal = {"budget": {"latency": 0.5}, "int8": False, "minutes": arguments.minutes or 15}
    ours = search(goal, arguments.replay, model=dense, dataset=data).model
    (latency,) = shares(dense, [ours])
    side, _ = plain_resize(dense, max(latency, 0.5))
    # Sizes go in steps, so the resize is shown on both sides of our latency.
    sizes = [size for size in smaller_sizes(dense) if size[0] >= side][-2:]
    resizes = {f"a resize to {size[0]}": lower_resolution(dense, size) for size in sizes}
    compare(dense, data, {"compress": ours, **resizes})


def recovery(arguments: argparse.Namespace) -> None:
    dense, data = imagenet_model("resnet18"), imagenet()
    inputs = {"dataset": data, "on_event": show}
    cut = secateur.run(
        [{"type": "decompose", "budget": {"macs": 0.5}}], model=dense, **inputs
    ).model
    taught = secateur.run(
        [{"type": "distill", "minutes": arguments.minutes or 4}], model=cut, **inputs
    )
    compare(dense, data, {"decompose": cut, "and distill": taught.model})


def compare(dense: secateur.Model, data: secateur.Dataset, models: dict) -> None:
    """Each as its ONNX file, on the report's images."""
    split = context_for(dense, data).data.report
    theirs, labels = logits_of(dense, split)
    for (name, model), latency in zip(
        models.items(), shares(dense, [*models.values()]), strict=True
    ):
        ours, _ = logits_of(model, split)
        was, now = ((each.argmax(1) == labels).numpy() for each in (theirs, ours))
        kl = (theirs.softmax(1) * (theirs.log_softmax(1) - ours.log_softmax(1))).sum(1).mean()
        low, high = 100 * np.array(paired_interval(was, now, 0.95))
        print(
            f"{name}: {latency:.3f} of the latency, {100 * (was.mean() - now.mean()):.1f} points "
            f"lost ({low:.1f} to {high:.1f}), KL {kl:.2f}"
        )


def classifier(arguments: argparse.Namespace) -> None:
    data, goal = SHARED / "data/sst2.zip", {"max_drop": 0.01, "minutes": arguments.minutes or 20}
    inputs = {"model": published(CLASSIFIER), "dataset": secateur.load_dataset(data)}
    search(goal, arguments.replay, target={"length": 32}, **inputs)


def embedder(arguments: argparse.Namespace) -> None:
    model = published(f"sentence-transformers/{arguments.model or 'all-MiniLM-L12-v2'}")
    goal = {"budget": {"latency": 0.5}, "int8": False, "minutes": arguments.minutes or 8}
    data = secateur.load_dataset(SHARED / "data/stsb.zip")
    search(goal, arguments.replay, model=model, dataset=data)


def main() -> None:
    cases = (short_of_time, half, recovery, classifier, embedder)
    by_name = {case.__name__.replace("_", "-"): case for case in cases}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=by_name)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--samples", type=int, help="how many images `half` scores on")
    parser.add_argument("--replay", action="store_true")
    arguments = parser.parse_args()
    by_name[arguments.case](arguments)


if __name__ == "__main__":
    main()
