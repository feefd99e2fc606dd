"""Files that are made to do harm. At worst they try to create a file in the test's own folder."""

import io
import json
import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.fuzz_readers import (
    CHECKPOINT_OPTIONS,
    READERS,
    run_case,
    sound_files,
    with_header,
    with_member,
)
from secateur import load_model, pickles
from secateur.formats.encoding import EncodedGraph, decode_graph, encode_graph
from secateur.model.graph import Device, Graph, Node, Stored, Value, batch_term
from secateur.spec.errors import InvalidModelError


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def marker(tmp_path):
    yield tmp_path / "marker"
    assert not (tmp_path / "marker").exists()


@pytest.fixture
def load(tmp_path):
    def load(data, **options):
        (tmp_path / "upload").write_bytes(data)
        return load_model(tmp_path / "upload", **options)

    return load


def saved(content, **options):
    buffer = io.BytesIO()
    torch.save(content, buffer, **options)
    return buffer.getvalue()


def edit_json(change):
    def edit(text):
        document = json.loads(text)
        change(document)
        return json.dumps(document)

    return edit


def header(change):
    return with_header(sound_files()["model"], edit_json(change))


def program(change, member="models/model.json"):
    return with_member(sound_files()["free"], member, edit_json(change))


def with_nodes(*calls):
    nodes = [{"name": f"n{i}", "op": op, "args": args} for i, (op, args) in enumerate(calls)]

    def add(document):
        document["graph"]["nodes"] += nodes
        document["graph"]["output"]["dict"]["last"] = {"value": nodes[-1]["name"]}

    return header(add)


def test_the_payload_works_on_a_trusting_reader(tmp_path):
    torch.load(io.BytesIO(saved(Touch(tmp_path / "proof"))), weights_only=False).close()
    assert (tmp_path / "proof").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_creates_a_file(load, marker, zipped):
    state = load_model(**CHECKPOINT_OPTIONS).state_dict()
    data = saved({"hook": Touch(marker), "net": state}, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(load(data, **CHECKPOINT_OPTIONS).state_dict(), state)
    with pytest.raises(InvalidModelError, match="no tensors"):
        load(saved(Touch(marker), _use_new_zipfile_serialization=zipped), **CHECKPOINT_OPTIONS)


def test_a_program_that_creates_a_file(load, marker):
    code = f"open({str(marker)!r}, 'w')"

    def plant(document):
        document["guards_code"] = [code]
        for meta in document["graph_module"]["graph"]["tensor_values"].values():
            for size in meta["sizes"]:
                size.get("as_expr", {})["expr_str"] = code

    data = with_member(program(plant), "sample_inputs/model.pt", lambda _: saved(Touch(marker)))
    assert load(data).card.num_classes == 3

    data = program(
        lambda d: d["config"]["conv.weight"].update(use_pickle=True), "weights_config.json"
    )
    with pytest.raises(InvalidModelError, match=r"'conv\.weight' is a pickled object"):
        load(with_member(data, "weight_0", lambda _: saved(Touch(marker))))

    for target in ("builtins.open", "torch.save", "torch.ops.aten.save.default", "_operator.call"):
        with pytest.raises(InvalidModelError, match=target.split(".")[-1]):
            load(
                program(lambda d, t=target: d["graph_module"]["graph"]["nodes"][0].update(target=t))
            )


def test_a_graph_header_that_creates_a_file(load, marker):
    with pytest.raises(InvalidModelError, match="from_file"):
        args = {"filename": str(marker), "shared": True, "size": 1, "device": {"device": "input"}}
        load(with_nodes(("from_file.default", args)))
    with pytest.raises(InvalidModelError, match="not an ATen operator"):
        load(with_nodes(("save.default", {"item": {"value": "input"}, "filename": str(marker)})))

    # These would become source text when the model is exported.
    code = f'x"),open({str(marker)!r},"w"),("'
    changes = [
        lambda h: h["graph"]["aliases"].update({f"{code}.weight": "conv.weight"}),
        lambda h: h["graph"]["nodes"][0].update(scope=code),
        lambda h: h["graph"]["nodes"][0].update(name=code),
        lambda h: h["graph"]["output"]["dict"].update({code: {"value": "input"}}),
        lambda h: next(n for n in h["graph"]["nodes"] if "pad" in n["op"])["args"].update(
            mode=code
        ),
    ]
    for change in changes:
        with pytest.raises(InvalidModelError, match=r"not allowed|cannot name|no valid"):
            load(header(change)).save(marker.with_name("model.pt2"))


def nested(depth):
    return {"tuple": [nested(depth - 1)]} if depth else {"value": "input"}


INPUT = {"value": "input"}
HUGE = ("expand.default", {"self": INPUT, "size": [2**20, -1, -1, -1, -1]})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: header(lambda h: h.update(version=3, new=1)), "version 3.*upgrade"),
        (lambda: header(lambda h: h["graph"].update(output=nested(40))), "32 levels of nesting"),
        (lambda: with_header(sound_files()["model"], lambda _: "[" * 10**5), "malformed"),
        (lambda: with_nodes(*[("relu.default", {"self": INPUT})] * 50_001), "at most 50000"),
        (lambda: header(lambda h: h["card"].update(input_size=[2**14] * 3)), "at most 67,108,864"),
        (lambda: with_nodes(("repeat.default", {"self": INPUT, "repeats": [2**10] * 4})), "activ"),
        (lambda: with_nodes(("ones.default", {"size": [2**40]})), "neither a tensor nor a device"),
        (lambda: with_nodes(HUGE, ("unbind.int", {"self": {"value": "n0"}})), "65,536 pieces"),
        (lambda: header(lambda h: h["origin"]["dropped"].update(a=[2**20] * 2)), "before pruning"),
        (lambda: header(lambda h: h["graph"]["nodes"].reverse()), "not defined"),
        (lambda: header(lambda h: h["masks"].clear()), "no place for"),
        (lambda: (2**30).to_bytes(8, "little") + b"{}", "bytes in its header"),
        (
            lambda: with_member(sound_files()["free"], "model.json", lambda _: "[" * 10**5),
            "damaged",
        ),
    ],
)
def test_limits_and_malformed_graphs(load, build, message):
    with pytest.raises(InvalidModelError, match=message):
        load(build())


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        ("unsqueeze_.default", {"self": {"tensor": "head.weight"}, "dim": -1}, "own tensor"),
        ("transpose_.default", {"self": {"value": "pad"}, "dim0": 1, "dim1": 2}, "still in use"),
        ("combinations.default", {"self": {"tensor": "head.bias"}, "r": 2**31}, "not allowed"),
        ("special_legendre_polynomial_p.n_scalar", {"x": INPUT, "n": 2**40}, "not allowed"),
        ("shallow_copy_data_.default", {"self": INPUT, "source": INPUT}, "not allowed"),
        (
            "_fft_r2c.default",
            {"self": INPUT, "dim": [-1, -2], "normalization": 2, "onesided": True},
            "not allowed",
        ),
    ],
)
def test_what_fuzzing_found(load, op, args, message):
    with pytest.raises(InvalidModelError, match=message):
        load(with_nodes((op, args)))


def test_a_tensor_that_repeats_one_value_past_the_limit(load):
    def inflate(document):
        meta = document["config"]["head.weight"]["tensor_meta"]
        meta.update(sizes=[{"as_int": 2**20}] * 2, strides=[{"as_int": 0}] * 2)

    with pytest.raises(InvalidModelError, match="8,589,934,592 bytes of tensors"):
        load(program(inflate, "weights_config.json"))


@pytest.mark.parametrize("member", ["data.pkl", "data/0"])
def test_a_zip_bomb(load, member):
    bomb = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(sound_files()["zip"])) as old,
        zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
            if name.endswith(member):
                new.getinfo(name).file_size = 2**31  # what it claims to unpack to
    with pytest.raises(InvalidModelError, match="limit of"):
        load(bomb.getvalue(), **CHECKPOINT_OPTIONS)


@pytest.mark.parametrize(
    "body",
    [
        b"}Nr\xff\xff\xff\x7f0",  # a memo index that Python's unpickler would allocate up to
        b"}" + b")" + b"\x85" * 100_000 + b"Ns",  # a key whose hash would overflow the C stack
        b"}" + b")" + b"2\x86" * 60 + b"Ns",  # a key whose hash would take 2**60 steps
        b"]2a",  # a list that holds itself
        b"N" + b"2\x86" * 30,  # 2**30 paths through thirty tuples
    ],
    ids=["memo", "deep key", "wide key", "cycle", "paths"],
)
def test_pickles_that_exhaust_a_trusting_reader(load, body):
    data = with_member(sound_files()["zip"], "data.pkl", lambda _: b"\x80\x02" + body + b".")
    with pytest.raises(InvalidModelError, match="no tensors"):
        load(data, **CHECKPOINT_OPTIONS)


def test_an_endless_pickle(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_PICKLE_STEPS", 100)
    with pytest.raises(pickle.UnpicklingError, match="100 pickle instructions"):
        pickles.read_pickle(io.BytesIO(b"N0" * 100))


def trees(leaves):
    return st.recursive(
        leaves,
        lambda t: st.lists(t) | st.lists(t).map(tuple) | st.dictionaries(st.text(), t),
        max_leaves=12,
    )


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(trees(PLAIN), st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_plain_data_reads_as_pickle_reads_it(data, protocol):
    assert pickles.read_pickle(io.BytesIO(pickle.dumps(data, protocol))) == (data, [])


@given(
    trees(
        PLAIN
        | st.builds(Value, st.text(), st.none() | st.integers(0, 9))
        | st.builds(Stored, st.text())
        | st.builds(batch_term, st.just("input"), st.integers(), st.integers())
        | st.sampled_from([Device.INPUT, torch.int64, torch.strided, torch.channels_last])
    )
)
def test_any_argument_survives_json(argument):
    graph = Graph((Node("a", "relu.default", {"self": [argument]}),), Value("a"), {})
    text = encode_graph(graph).model_dump_json()
    assert decode_graph(EncodedGraph.model_validate_json(text)) == graph


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reader", READERS)
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_a_damaged_file_loads_or_is_refused(tmp_path, reader, seed):
    assert run_case(reader, seed, tmp_path / "case") in ("loaded", "refused")
