"""Text encoders: DistilBERT on SST-2, and all-MiniLM-L6-v2 on STS-B.

python -m benchmarks.text prune [--seeds 3]
python -m benchmarks.text compress [--minutes 20] [--out FOLDER]
python -m benchmarks.text embedder [--steps evaluate]
python -m benchmarks.text dense [--out FOLDER]

Time the files of `compress` and `dense` with benchmarks/time_text.py.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import secateur
from benchmarks.cases import SHARED
from benchmarks.watching import peak_gb

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
HALF_THE_LATENCY = {"type": "prune", "budget": {"latency": 0.5}}
# Cosines to the input model are all that these steps learn from.
EMBEDDER_STEPS = {
    "evaluate": [{"type": "evaluate"}],
    "prune": [HALF_THE_LATENCY],
    "distill": [HALF_THE_LATENCY, {"type": "distill", "epochs": 2, "recovery": False}],
}


def published(name: str, **options) -> secateur.Model:
    return secateur.load_model(architecture=f"hf:{name}", pretrained=True, **options)


def run(steps: list[dict], name: str, dataset: str, **options) -> secateur.Result:
    start, data = time.process_time(), secateur.load_dataset(SHARED / "data" / dataset)
    result = secateur.run(steps, model=published(name), dataset=data, **options)
    before, after = result.before, result.after
    print(
        f"{after.metric} on {after.split}: {before.score:.4f} -> {after.score:.4f} at "
        f"{after.macs / before.macs:.3f} of the MACs for {after.length} tokens, in "
        f"{time.process_time() - start:.0f} CPU s and {peak_gb():.1f} GB\n{result.verdict}",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["prune", "compress", "embedder", "dense"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--steps", choices=EMBEDDER_STEPS, default="distill")
    parser.add_argument("--out", type=Path, default=Path("text-out"))
    arguments = parser.parse_args()
    if arguments.case == "prune":
        os.environ.setdefault("SECATEUR_TIMING_SECONDS", "0")
        steps = [{"type": "prune", "budget": {"macs": 0.3}}]
        results = (run(steps, CLASSIFIER, "sst2.zip", seed=n) for n in range(arguments.seeds))
        print(f"mean {statistics.mean(result.after.score for result in results):.4f}")
    elif arguments.case == "compress":
        steps = [{"type": "compress", "max_drop": 0.01, "minutes": arguments.minutes}]
        run(steps, CLASSIFIER, "sst2.zip", target={"length": 32}).save(arguments.out)
    elif arguments.case == "embedder":
        run(EMBEDDER_STEPS[arguments.steps], EMBEDDER, "stsb.zip")
    else:
        published(CLASSIFIER).save(arguments.out / "dense.onnx")


if __name__ == "__main__":
    main()
