"""A job starts and computes, whatever the imports before it have done."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# A real parallel region of the OpenMP that torch ships, without the seconds of importing torch.
OPENMP = """
import ctypes

def in_parallel():
    ctypes.CDLL({library!r}).GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
"""
LAUNCH = """
import logging, sys
import openmp
from secateur_workers import launcher

logging.basicConfig()
launcher.PRELOAD = "preloaded"
jobs = launcher.Launcher(has_gpus=False)
for _ in range(2):
    jobs.ensure()
    job = jobs.context.Process(target=openmp.in_parallel, daemon=True)
    job.start()
    job.join(60)
    print(jobs.context.get_start_method(), job.exitcode)
"""


@pytest.mark.parametrize(
    ("preload", "method"),
    [
        ("import openmp; openmp.in_parallel()", "spawn"),
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "spawn"),
        ("import numpy; numpy.ones((512, 512)) @ numpy.ones((512, 512))", "forkserver"),
    ],
    ids=["openmp", "python", "openblas"],
)
def test_jobs_are_forked_unless_an_import_has_left_a_thread(tmp_path, preload, method):
    shipped = Path(find_spec("torch").origin).parent.glob("lib/libgomp*")
    library = str(next(shipped, "libgomp.so.1"))
    (tmp_path / "openmp.py").write_text(OPENMP.format(library=library))
    (tmp_path / "preloaded.py").write_text(preload)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "2"}
    run = subprocess.run(
        [sys.executable, "-c", LAUNCH], env=environment, capture_output=True, text=True
    )
    assert run.stdout.splitlines() == [f"{method} 0"] * 2, run.stderr
    assert run.stderr.count("fresh interpreter") == (method == "spawn")
