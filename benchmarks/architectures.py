"""Capture, prune, train, save and load many architectures, and print a table.

python -m benchmarks.architectures [--unlisted] [--refit] [--formats safetensors] [NAME ...]
"""

import argparse
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import secateur

TORCHVISION = """alexnet vgg11_bn resnet18 resnet50 resnext50_32x4d densenet121 googlenet
    inception_v3 squeezenet1_1 mobilenet_v2 mobilenet_v3_large mnasnet1_0 shufflenet_v2_x1_0
    efficientnet_b0 efficientnet_v2_s regnet_y_400mf convnext_tiny vit_b_32 swin_t maxvit_t
    fcn_resnet50 deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large"""
TIMM = """mobilenetv1_100 mobilenetv4_conv_small ghostnet_100 repvgg_a0 res2net50_26w_4s resnest14d
    seresnet18 ecaresnet26t dla34 hrnet_w18_small cspdarknet53 mixnet_s rexnet_100 legacy_xception
    dpn68 ese_vovnet19b_dw resnetv2_50d_gn nf_resnet26 deit_tiny_patch16_224 mixer_s32_224
    poolformer_s12 mobilevit_xxs efficientformer_l1 levit_128s convnextv2_atto fastvit_t8
    edgenext_xx_small"""
# Families that the channel rules were not written from.
UNLISTED = """cait_xxs24_224 coat_lite_tiny convit_tiny convmixer_1024_20_ks9_p14 crossvit_tiny_240
    davit_tiny efficientvit_b0 efficientvit_m0 efficientformerv2_s0 eva02_tiny_patch14_224
    fasternet_t0 focalnet_tiny_srf gcvit_xxtiny gmlp_ti16_224 hardcorenas_a hgnetv2_b0
    inception_next_atto lcnet_050 mambaout_femto mobileone_s0 mobilevitv2_050 pit_ti_224 pvt_v2_b0
    repghostnet_050 repvit_m0_9 resmlp_12_224 selecsls42b skresnet18 starnet_s050 tiny_vit_5m_224"""

LISTED = [f"torchvision:{name}" for name in TORCHVISION.split()]
LISTED += [f"timm:{name}" for name in TIMM.split()]
FORMATS = ("safetensors", "pt2", "onnx")
BUDGET = 0.7


@dataclass(frozen=True)
class Row:
    macs: float
    counted: float
    """The same share by torch's own FLOP counter."""
    frozen: float
    smallest: float
    faults: int
    """Groups that the safety net had to freeze."""


def build(name: str, side: int | None = None) -> tuple[nn.Module, Tensor]:
    """With no tensor left constant: zero scales and fresh statistics would hide a wrong cut.

    `side` is for the inputs, unless the architecture takes one size only.
    """
    torch.manual_seed(0)
    source, _, name = name.partition(":")
    if source == "timm":
        module = timm.create_model(name)
        size = module.pretrained_cfg["input_size"]
        fixed = module.pretrained_cfg["fixed_input_size"]
    else:
        segments = name in torchvision.models.list_models(torchvision.models.segmentation)
        options = {"weights_backbone": None} if segments else {}
        options |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        module = torchvision.models.get_model(name, **options)
        size = (3, 299, 299) if name == "inception_v3" else (3, 224, 224)
        fixed = name.startswith(("inception", "vit", "maxvit"))
    inputs = torch.randn(3, *(size if fixed or side is None else (size[0], side, side)))
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.min() == parameter.max():
                parameter += 0.1 * torch.randn_like(parameter)
        for layer in module.modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.momentum = 0.9
        module.train()(inputs[:2])
    return module.eval(), inputs


def check(name: str, formats: tuple[str, ...] = FORMATS, refit: bool = False) -> Row:
    """Raises where any part fails."""
    module, inputs = build(name)
    model = secateur.capture(module, inputs[:1])
    expected, dense_flops = counted_outputs(module, inputs)
    assert_same(counted_outputs(model, inputs)[0], expected)

    steps = [{"type": "analyze"}, {"type": "prune", "budget": {"macs": BUDGET}}]
    noise = secateur.load_dataset({"x_train": torch.rand(7, *inputs.shape[1:])}) if refit else None
    result = secateur.run(steps, model=model, dataset=noise)
    analysis, pruning = result.steps
    pruned, share = result.model, result.after.macs / result.before.macs
    assert share <= BUDGET
    narrow, flops = counted_outputs(pruned, inputs)
    assert [t.shape for t in narrow] == [t.shape for t in expected]

    with tempfile.TemporaryDirectory() as folder:
        for suffix in formats:
            path = pruned.save(Path(folder, f"model.{suffix}"))
            assert_same(load_and_run(path, inputs), narrow)
        torch.save(pruned, Path(folder, "pickled"))  # as a search keeps its trials
    train_one_step(pruned, inputs[:2])
    faults = sum("trial cut" in group.frozen for group in pruning.frozen)
    smallest = analysis.smallest_budget["macs"]
    return Row(share, flops / dense_flops, analysis.frozen_macs, smallest, faults)


@torch.no_grad()
def counted_outputs(module: nn.Module, inputs: Tensor) -> tuple[list[Tensor], int]:
    """The counter does not see inside fused attention, so that is switched off."""
    torch.backends.mha.set_fastpath_enabled(False)
    plain = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    module.requires_grad_(False)  # or the counter trips over a parameter passed to a child
    try:
        with plain, FlopCounterMode(display=False) as counter:
            output = module(inputs)
    finally:
        module.requires_grad_(True)
        torch.backends.mha.set_fastpath_enabled(True)
    return flatten(output), counter.get_total_flops()


@torch.no_grad()
def load_and_run(path: Path, inputs: Tensor) -> list[Tensor]:
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return [torch.from_numpy(array) for array in session.run(None, {"input": inputs.numpy()})]
    if path.suffix == ".pt2":
        return flatten(torch.export.load(path).module()(inputs))
    return flatten(secateur.load_model(path)(inputs))


def train_one_step(model: nn.Module, inputs: Tensor) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    sum(output.square().mean() for output in flatten(model.train()(inputs))).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    optimizer.step()


def flatten(output: object) -> list[Tensor]:
    return tree_leaves(dict(output) if isinstance(output, dict) else output)


def assert_same(actual: list[Tensor], expected: list[Tensor]) -> None:
    for got, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))


def main() -> None:
    os.environ.setdefault("SECATEUR_TIMING_SECONDS", "0")  # speed is not what this table shows
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm:resnet18; by default the 50")
    parser.add_argument("--unlisted", action="store_true", help="30 further timm families")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=FORMATS)
    parser.add_argument("--refit", action="store_true", help="on a few images of noise")
    arguments = parser.parse_args()
    unlisted = [f"timm:{name}" for name in UNLISTED.split()]
    names = arguments.names or (unlisted if arguments.unlisted else LISTED)

    print("| Architecture | MACs left | By torch | Frozen MACs | Smallest | Faults | CPU s |")
    print("|---|---|---|---|---|---|---|")
    passed = 0
    for name in names:
        start = time.process_time()
        try:
            row = check(name, tuple(arguments.formats), arguments.refit)
        except Exception as error:
            print(f"| {name} | FAILED: {error!r:.400} |", flush=True)
            continue
        passed += 1
        print(
            f"| {name} | {row.macs:.3f} | {row.counted:.3f} | {row.frozen:.1%} | "
            f"{row.smallest:.3f} | {row.faults} | {time.process_time() - start:.0f} |",
            flush=True,
        )
    print(f"\n{passed} of {len(names)} passed")
    raise SystemExit(passed < len(names))


if __name__ == "__main__":
    main()
