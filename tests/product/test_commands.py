"""The command line."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from secateur_app.cli import recipes
from secateur_app.cli.terminal import plain
from tests.product.kit import NAME, PRUNE
from tests.service.deployment import SECATEUR

FILES = {"model.onnx", "model.pt2", "model.safetensors", "masked.pt", "plan.json"}
FILES |= {"result.json", "summary.md", "report.html"}
ENDLESS = "steps=[{type: train, epochs: 100000}]"


def steps(*listed):
    return "--set", f"steps={json.dumps(listed)}"


@pytest.fixture
def inputs(project):
    return "--model", project / "net.pt2", "--dataset", project / "images"


@pytest.fixture
def stored(service, uploads):
    return "--model", uploads["model"], "--dataset", uploads["dataset"], "--server", service.url


@pytest.fixture
def ctrl_c():
    """A shell has what it starts in the background ignore the signal, and children inherit that."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield signal.SIGINT
    signal.signal(signal.SIGINT, earlier)


def one_line(ran, status, *words):
    assert (ran.status, ran.out) == (status, "")
    line = ran.err.splitlines()[-1]
    assert line.startswith("secateur: ") and all(word in line for word in words), line


def test_here_and_on_a_server_leave_the_same_folder(secateur, inputs, service, tmp_path):
    here = secateur("run", *inputs, *steps(PRUNE), "--json")
    there = secateur("run", *inputs, *steps(PRUNE), "--json", "--server", service.url)
    first, second = json.loads(here.out), json.loads(there.out)
    assert (first["folder"], second["folder"]) == ("secateur-out", "secateur-out-2")
    for answer in (first, second):
        folder = tmp_path / answer["folder"]
        assert {path.name for path in folder.iterdir()} == FILES
        assert json.loads((folder / "result.json").read_text()) == answer["result"]
        assert "net.pt2 on images" in (folder / "report.html").read_text("utf-8")
    for measure in ("macs", "top1"):
        assert first["result"]["after"][measure] == second["result"]["after"][measure]
    assert "\x1b" not in here.err + there.err and "100%, succeeded" in here.err

    one_line(secateur("run", *inputs, *steps(PRUNE), "--out", "secateur-out"), 2, "would be lost")


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("- {type: prune, budgte: {macs: 0.5}}", ["steps[0]", "'budgte'", "did you mean 'budget'"]),
        ("- {type: prun}", ["steps[0]", "did you mean 'prune'"]),
        ("- {type: train, optimizer: adamww}", ["steps[0].train.optimizer", "mean 'adamw'"]),
        ("steps: [{type: evaluate}]\nmodel: {maen: [1]}", ["model", "did you mean 'mean'"]),
        ("stpes: [{type: evaluate}]", ["did you mean 'steps'"]),
        ("steps: []\nsteps: []", ["line 2", "duplicate"]),
        ("steps: [\n  {type: evaluate", ["recipe.yaml", "line 2"]),
        ("!!python/object/apply:os.getcwd []", ["recipe.yaml", "line 1"]),
        ("", ["list of steps"]),
    ],
)
def test_a_bad_recipe_is_explained(secateur, inputs, tmp_path, recipe, words):
    (tmp_path / "recipe.yaml").write_text(recipe)
    one_line(secateur("run", *inputs, "--recipe", "recipe.yaml"), 2, *words)
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.yaml"]


@pytest.mark.parametrize(
    ("arguments", "status", "word"),
    [
        ([], 2, "give a goal"),
        (["--speedup", "0.5"], 2, "above 1"),
        (["--speedup", "2", "--max-drop", "0.01"], 2, "goal of its own"),
        (["--speedup", "2", "--require", "0.01"], 2, "max_drop=0.01"),
        (["--speedup", "2", "--require", "max_dorp=0.01"], 2, "did you mean 'max_drop'"),
        (["--budget", "0.5"], 2, "macs=0.5"),
        (["--budget", "macs=50"], 2, "0.5 for 50%"),
        (["--speedup", "2", "--set", "steps.1.minutes=1"], 2, "counts from 0"),
        (["--speedup", "2", "--model", "\x1b[31mgone\n.pt"], 2, r"\x1b[31mgone\n.pt"),
        (["--speedup", "2", "-m", "model_" + "0" * 26], 2, "add --server"),
        (["--speedup", "2", "-m", "model_" + "0" * 26, "-a", "lenet"], 2, "when it was uploaded"),
        (["--speedup", "2", "--model", __file__], 2, "test_commands.py"),
        (steps({**PRUNE, "budget": {"macs": 0.0001}}), 3, "smallest reachable"),
    ],
)
def test_a_bad_request_gets_one_line_and_its_status(secateur, inputs, arguments, status, word):
    one_line(secateur("run", *inputs, *arguments), status, word)
    assert not any(Path().iterdir())


def test_goals_and_settings_become_a_recipe(tmp_path):
    goal = recipes.goal_of(4, None, ["params=0.5"])
    settings = ["steps.0.minutes=1e-1", "model.classes=[no, 2:4]", "target.threads=2"]
    recipe = recipes.compose(None, goal, settings, has_dataset=True)
    step = {"type": "compress", "budget": {"params": 0.5, "latency": 0.25}, "minutes": 0.1}
    assert recipe.request() == {"steps": [step], "target": {"threads": 2}}
    assert recipe.model.classes == ("no", "2:4")
    assert recipes.compose(None, goal, [], has_dataset=False).steps[0].type == "prune"


def test_a_server_that_is_down_or_a_wrong_key_gets_one_line(secateur, service, monkeypatch):
    with socket.socket() as reserved:  # bound and not listening, so it refuses
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        one_line(secateur("list", "--server", url), 4, url, "secateur serve")
        as_json = secateur("list", "--server", url, "--json")
    assert (as_json.status, json.loads(as_json.out)["error"]["code"]) == (4, "unreachable")
    for key in ("wrong", "wröng\nkey"):
        monkeypatch.setenv("SECATEUR_API_KEY", key)
        one_line(secateur("list", "--server", service.url), 4, "SECATEUR_API_KEY")


def test_names_stay_text_on_a_terminal(secateur, service, stored):
    name = f"[red]{NAME}\x9b31m\u202e"
    job = secateur(
        "submit", *stored, *steps({"type": "analyze"}), "--set", f"name={json.dumps(name)}"
    )
    listed = secateur("list", "--limit", 1, "--server", service.url).out
    assert listed.split("\t")[::3] == [job.out.strip(), rf"[red]{NAME}\x9b31m\u202e"]

    ours, theirs = pty.openpty()
    command = [SECATEUR, "watch", job.out.strip(), "--server", service.url]
    environment = {**service.environment, "TERM": "xterm", "COLUMNS": "200"}
    subprocess.run(command, stderr=theirs, stdout=theirs, env=environment, check=True)
    os.close(theirs)
    shown = os.read(ours, 2**16).decode(errors="ignore")
    os.close(ours)
    assert "━" in shown and plain(name) in shown and "\x9b" not in shown


def test_ctrl_c_leaves_a_job_on_the_server_running(secateur, service, stored, ctrl_c):
    command = [SECATEUR, "run", *stored, "--set", ENDLESS]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=service.environment
    ) as run:
        job = run.stderr.readline().partition(":")[0]
        run.send_signal(ctrl_c)
        assert f"secateur cancel {job}" in run.stderr.read()
    assert run.returncode == 130
    assert service.client.job(job).status in ("queued", "running")
    assert secateur("cancel", job, "--server", service.url).out == "cancelled\n"
    one_line(secateur("watch", job, "--server", service.url), 1, "was cancelled")
    one_line(secateur("download", job, "--server", service.url), 2, "no result")


def test_ctrl_c_ends_a_local_job(secateur, inputs, monkeypatch, ctrl_c):
    def say(line):
        if "reading" not in line:
            signal.raise_signal(ctrl_c)

    monkeypatch.setattr("secateur_app.cli.progress.say", say)
    one_line(secateur("run", *inputs, "--set", ENDLESS), 130, "Nothing was saved")
    assert not any(Path().iterdir())


def test_help_and_the_client_commands_load_no_torch(service):
    script = f"""
import sys
from secateur_app.cli import app
for arguments in (["--help"], ["run", "--help"], ["list", "--server", "{service.url}"]):
    app(arguments, standalone_mode=False)
assert not {{"torch", "numpy", "sqlalchemy", "plotly"}} & sys.modules.keys()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert "--speedup" in run.stdout
