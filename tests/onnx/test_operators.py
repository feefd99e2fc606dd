"""The ONNX project's own node tests, from the installed package, for the operators that we read."""

import warnings
from collections import Counter
from importlib import import_module
from pkgutil import iter_modules

import numpy as np
import onnx
import pytest
import torch
from onnx.backend.test.case import node as suite

from secateur.formats.onnx.conversion import convert
from secateur.formats.onnx.rules import RULES
from secateur.formats.onnx.screening import screen
from secateur.model.execution import run_with_hooks
from secateur.model.graph import leaves
from secateur.spec.errors import InvalidModelError

pytestmark = pytest.mark.slow

TYPES = {np.dtype(name) for name in ("float32", "float64", "int64", "int32", "bool")}


@pytest.fixture(scope="module")
def cases():
    """By operator. Importing a module of the suite makes its cases, and all would take a minute."""
    stems = {name.lower() for name in RULES} | {"batchnorm", "instancenorm", "rangeop"}
    with warnings.catch_warnings(action="ignore"):
        for module in iter_modules(suite.__path__):
            if module.name.replace("_", "") in stems:
                import_module(f"{suite.__name__}.{module.name}")
    found = {}
    for case in suite._NodeTestCases:
        arrays = [*case.data_sets[0][0], *leaves(case.data_sets[0][1])]
        if len(case.model.graph.node) == 1 and all(getattr(a, "dtype", 0) in TYPES for a in arrays):
            found.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return found


def single(array):
    return np.array(array, np.float32 if array.dtype == np.float64 else None, order="C")


def run(case):
    """The first input stays one if it is a float, and the others become constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    given = dict(
        zip((v.name for v in model.graph.input), map(single, case.data_sets[0][0]), strict=True)
    )
    first = next(iter(given.values()), np.zeros(1, int))
    if first.dtype == np.float32 and first.ndim:
        inputs = (torch.tensor(given.pop(model.graph.input[0].name)),)
    else:
        inputs = (torch.zeros(1),)
        model.graph.input.add(name="unread")
    for name, array in given.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    model.opset_import[0].version = max(model.opset_import[0].version, 11)
    graph, tensors = convert(screen(model)[0], ["x"], [inputs])
    return list(leaves(run_with_hooks(graph, tensors.__getitem__, *inputs)))


def verdict(case):
    try:
        for got, wanted in zip(run(case), leaves(case.data_sets[0][1]), strict=True):
            wanted = torch.tensor(single(wanted))
            torch.testing.assert_close(got, wanted, rtol=case.rtol, atol=1e-5, equal_nan=True)
    except InvalidModelError:
        return "refused"
    except AssertionError:
        return "wrong"
    return "right"


def test_each_case_gives_the_right_values_or_is_refused(cases):
    verdicts = {
        name: {case.name: verdict(case) for case in cases[name]} for name in RULES.keys() & cases
    }
    flat = {case: outcome for each in verdicts.values() for case, outcome in each.items()}
    print(Counter(flat.values()))
    # Among equal values, ATen's topk may pick other indices than the first.
    wrong = [case for case, outcome in flat.items() if outcome == "wrong"]
    assert [case for case in wrong if not case.startswith("test_top_k_same_values")] == []
    assert Counter(flat.values())["right"] > 0.8 * len(flat)
    assert [name for name, each in verdicts.items() if "right" not in each.values()] == []
