"""What ONNX Runtime's own tools make of a text encoder. It needs nothing of Secateur's."""

from pathlib import Path

import onnx
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

_LENGTH = 32


def peers(name: str, folder: Path) -> list[Path]:
    """The float file that its optimiser for transformers fuses, and that in dynamic int8."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    # The optimiser finds its patterns in plain attention, as the TorchScript exporter writes it.
    model = kind.from_pretrained(name, attn_implementation="eager")
    ids, mask = torch.ones(2, 2, _LENGTH, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": mask.tril(_LENGTH - 2)}
    if getattr(model.config, "type_vocab_size", 0):
        inputs["token_type_ids"] = torch.zeros_like(ids)
    plain, fused, int8 = (
        folder / f"{each}.onnx" for each in ("plain", "optimised", "dynamic-int8")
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


def runner(path: Path):
    """A function from inputs by name to the file's outputs, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    types = {x.name: "int32" if "int32" in x.type else "int64" for x in session.get_inputs()}
    return lambda inputs: session.run(None, {n: inputs[n].astype(t) for n, t in types.items()})
