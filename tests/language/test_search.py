"""Cuts, distillation and the search, on a small Llama."""

from types import SimpleNamespace

import pytest
import torch

import secateur
from secateur.language import budgets, trials
from secateur.language.cuts import DecoderCut, outline
from secateur.pipeline import execute
from secateur.spec.errors import BudgetError
from secateur.spec.events import Snapshot
from secateur.spec.jobs import Job
from tests.language import kit

QUICK = {"type": "compress", "images": 4, "epochs": 0.2}


def kl(first, second, ids):
    p, q = (each(ids).logits.log_softmax(2) for each in (first, second))
    return (p.exp() * (p - q)).sum(2).mean()


@pytest.mark.parametrize("variant", ["llama3", "gemma2", "gpt2"])
@torch.no_grad()
def test_dead_units_go_first_and_the_narrow_file_loads(variant, text, tmp_path):
    network, dead = kit.network(variant), torch.randperm(256)[:128]
    for place, (name, weight) in enumerate(network.named_parameters()):
        if name.endswith(("down_proj.weight", "mlp.c_proj.weight")):
            (weight.T if variant == "gpt2" else weight)[:, (dead + place) % 256] = 0
        elif name.endswith("o_proj.weight"):
            weight.chunk(2, 1)[int(name.split(".")[2])].zero_()
    widths = {"*.c_fc": 128} if variant == "gpt2" else {"*.gate_proj": 128}
    if variant != "gpt2":
        widths["*.k_proj"] = network.config.head_dim
    model = secateur.load_model(kit.save(network, tmp_path, variant))
    cut = secateur.run(
        [{"type": "prune", "widths": widths, "images": 4}], model=model, dataset=text
    )
    ids, logits = kit.in_llama_cpp(cut.model.save(tmp_path / "cut.gguf"), kit.sentences(1)[0])
    expected = network(ids[None]).logits[0]
    assert cut.after.params < 0.8 * cut.before.params
    assert (logits - expected).norm() < 0.01 * expected.norm()


def test_refitting_and_then_distilling_win_back_what_a_cut_loses(model, text, no_llama_cpp):
    steps = [
        {"type": "drop_blocks", "blocks": ["*.layers.1"], "images": 16},
        {"type": "prune", "budget": {"macs": 0.5}, "images": 16},
    ]
    cut = secateur.run(steps, model=model, dataset=text)
    assert cut.steps[1].remaining["macs"] <= 0.5
    taught = secateur.run([{"type": "distill", "steps": 20}], model=cut.model, dataset=text)
    bare = outline(model, DecoderCut((0, 2, 3), cut.model.architecture.mlp_width, 2))
    ids = torch.tensor([model.tokenizer.encode("\n".join(kit.sentences(6, seed=9)))])
    assert kl(model, taught.model, ids) < kl(model, cut.model, ids) < 0.5 * kl(model, bare, ids)
    assert taught.steps[0].teacher == "ancestor"


def test_a_size_is_met_by_types_alone_where_that_loses_little(model, text, tmp_path):
    result = secateur.run([QUICK | {"budget": {"size": 0.35}}], model=model, dataset=text)
    size = result.model.save(tmp_path / "a.gguf").stat().st_size
    assert 0.34 < size / model.save(tmp_path / "b.gguf").stat().st_size <= 0.35
    assert len({*result.model.types.values()}) > 2
    assert any("Quantising alone wins" in note for note in result.notes)
    assert "Score against latency" in result.save(tmp_path).read_text()


def test_a_size_below_every_type_takes_cuts_and_resumes_and_replays(
    model, text, no_llama_cpp, tmp_path
):
    job, saved = Job.parse({"steps": [QUICK | {"budget": {"size": 0.2}}]}), []

    def save(event):
        if isinstance(event, Snapshot) and not event.step_finished:
            event.save(path := tmp_path / str(len(saved)))
            saved.append(path)

    result = execute(job, model=model, dataset=text, on_event=save)
    assert result.after.size_mb <= 0.2 * result.before.size_mb
    assert [step["type"] for step in result.plan][-2:] == ["distill", "quantize"]
    kit.assert_same_file(secateur.run(result.plan, model=model, dataset=text).model, result.model)
    resumed = execute(job, model=model, dataset=text, resume=saved[-6])
    kit.assert_same_file(resumed.model, result.model)
    with pytest.raises(BudgetError, match="nearest model has size_mb"):
        secateur.run([QUICK | {"budget": {"size_mb": 0.01}}], model=model, dataset=text)


def test_a_latency_goes_by_what_each_type_costs_and_not_by_its_bits(model, text, monkeypatch):
    costs = {"F16": 2.0, "Q8_0": 1.0, "Q4_0": 0.6, "Q5_0": 0.9}

    def milliseconds(each):
        return sum(n * costs.get(each.types[name], 1.2) for name, n in each.multiplied.items())

    def clock(before, after, *_):
        was, now = milliseconds(before), milliseconds(after)
        return SimpleNamespace(latency=SimpleNamespace(before=was, after=now, ratio=now / was))

    for module in (budgets, trials):
        monkeypatch.setattr(module, "time_requests", clock)
    int8 = secateur.run([{"type": "quantize"}], model=model, dataset=text).model
    result = secateur.run([QUICK | {"budget": {"latency": 0.75}}], model=int8, dataset=text)
    assert 0.72 < milliseconds(result.model) / milliseconds(int8) <= 0.75
    assert {*result.model.types.values()} <= {*costs}


def test_max_drop_gives_the_smallest_file_that_keeps_to_it(model, text, no_llama_cpp):
    step = QUICK | {"max_drop": 0.0003}
    result = secateur.run([step], model=model, dataset=text, metric="kl")
    (search,) = result.steps
    assert search.chosen.interval[1] <= 0.0003 < max(each.interval[1] for each in search.tried)
    assert result.after.size_mb < 0.5 * result.before.size_mb
    assert result.after.metrics["kl"] < 0.0005
