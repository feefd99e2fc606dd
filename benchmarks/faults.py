"""Run many small jobs on each set-up while its processes, servers and disks fail.

    python -m benchmarks.faults [--jobs 200] [--setup embedded|distributed] [--every 8] [--seed 0]
                                [--only FAULT...]

It needs the servers that .ci/servers installs, and exits with 1 if any promise was broken.
"""

import argparse
import hashlib
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle

import psutil

from secateur.client import ServiceError
from secateur.spec.service import UNFINISHED
from tests.service import faults
from tests.service.deployment import Deployment
from tests.service.servers import Servers, until
from tests.service.workload import Workload, training

SETTINGS = {"lease_seconds": 5, "snapshot_seconds": 0.2}
WORKERS = 2
BACKLOG = 12
"""Jobs are submitted throughout the run, so that submissions meet the faults too."""
DISK = 256 * 2**20

KINDS = {
    "evaluate": [{"type": "evaluate"}],
    "train": [training(5)],
    "prune": [{"type": "prune", "budget": {"macs": 0.5}}, {**training(2), "type": "distill"}],
}
MIX = ["evaluate"] * 8 + ["train", "prune"]


class Run:
    def __init__(self, deployment, count, seed):
        self.deployment, self.client = deployment, deployment.client
        self.work = Workload(deployment)
        self.random = random.Random(seed)
        self.plan = [MIX[index % len(MIX)] for index in range(count)]
        self.random.shuffle(self.plan)
        self.unbroken = {kind: self.work.submit(steps) for kind, steps in KINDS.items()}
        for job in self.unbroken.values():
            self.client.wait(job)
        self.accepted, self.refused = [], 0
        self.injected = Counter()

    def unfinished(self):
        return sum(1 for status in UNFINISHED for _ in self.client.jobs(status))

    def submit_all(self):
        for kind in self.plan:
            until(lambda: self.unfinished() < BACKLOG, 900, pause=1)
            self.accepted.append((until(lambda kind=kind: self.submit(kind), 900), kind))

    def submit(self, kind):
        try:
            return self.work.submit(KINDS[kind], name=kind)
        except ServiceError as error:
            if error.code != "storage_full":
                raise
            self.refused += 1
            return None

    def inject(self, submitting, every, only):
        kinds = [*faults.ANYWHERE, *faults.OF_DISKS]
        kinds += faults.OF_SERVERS if self.deployment.servers else ()
        kinds = [kind for kind in kinds if not only or kind.__name__ in only]
        self.random.shuffle(kinds)
        for fault in cycle(kinds):
            due = len(self.accepted) + every
            until(lambda due=due: len(self.accepted) >= due or submitting.done(), 900)
            if submitting.done():
                return
            fault(self.deployment, victim := until(self.victim, 900))
            with suppress(psutil.NoSuchProcess):
                victim.resume()
            self.injected[fault.__name__] += 1

    def victim(self):
        """A job's process, stopped at some moment of its life so that the fault cannot miss it."""
        time.sleep(self.random.uniform(0, 1))
        for process in self.deployment.job_processes().values():
            with suppress(psutil.NoSuchProcess):
                process.suspend()
                time.sleep(0.5)  # one that has just reported its end is killed by now
                if not faults.gone(process) and self.deployment.worker_of(process):
                    return process
                process.resume()
        return None

    def ending(self, job):
        result = self.client.job(job).result
        return result.after.loss, self.work.weights(result.model), self.work.curve(job)

    def audit(self):
        """Figures, and the count of each kind of broken promise."""
        jobs = {job.id: job for job in self.client.jobs()}
        ours = [jobs[job] for job, _ in self.accepted if job in jobs]
        succeeded = [job for job in ours if job.status == "succeeded"]
        expected = {kind: self.ending(job) for kind, job in self.unbroken.items()}
        models = list(self.client.models())
        made_by = Counter(model.lineage.job for model in models if model.lineage)
        ends = [
            [e.message for e in self.client.events(job)].count("Succeeded") for job in succeeded
        ]
        files = [(model, name) for model in models for name in model.files]
        figures = {
            "accepted": len(self.accepted),
            "refused for a full disk": self.refused,
            "succeeded": len(succeeded),
            "took several attempts": sum(job.attempt > 1 for job in ours),
            "resumed in mid-training": sum(job.resumed_from > 0 for job in ours),
            "downloads": len(files),
        }
        broken = {
            "did not succeed": len(self.accepted) - len(succeeded),
            "submitted twice": sum(job.name is not None for job in jobs.values()) - len(ours),
            "two results": sum(count > 1 for count in [*made_by.values(), *ends]),
            "unlike an unbroken run": sum(self.ending(j.id) != expected[j.name] for j in succeeded),
            "wrong checksum": sum(not self.intact(model, name) for model, name in files),
        }
        return figures, broken

    def intact(self, model, name):
        content = self.deployment.http.get(f"/v1/models/{model.id}/files/{name}").content
        return hashlib.sha256(content).hexdigest() == model.files[name].sha256


def trial(setup, count, every, only, seed):
    with ExitStack() as stack:
        servers = stack.enter_context(Servers()) if setup == "distributed" else None
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="secateur-faults-"))
        deployment = stack.enter_context(Deployment(folder, servers, DISK, **SETTINGS))
        deployment.start_api("--no-worker")
        for _ in range(WORKERS):
            deployment.start_worker()
        run, start = Run(deployment, count, seed), time.monotonic()
        with ThreadPoolExecutor(1) as pool:
            run.inject(submitting := pool.submit(run.submit_all), every, only)
        submitting.result()
        until(lambda: not run.unfinished(), 900, pause=1)
        seconds = time.monotonic() - start
        figures, broken = run.audit()
        deployment.stop()
        with suppress(TimeoutError):
            until(lambda: not deployment.processes(), 30)
        broken["processes left"] = len(deployment.processes())

    print(f"{setup}: {seconds:.0f} s, {run.injected.total()} faults")
    for part in (run.injected, figures, broken):
        print("  " + "; ".join(f"{name}: {value}" for name, value in part.items()), flush=True)
    return not any(broken.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--setup", choices=["embedded", "distributed"])
    parser.add_argument("--every", type=int, default=8, help="jobs between faults")
    names = [fault.__name__ for fault in (*faults.ANYWHERE, *faults.OF_DISKS, *faults.OF_SERVERS)]
    parser.add_argument("--only", nargs="+", choices=names, metavar="FAULT")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    setups = [arguments.setup] if arguments.setup else ["embedded", "distributed"]
    kept = [
        trial(setup, arguments.jobs, arguments.every, arguments.only, arguments.seed)
        for setup in setups
    ]
    sys.exit(not all(kept))


if __name__ == "__main__":
    main()
