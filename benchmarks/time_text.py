"""Time a text classifier's ONNX files against ONNX Runtime's own, with nothing of Secateur's.

    python benchmarks/time_text.py ORG/NAME text-out/dense.onnx text-out/model.int8.onnx

The named model is exported, fused by ONNX Runtime's optimiser for transformers, and quantised
dynamically. One text of 32 tokens, one thread; the files take turns.
"""

import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from time_onnx import ROUNDS, seconds

LENGTH = 32


def peers(name: str, folder: Path) -> list[Path]:
    """The optimised float file, and its dynamic int8 form."""
    # The optimiser finds its patterns in plain attention, as the TorchScript exporter writes it.
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, attn_implementation="eager"
    )
    ids, mask = torch.ones(2, 2, LENGTH, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": mask.tril(LENGTH - 2)}
    plain, fused, int8 = (
        folder / f"{kind}.onnx" for kind in ("plain", "optimised", "dynamic-int8")
    )
    torch.onnx.export(
        model.eval(),
        (),
        plain,
        kwargs=inputs,
        input_names=[*inputs],
        dynamic_axes={key: {0: "batch", 1: "sequence"} for key in inputs},
        opset_version=17,
        dynamo=False,
    )
    sizes = model.config.num_attention_heads, model.config.hidden_size
    optimised = optimize_model(str(plain), "bert", *sizes)
    print("fused:", {op: n for op, n in optimised.get_fused_operator_statistics().items() if n})
    optimised.save_model_to_file(str(fused))
    quantize_dynamic(fused, int8, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    return [fused, int8]


def load(path: Path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    values = {"input_ids": np.arange(1000, 1000 + LENGTH), "attention_mask": np.ones(LENGTH)}
    inputs = {
        given.name: values.get(given.name, np.zeros(LENGTH))[None].astype(
            np.int32 if "int32" in given.type else np.int64
        )
        for given in session.get_inputs()
    }
    return lambda: session.run(None, inputs)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        paths = [*peers(sys.argv[1], Path(scratch)), *map(Path, sys.argv[2:])]
        calls = [load(path) for path in paths]
    rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
    for place, path in enumerate(paths):
        float_, int8 = (statistics.median(r[n] / r[place] for r in rounds) for n in (0, 1))
        print(
            f"{path.name}: {float_:.2f} times the optimised file's speed, {int8:.2f} times int8's"
        )
