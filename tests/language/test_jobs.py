"""Jobs on a small trained Llama, scored in llama.cpp."""

import json
import math

import gguf
import httpx
import pytest
import torch
import transformers

import secateur
from secateur.language.corpus import Passages
from secateur.pipeline import execute
from secateur.spec.errors import (
    BudgetError,
    InvalidDatasetError,
    InvalidRequestError,
    MeterError,
    MismatchError,
)
from secateur.spec.events import Reporter, Snapshot
from secateur.spec.jobs import Job
from tests.language import kit

INT4 = {"type": "quantize", "precision": "int4", "images": 12}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def int4(model, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECATEUR_TIMING_SECONDS", "0.01")
        return secateur.run([INT4], model=model, dataset=text, require={"max_drop": 0.2})


def test_chats_are_scored_on_the_assistants_words_as_transformers_scores_them(folder, model):
    chat = [*kit.chats(1)[0]["messages"], *kit.chats(1, 5)[0]["messages"]]
    data = secateur.load_dataset([{"messages": chat}])
    tokens = transformers.AutoTokenizer.from_pretrained(folder)

    def length(turns, **options):
        return len(tokens.apply_chat_template(chat[:turns], **options).input_ids)

    ids = torch.tensor([tokens.apply_chat_template(chat).input_ids])
    labels = torch.full_like(ids, -100)
    for turn in (1, 3):
        answer = slice(length(turn, add_generation_prompt=True), length(turn + 1) - 1)
        labels[0, answer] = ids[0, answer]
    output = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=labels)
    right = (output.logits[0, :-1].argmax(1) == labels[0, 1:]).sum() / (labels >= 0).sum()

    after = secateur.run([{"type": "evaluate"}], model=model, dataset=data).after
    assert after.score == pytest.approx(math.exp(output.loss.item()), rel=0.005)
    assert after.metrics["token_accuracy"] == pytest.approx(right.item())
    assert after.metrics["kl"] < 1e-4


def test_chats_are_read_as_they_are_saved(tmp_path):
    chat = kit.chats(1)[0]["messages"]
    shared = [
        {"from": who, "value": m["content"]} for who, m in zip(("human", "gpt"), chat, strict=True)
    ]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    for row in ({"messages": chat, "id": 7}, {"conversations": shared}, {"messages": parts}):
        (file := tmp_path / "chats.jsonl").write_text(f"{json.dumps(row)}\n" * 5)
        data = secateur.load_dataset(file)
        assert data.summary.task == "language_modeling"
        assert data.splits["test"].named["messages"][0] == chat
    file.write_text(f"{json.dumps({'messages': chat})}\n{json.dumps({'messages': [{'a': 1}]})}")
    with pytest.raises(InvalidDatasetError, match="line 2 holds no chat"):
        secateur.load_dataset(file)


@pytest.mark.parametrize("indent", ["    ", "\t"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_text_file_is_read_with_its_layout(indent, ending, model, tmp_path):
    code = f'def cat():\n{indent}if "dog": \n{indent * 2}return 1\n\n\ndef owl():\n{indent}pass'
    (tmp_path / "test.txt").write_text(code + "\n", newline=ending)
    corpus = Passages(model, secateur.load_dataset(tmp_path), 0, CPU, Reporter())
    (passage,) = corpus.scored()
    assert model.tokenizer.decode(passage.ids[len(model.opening) :]) == code


def test_nothing_is_fitted_to_what_chooses_or_is_scored(model):
    marked = {"train": ["cat cat"] * 180 + ["dog dog"] * 20, "test": ["owl owl"] * 10}
    corpus = Passages(model, secateur.load_dataset(marked), 0, CPU, Reporter())
    for passages, word in (
        (corpus.training(9), "cat"),
        (corpus.holdout, "dog"),
        (corpus.scored(), "owl"),
    ):
        texts = model.tokenizer.decode([passage.ids.tolist() for passage in passages])
        assert {*" ".join(texts).split()} == {word}
    own = Passages(model, None, 0, CPU, Reporter())
    parts = own.calibration(), own.holdout, own.scored()
    fitted, held, scored = ({tuple(p.ids.tolist()) for p in each} for each in parts)
    assert not (fitted & held or fitted & scored or held & scored)


def test_int4_beats_llama_quantize_in_the_same_bytes(int4, model, tmp_path):
    theirs = kit.quantized_by_llama_cpp(model.save(plain := tmp_path / "f16.gguf"), "Q4_0")
    ours = int4.model.save(tmp_path / "ours.gguf")
    assert ours.stat().st_size == round(1e6 * int4.after.size_mb) <= theirs.stat().st_size
    unseen = "\n".join(kit.sentences(6, seed=9))
    p, *others = (
        kit.in_llama_cpp(file, unseen)[1].log_softmax(1) for file in (plain, ours, theirs)
    )
    our_kl, their_kl = ((p.exp() * (p - q)).sum(1).mean() for q in others)
    assert our_kl < 0.6 * their_kl
    same = secateur.load_dataset({"test": [unseen]})
    reported = secateur.run([{"type": "evaluate"}], model=int4.model, dataset=same).after
    assert reported.metrics["kl"] == pytest.approx(our_kl.item(), rel=0.3)


def test_a_result_is_saved_with_its_evidence_and_loads_again(int4, text, tmp_path):
    page = int4.save(tmp_path).read_text()
    files = {"model.gguf", "model.safetensors", "plan.json", "report.html", "result.json"}
    assert {file.name for file in tmp_path.iterdir()} == files
    assert all(words in page for words in ("What it writes", "tokens/s", "llama-cli -m", "KL div"))
    assert int4.accepted and not int4.warnings and int4.speed.runtime.startswith("llama.cpp")
    assert int4.after.throughput.memory_mb > 1
    stored = {t.name: t.tensor_type.name for t in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert int4.model.types.items() <= stored.items()

    again = secateur.run([{"type": "evaluate"}], model=secateur.load_model(tmp_path), dataset=text)
    assert again.after.metrics == pytest.approx(int4.after.metrics)
    assert again.after.size_mb == int4.after.size_mb


def test_llama_server_answers_a_chat_by_the_files_own_template(int4, tmp_path):
    question = kit.chats(1)[0]["messages"][:1]
    with kit.llama_server(int4.model.save(tmp_path / "model.gguf")) as url:
        request = {"messages": question, "temperature": 0, "max_tokens": 20}
        answer = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=60).json()
    assert answer["choices"][0]["message"]["content"].startswith("It's the ")
    assert answer["choices"][0]["finish_reason"] == "stop"


def test_without_llama_cpp_a_plan_replays_and_is_scored_by_simulation(
    int4, model, text, no_llama_cpp, tmp_path
):
    again = secateur.run(int4.plan, model=model, dataset=text)
    kit.assert_same_file(again.model, int4.model)
    assert again.after.score == pytest.approx(int4.after.score, rel=0.01)
    assert "by simulation" in again.notes[0] and again.model.save(tmp_path / "a.gguf").exists()
    with pytest.raises(MeterError, match="llama-server is not on the path"):
        secateur.run([{"type": "compress", "budget": {"latency": 0.5}}], model=model, dataset=text)


def test_with_no_data_it_calibrates_on_its_own_text(model, text, int4, no_llama_cpp):
    result = secateur.run([INT4], model=model)
    assert result.after.split == "self-written"
    on_text = secateur.run([{"type": "evaluate"}], model=result.model, dataset=text)
    assert on_text.after.metrics["kl"] < 4 * int4.after.metrics["kl"]


def test_a_killed_job_goes_on_from_any_snapshot_to_the_same_file(
    model, text, no_llama_cpp, tmp_path
):
    steps = [
        {"type": "drop_blocks", "blocks": ["model.layers.2"], "images": 4},
        {"type": "distill", "steps": 6, "keep": "last"},
        INT4 | {"images": 4},
    ]
    job, saved = Job.parse({"steps": steps}), []

    def save(event):
        if isinstance(event, Snapshot):
            event.save(path := tmp_path / str(len(saved)))
            saved.append(path)

    whole = execute(job, model=model, dataset=text, on_event=save)
    for place in (0, 6, -4):
        events = []
        resumed = execute(
            job, model=model, dataset=text, resume=saved[place], on_event=events.append
        )
        kit.assert_same_file(resumed.model, whole.model)
        left = sum(isinstance(event, Snapshot) for event in events)
        assert left == len(saved[place:]) - 1


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_transformers_loads_and_generates_from_compressed_tensors(precision, model, text, tmp_path):
    steps = [
        {"type": "prune", "widths": {"*.up_proj": 128, "*.k_proj": 16}, "images": 8},
        INT4 | {"precision": precision, "spare": ["model.layers.0"]},
    ]
    result = secateur.run(steps, model=model, dataset=text, target={"runtime": "transformers"})
    result.save(tmp_path)
    network = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    config, tokens = network.config, transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (config.intermediate_size, config.num_attention_heads) == (128, 2)
    ids = tokens("The dog in the barn", return_tensors="pt").input_ids
    torch.testing.assert_close(network(ids).logits, result.model(ids).logits, atol=1e-3, rtol=0)
    written = network.generate(ids, max_new_tokens=6, do_sample=False)
    assert torch.equal(written[0, -6:], result.model(written).logits[0, -7:-1].argmax(1))
    size = (tmp_path / "transformers.safetensors").stat().st_size
    assert size <= 1e6 * result.after.size_mb < 1.01 * size
    with pytest.raises(InvalidRequestError, match="would be lost"):
        result.model.save_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("step", "options", "error", "words"),
    [
        ({"type": "train"}, {}, InvalidRequestError, "takes only the steps"),
        ({"type": "distill", "mixup": 1.0}, {}, InvalidRequestError, "`mixup` does not apply"),
        (INT4 | {"types": {"*.q_proj": "Q4_K"}}, {}, InvalidRequestError, "cannot be Q4_K"),
        ({"type": "prune", "widths": {"*.0.mlp.up_proj": 64}}, {}, InvalidRequestError, "alike"),
        ({"type": "drop_blocks", "blocks": ["*.1.mlp"]}, {}, InvalidRequestError, "whole layers"),
        ({"type": "prune", "budget": {"params": 0.01}}, {}, BudgetError, "nearest model has"),
        (INT4, {"metric": "top1"}, InvalidRequestError, "judged by perplexity"),
        (INT4, {"target": {"runtime": "openvino"}}, InvalidRequestError, "does not generate"),
    ],
)
def test_what_does_not_suit_a_decoder_is_refused(
    step, options, error, words, model, text, no_llama_cpp
):
    with pytest.raises(error, match=words):
        secateur.run([step], model=model, dataset=text, **options)


def test_other_data_and_other_models_are_refused(model):
    arrays = secateur.load_dataset({"x": torch.rand(8, 4)})
    with pytest.raises(MismatchError, match="holds none"):
        secateur.run([INT4], model=model, dataset=arrays)
    linear = secateur.capture(torch.nn.Linear(4, 2), torch.rand(2, 4))
    with pytest.raises(InvalidRequestError, match="for models that write text"):
        secateur.run([INT4], model=linear, dataset=arrays, target={"runtime": "llama.cpp"})
