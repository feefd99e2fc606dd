"""Installs outside the checkout. They borrow their dependencies, since torch alone is gigabytes."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.product.kit import ROOT

PACKAGES = ("src/secateur", "app/secateur_app", "workers/secateur_workers")


def call(*command, **options):
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def pip(*arguments):
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    call(sys.executable, "-m", "pip", *arguments, *offline, env=os.environ | {"PYTHONPATH": ""})


def commit_sources(folder):
    """A repository of the working tree's files, less those that git ignores."""
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        call(*git, *command)
    return folder


def install(requirement, prefix):
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    # A folder that a .pth file adds has its own .pth files ignored, and so the editable install.
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    python = prefix / "bin/python"
    pip("--python", python, "install", "--ignore-installed", "--no-compile", requirement)
    return prefix
