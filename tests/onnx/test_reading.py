"""Exported modules come back as the graphs that capture gives, and go out under their own names."""

import zipfile
from collections import Counter

import onnx
import pytest
import torch
import transformers
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn
from torch.testing import assert_close

import secateur
from secateur.spec.errors import InvalidModelError, InvalidRequestError
from tests.onnx.exports import export, run
from tests.prune.kit import RGB, Kit, Net
from tests.prune.pieces import PIECES, A

PRUNE = [{"type": "prune", "budget": {"macs": 0.7}}]
BATCH = {0: "batch"}


def layered():
    """With every tensor random, but for two equal biases, which exporters store once."""
    torch.manual_seed(0)

    def forward(s, x):
        x = s.stem(x).flatten(2).transpose(1, 2)
        x = torch.cat([s.token.expand(x.shape[0], -1, -1), x], 1)
        return s.head(s.mlp(x)[:, 1:].mean(1))

    stem = [nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.Hardswish()]
    mlp = [nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.GELU("tanh")]
    net = Net(
        forward,
        stem=nn.Sequential(*stem),
        token=nn.Parameter(torch.empty(1, 1, 8)),
        mlp=nn.Sequential(*mlp),
        head=nn.Linear(8, 3),
    )
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.5)
    net.stem[2].bias.data = net.stem[0].bias.data.clone()
    return net.eval()


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (1, {"opset_version": 11}),
        (2, {"opset_version": 14}),
        (1, {"opset_version": 17, "free": BATCH}),
        (2, {"opset_version": 21, "dynamo": True, "dynamic_shapes": (BATCH,)}),
    ],
)
def test_layers_come_back_under_their_names(batch, options, tmp_path):
    net, x = layered(), torch.randn(5, 3, 6, 6)
    model = secateur.load_model(export(net, x[:batch], tmp_path / "net.onnx", **options))
    assert_close(model(x), net(x), atol=1e-4, rtol=1e-4)
    for name in ("stem.0", "stem.2", "stem.3", "mlp.0", "mlp.1", "mlp.3", "head"):
        ours, theirs = model.get_submodule(name), net.get_submodule(name)
        assert type(ours) is type(theirs)
        assert_close(ours.state_dict(), theirs.state_dict())
    kinds = Counter(node.kind for node in model.graph.nodes)
    assert (kinds["silu"], kinds["hardswish"], kinds["gelu"]) == (1, 1, 2)


@pytest.mark.parametrize(
    "piece", ["residual", "nested_concat", "chunk_with_one_weak_half", "unequal_split"]
)
def test_dead_channels_go_first(piece, tmp_path):
    def load(narrow):
        kit = Kit(narrow)
        stem = kit.block(RGB, A)
        middle, out = PIECES[piece](kit, A)
        net = nn.Sequential(stem, middle, kit.head(out))
        return net, secateur.load_model(export(net, x[:1], tmp_path / f"{narrow}.onnx"))

    x = torch.randn(3, 3, 4, 4)
    (net, wide), (_, narrow) = load(False), load(True)
    share = sum(map(torch.numel, narrow.parameters())) / sum(map(torch.numel, wide.parameters()))
    pruned = secateur.run([{"type": "prune", "budget": {"params": share}}], model=wide).model
    assert_close(list(pruned.parameters()), list(narrow.parameters()))
    assert_close(pruned(x), net(x))


def test_a_text_model_keeps_its_free_length_and_its_names(tmp_path):
    def forward(s, ids, mask):
        batch, length = ids.shape
        x = s.words(ids) + s.places(torch.arange(length))
        q, k, v = s.qkv(x).reshape(batch, length, 3, 4, 4).permute(2, 0, 3, 1, 4)
        scores = (q @ k.transpose(-1, -2) / 2).masked_fill(mask[:, None, None] == 0, -1e4)
        attended = (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch * length, 16)
        return s.out(attended).reshape(batch, length, 2)[:, 0]

    class Encoder(Net):
        def forward(self, ids, mask):
            return self.function(self, ids, mask)

    torch.manual_seed(0)
    tables = {"words": nn.Embedding(50, 16), "places": nn.Embedding(64, 16)}
    net = Encoder(forward, qkv=nn.Linear(16, 48), out=nn.Linear(16, 2), **tables)
    ids, mask = torch.randint(50, (3, 9)), torch.arange(9) < torch.tensor([[9], [4], [7]])
    names, free = ("ids:0", "attention_mask"), {0: "batch", 1: "length"}
    path = export(net, (ids, mask.long()), tmp_path / "text.onnx", free, names)
    model = secateur.load_model(path)
    assert model.card.dims == {"sequence": 64}
    assert [(i.vocabulary, i.mask) for i in model.card.inputs] == [(50, None), (None, "real")]
    assert_close(model(ids, mask.long()), net(ids, mask))

    pruned = secateur.run(PRUNE, model=model).model
    assert pruned.get_submodule("qkv").out_features < 48
    given = dict(zip(names, (ids, mask.long()), strict=True))
    assert_close(run(pruned.save(tmp_path / "out.onnx"), **given), [pruned(ids, mask.long())])


def test_names_and_metadata_are_delivered(tmp_path):
    net, x = layered(), torch.randn(2, 3, 6, 6)
    path = export(net, x, tmp_path / "a.onnx", names=["output"], output_names=["input"])
    proto, metadata = onnx.load(path), {"names": "{0: 'cat', 1: \"o'possum\", 2: 'ёж'}", "a": "b"}
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, path)
    model = secateur.load_model(path, mean=[0.5])
    assert model.card.classes == ("cat", "o'possum", "ёж")

    stored = secateur.load_model(model.save(tmp_path / "model.safetensors"))
    delivered = onnx.load(stored.save(tmp_path / "b.onnx"))
    assert [value.name for value in delivered.graph.output] == ["input"]
    assert {entry.key: entry.value for entry in delivered.metadata_props}.items() > metadata.items()
    assert_close(run(tmp_path / "b.onnx", output=x), [net(x)], atol=1e-4, rtol=1e-4)
    again = secateur.load_model(tmp_path / "b.onnx")
    assert (again.card.mean, again.card.onnx) == ((0.5,) * 3, model.card.onnx)


def test_free_sides_need_a_size_and_half_precision_is_widened(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Upsample(scale_factor=2), nn.Conv2d(4, 2, 1)).half()
    x, free = torch.rand(2, 3, 9, 7), {0: "n", 2: "h", 3: "w"}
    path = export(net, x.half(), tmp_path / "net.onnx", free)
    with pytest.raises(InvalidRequestError, match=r"input_size.*\[3, 224, 224\]"):
        secateur.load_model(path)
    model = secateur.load_model(path, input_size=[3, 9, 7])
    assert_close(model(x), net.float()(x))
    assert any("float32" in note for note in model.card.notes)


def line_reader(s, x):
    maps = s.conv(x)
    return s.head(maps.reshape(maps.shape[0], 8, maps.shape[3]).transpose(1, 2))


def fitting_itself(s, x):
    maps = s.conv(x)
    return nn.functional.interpolate(s.conv(x[:, :, ::2, ::2]), size=maps.shape[2:]) + maps


@pytest.mark.parametrize(
    ("forward", "free", "dims", "step", "other"),
    [
        (line_reader, {3: "w"}, {"width": 16}, 1, (4, 37)),
        (line_reader, {0: "n", 2: "h", 3: "w"}, {"width": 16}, 1, (4, 37)),
        (fitting_itself, {0: "n", 2: "h", 3: "w"}, {"height": 4, "width": 16}, 2, (10, 6)),
    ],
)
def test_free_size_keeps_the_sides_that_the_file_leaves_free(
    forward, free, dims, step, other, tmp_path
):
    net = Net(forward, conv=nn.Conv2d(3, 4, 3, 2, 1), head=nn.Linear(8, 5))
    path = export(net, torch.rand(1, 3, 4, 16), tmp_path / "net.onnx", free)
    model = secateur.load_model(path, input_size=[3, 4, 16], free_size=True)
    assert (model.card.dims, model.card.size_step) == (dims, step)
    x, delivered = torch.rand(3, 3, *other), model.save(tmp_path / "out.onnx")
    assert_close(run(delivered, images=x), [net(x)])
    assert_close(secateur.load_model(delivered)(x), net(x))


def test_free_size_refuses_a_file_of_one_size(tmp_path):
    path = export(nn.Conv2d(3, 4, 3), torch.rand(1, 3, 4, 4), tmp_path / "net.onnx")
    with pytest.raises(InvalidModelError, match="holds its one size"):
        secateur.load_model(path, free_size=True)


def test_nodes_may_come_in_any_order(tmp_path):
    net, x = layered(), torch.randn(2, 3, 6, 6)
    proto = onnx.load(path := export(net, x, tmp_path / "net.onnx"))
    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), tmp_path / "half.onnx")
    assert_close(secateur.load_model(tmp_path / "half.onnx")(x), net(x), atol=0.02, rtol=0.02)
    proto.graph.node.reverse()
    onnx.save(proto, path)
    assert_close(secateur.load_model(path)(x), net(x), atol=1e-4, rtol=1e-4)


def test_a_batch_that_is_only_declared_free_is_freed(tmp_path):
    net = Net(lambda s, x: s.fc(x.reshape(1, 12)), fc=nn.Linear(12, 2))
    x = torch.rand(3, 3, 4)
    model = secateur.load_model(export(net, x[:1], tmp_path / "net.onnx", BATCH))
    assert_close(model(x), net.fc(x.flatten(1)))


def test_external_data_is_read_from_a_folder_or_a_zip(tmp_path):
    net, x = layered(), torch.randn(2, 3, 6, 6)
    proto = onnx.load(export(net, x, tmp_path / "whole.onnx"))
    (folder := tmp_path / "export").mkdir()
    path = folder / "net.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="net.data", size_threshold=0)
    (folder / "config.json").write_text("{}")  # as Hugging Face's exporter leaves one
    with zipfile.ZipFile(tmp_path / "net.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/export/._net.onnx", b"\0")
        for file in folder.iterdir():
            archive.write(file, f"export/{file.name}")
    for source in (path, folder, tmp_path / "net.zip"):
        assert_close(secateur.load_model(source)(x), net(x), atol=1e-4, rtol=1e-4)


def test_the_files_that_hugging_faces_exporter_leaves_describe_the_model(tmp_path):
    net = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    export(net, torch.rand(1, 3, 8, 8), tmp_path / "model.onnx", {0: "n", 1: "c", 2: "h", 3: "w"})
    transformers.ResNetConfig(
        architectures=["ResNetForImageClassification"], id2label={0: "cat", 1: "dog"}
    ).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size=32, crop_pct=0.8).save_pretrained(tmp_path)
    card = secateur.load_model(tmp_path).card
    assert (card.input_size, card.crop, card.mean) == ((3, 32, 32), 0.8, (0.5,) * 3)
    assert (card.task, card.task_guessed, card.classes) == ("classification", False, ("cat", "dog"))


def test_fastestdet_equals_onnx_runtime_at_any_batch(shared):
    path = shared / "checkpoints/fastestdet.onnx"
    model, x = secateur.load_model(path), torch.rand(5, 3, 352, 352)
    expected = torch.cat([run(path, **{"input.1": image[None]})[0] for image in x])
    with torch.no_grad():
        for batch in (1, 5):
            assert_close(model(x[:batch]), expected[:batch], atol=2e-4, rtol=1e-4)
