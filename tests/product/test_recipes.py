"""Recipes as people type them."""

import pytest

from secateur.spec.errors import InvalidRequestError
from secateur.spec.models import Card
from secateur_app.cli.jobs import _invocation
from secateur_app.cli.recipes import compose

TRAIN = "steps: [{type: train}]\n"


@pytest.fixture
def read(tmp_path):
    def read(text, *settings):
        (path := tmp_path / "recipe").write_text(text)
        return compose(path, {}, settings, has_dataset=True)

    return read


@pytest.mark.parametrize("name", ["2026-01-05", "2026-01-05 10:30:00", "1.10", "007", "1e3"])
def test_a_name_is_kept_as_it_was_typed(read, name):
    assert read(f"{TRAIN}name: {name}").name == read(TRAIN, f"name={name}").name == name


@pytest.mark.parametrize("prompt", ["query: ", "Represent this ", "Task: find it", "no #1 "])
def test_a_prompt_is_kept_as_it_was_typed(read, prompt):
    for value in (prompt, f'"{prompt}"'):
        assert read(TRAIN, f"model.prompts.query={value}").model.prompts["query"] == prompt
    assert read(TRAIN, "target=batch: 4").target.batch == 4


def test_a_goal_with_no_data_is_a_search_only_for_a_language_model():
    invocation = _invocation("hf:org/net", None, None, None, None, ["size_mb=9"], None, None)
    for task, step, runtime in (
        ("language_modeling", "compress", "llama.cpp"),
        ("classification", "prune", "onnxruntime"),
    ):
        recipe = invocation.recipe_for(Card(input_size=(8,), task=task))
        assert (recipe.steps[0].type, recipe.target.runtime) == (step, runtime)
    assert _invocation("timm:net", None, None, 2, None, None, None, None).otherwise is None


def test_numbers_name_classes_and_layers(read):
    recipe = read(
        "model: {classes: [0, 01, 2.50]}\n"
        "steps: [{type: train, class_weights: {0: 1, 01: 2}}, {type: analyze, exclude: [3.10]}]"
    )
    assert recipe.model.classes == ("0", "01", "2.50")
    assert recipe.steps[0].class_weights == {"0": 1, "01": 2}
    assert recipe.steps[1].exclude == ("3.10",)


def test_a_whole_number_may_have_a_point(read):
    recipe = read('{"steps": [{"type": "train", "batch_size": 8.0}], "seed": 7.0}')
    assert (recipe.seed, recipe.steps[0].batch_size) == (7, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"steps": [{"type": "train"}], "steps": [{"type": "evaluate"}]}', "'steps' twice"),
        (TRAIN + TRAIN, 'line 2: found duplicate key "steps"'),
        (TRAIN + "seed: 7.5", "^seed: Input should be a valid integer$"),
        (TRAIN + "model: {classes: [true, false]}", r"classes\[0\]: .*put it in quotes"),
        (
            "steps: [{type: analyze, align: 0}]",
            r"^steps\[0\].analyze.align: Input should be greater than or equal to 1, or be 'auto'$",
        ),
        ("steps: &all [*all]", "holds itself"),
    ],
)
def test_a_refusal_says_where_and_why(read, text, message):
    with pytest.raises(InvalidRequestError, match=message):
        read(text)
