"""Our quantised files beside NNCF's and ONNX Runtime's, on the same samples.

    python -m benchmarks.quantization resnet18|vit|distilbert [--samples N] [--only ...]

All calibrate on the same 128 training samples and are scored on the validation split. Every
setting of a peer is shown, so that its best can be read off. NNCF's files run in OpenVINO, and the
others in ONNX Runtime, on one thread. Seconds are CPU time, and latencies are taken in turns.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import secateur
from benchmarks import ort_peer
from benchmarks.cases import SHARED, context_for
from secateur.model.graph import map_leaves
from secateur.model.inputs import examples
from secateur.quantize.quantizer import quantize
from secateur.quantize.sizes import spare_within
from secateur.runtimes.ort import deployed_file, onnx_file, open_session
from secateur.spec.quantization import Quantize
from secateur.tasks import task_of

os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}  # before either is imported

import nncf
import openvino
from nncf.quantization.advanced_parameters import AdvancedQuantizationParameters, OverflowFix

IMAGES, ROUNDS = 128, 15
CASES = {
    "resnet18": ({"architecture": "timm:resnet18.a1_in1k", "pretrained": True}, "imagenet_sample"),
    "vit": (
        {"architecture": "hf:google/vit-base-patch16-224", "pretrained": True},
        "imagenet_sample",
    ),
    "distilbert": (
        {
            "architecture": "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "pretrained": True,
        },
        "sst2",
    ),
}


def in_onnxruntime(file: bytes) -> tuple[Callable, int]:
    session = open_session(file, threads=1)
    return partial(session.run, None), len(file)


class Contest:
    def __init__(self, case: str, folder: Path) -> None:
        options, data = CASES[case]
        self.model = secateur.load_model(**options)
        self.context = context_for(self.model, secateur.load_dataset(SHARED / f"data/{data}.zip"))
        self.transformer = case != "resnet18"
        self.float_file = onnx_file(self.model, checked=False)
        self.source, self.result = folder / "float.onnx", folder / "int8.onnx"
        self.source.write_bytes(self.float_file)
        self.names = [each.name for each in open_session(self.float_file).get_inputs()]
        split = self.context.data.train.subset(IMAGES, self.context.seed)
        self.calibration = [self.feed(batch.inputs) for batch in split.batches(1)]

    def feed(self, inputs) -> dict[str, np.ndarray]:
        return {name: x.contiguous().numpy() for name, x in zip(self.names, inputs, strict=True)}

    def contenders(self) -> dict[str, Callable]:
        return {
            "float": lambda: in_onnxruntime(self.float_file),
            "ours": self.ours,
            "ours-8mb": partial(self.ours_within, 8_000_000),
            "ort-dynamic": self.ort_dynamic,
            **{f"ort-{name}": partial(self.ort_static, name) for name in ort_peer.RANGES},
            "nncf": self.nncf,
            "nncf-7bit": partial(self.nncf, OverflowFix.ENABLE, nncf.QuantizationPreset.MIXED),
        }

    def ours(self):
        model, result = quantize(self.model, Quantize(images=IMAGES), self.context)
        print(f"  {result.macs_share:.1%} of the MACs in int8; in float: {result.float_layers}")
        return in_onnxruntime(deployed_file(model))

    def ours_within(self, limit: int):
        spare = spare_within(self.model, self.context, limit, IMAGES)
        step = Quantize(precision="int4", images=IMAGES, spare=spare, tolerance=None)
        model, _ = quantize(self.model, step, self.context)
        return in_onnxruntime(deployed_file(model))

    def ort_dynamic(self):
        return in_onnxruntime(ort_peer.dynamic(self.source, self.result).read_bytes())

    def ort_static(self, ranges: str):
        kinds = ort_peer.PRODUCTS if self.transformer else None
        file = ort_peer.static(self.source, self.result, self.calibration, ranges, kinds)
        return in_onnxruntime(file.read_bytes())

    def nncf(self, overflow_fix=None, preset=None):
        core = openvino.Core()
        model = nncf.quantize(
            core.read_model(self.source),
            nncf.Dataset(self.calibration),
            subset_size=IMAGES,
            preset=preset,
            model_type=nncf.ModelType.TRANSFORMER if self.transformer else None,
            advanced_parameters=AdvancedQuantizationParameters(overflow_fix=overflow_fix),
        )
        openvino.save_model(model, xml := self.result.with_suffix(".xml"), compress_to_fp16=False)
        options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = core.compile_model(model, "CPU", options | {"ENABLE_CPU_PINNING": False})
        size = xml.stat().st_size + xml.with_suffix(".bin").stat().st_size
        return lambda feed: compiled(feed).to_tuple(), size

    def score(self, run: Callable, batches: list, references: list | None) -> tuple[list, str]:
        task = task_of(self.model.card)
        metric, outputs, divergences, errors = task.metric(), [], [], []
        for index, batch in enumerate(batches):
            arrays = [torch.tensor(array) for array in run(self.feed(batch.inputs))]
            outputs.append(output := self.structured(arrays))
            metric.add(output, batch)
            reference = references[index] if references else output
            divergences.append(float(task.divergence(output, reference, batch)))
            main = self.model.main_output
            errors.append(float((main(output) - main(reference)).square().mean()))
        return outputs, (
            f"{metric.name} {metric.score:.4f}, divergence {np.mean(divergences):.5f}, "
            f"RMS error {np.mean(errors) ** 0.5:.4f}"
        )

    def structured(self, arrays: list):
        results = iter(arrays)
        return map_leaves(lambda leaf: leaf and next(results), self.model.graph.output)


def milliseconds(run: Callable, feed: dict) -> float:
    run(feed)
    start = time.process_time()
    run(feed)
    return 1e3 * (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--samples", type=int, default=10**6, help="of the validation split")
    parser.add_argument("--only", nargs="+", help="contenders besides the float model")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        contest = Contest(arguments.case, Path(folder))
        makers, runs, references = contest.contenders(), {}, None
        batches = list(contest.context.data.report.subset(arguments.samples, 0).batches(1))
        # Percentiles need inputs of one length, and keep every activation in memory.
        unsuited = {"ours-8mb", "ort-percentile"} if contest.transformer else {"ort-dynamic"}
        for name in dict.fromkeys(
            ["float", *(arguments.only or [n for n in makers if n not in unsuited])]
        ):
            start = time.process_time()
            runs[name], size = makers[name]()
            seconds = time.process_time() - start
            outputs, scores = contest.score(runs[name], batches, references)
            references = references or outputs
            print(f"{name}: {scores}, {size / 1e6:.2f} MB, made in {seconds:.0f} s", flush=True)
        feed = contest.feed(examples(contest.model.card, 1))
        rounds = [{n: milliseconds(run, feed) for n, run in runs.items()} for _ in range(ROUNDS)]
        whole = statistics.median(row["float"] for row in rounds)
        for name in runs:
            share = statistics.median(row[name] / row["float"] for row in rounds)
            print(f"{name}: {share * whole:.1f} ms, {share:.3f} of float")


if __name__ == "__main__":
    main()
