"""The guide's commands on a tiny model: in this process, and on a service."""

import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
import transformers

import secateur as library
from tests.language import kit
from tests.product.conftest import secateur  # noqa: F401
from tests.product.kit import ROOT, blocks
from tests.service.deployment import Deployment

pytestmark = pytest.mark.slow


def guide(language, folder):
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, kit.chats(40))))
    first = blocks(ROOT / "docs/language-models.md", language)[0]
    return re.sub(r"hf:[\w/-]+", str(folder), first).replace("size_mb=90", "size_mb=0.2")


def test_the_guide_ends_in_a_chat(secateur, folder):  # noqa: F811
    compressing, chatting = map(shlex.split, guide("sh", folder).splitlines())
    ran = secateur(*compressing[1:])
    assert ran.status == 0 and "KL divergence" in ran.out, ran.err
    assert Path(chatting[-1]).stat().st_size <= 200_000
    question = kit.chats(1)[0]["messages"][0]["content"]
    assert "It's the " in kit.chat(chatting, question)

    exec(guide("python", folder), {"secateur": library})
    assert Path("small.gguf").is_file()


def test_a_service_stores_a_result_and_goes_on_from_it(folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "tiny", "zip", folder)
    (lines := tmp_path / "lines.txt").write_text("\n".join(kit.sentences(200)))
    with Deployment(tmp_path / "service") as service:
        client, target = service.start_api().client, {"runtime": "llama.cpp"}
        model, data = client.add_model(archive), client.add_dataset(lines)
        steps = [{"type": "drop_blocks", "blocks": ["*.layers.2"], "images": 4}]
        cut = client.wait(client.submit(steps, model=model.id, target=target), timeout=1200)
        steps = [
            {"type": "distill", "steps": 2},
            {"type": "quantize", "precision": "int4", "images": 4},
        ]
        job = client.submit(steps, model=cut.model, dataset=data.id)
        result = client.wait(job, timeout=1200)
        assert result.steps[0].teacher == "ancestor"
        file = client.download(result.model, "model.gguf", tmp_path)
        assert file.stat().st_size == round(1e6 * result.after.size_mb)
        with zipfile.ZipFile(client.download(result.model, "pretrained.zip", tmp_path)) as packed:
            packed.extractall(tmp_path / "pretrained")
        assert "What it writes" in service.http.get(f"/v1/jobs/{job.id}/report").text
    written = transformers.pipeline("text-generation", str(tmp_path / "pretrained"))
    assert written.model.config.num_hidden_layers == 3
    assert written("The owl", max_new_tokens=4)[0]["generated_text"].startswith("The owl ")
