"""Run many small jobs on each set-up while its processes, servers and disks fail.

    python -m benchmarks.faults [--jobs 200] [--setup embedded|distributed] [--every 8] [--seed 0]
                                [--only FAULT...]

One project's jobs evaluate, train and prune. Another, of more weight, runs searches with children,
for which those have to make way. Every job has a webhook, whose server refuses the first calls.

It needs the servers that .ci/servers installs, and exits with 1 if any promise was broken.
"""

import argparse
import hashlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle

import psutil

from secateur.client import Client, ServiceError
from secateur.spec.service import UNFINISHED
from tests.service import faults
from tests.service.deployment import Deployment
from tests.service.servers import Servers, until
from tests.service.web import Web
from tests.service.workload import Workload, search, training

SETTINGS = {"lease_seconds": 5, "snapshot_seconds": 0.2, "turn_seconds": 0.2}
WORKERS = 2
BACKLOG = 12
"""Jobs are submitted throughout the run, so that submissions meet the faults too."""
DISK = 256 * 2**20

KINDS = {
    "evaluate": [{"type": "evaluate"}],
    "train": [training(5)],
    "prune": [{"type": "prune", "budget": {"macs": 0.5}}, {**training(2), "type": "distill"}],
}
MIX = ["evaluate"] * 31 + ["train", "prune"] * 4 + ["search"]
SEARCH = [search(workers=2, int8=False)]
HOOK, REFUSED = "/allowed/ended", 10


class Run:
    def __init__(self, deployment, web, count, seed):
        self.deployment, self.web = deployment, web
        self.work, self.searches = self.project("jobs"), self.project("searches")
        self.client = self.work.client
        deployment.command("projects", "set", "searches", "--weight", "100")
        web.statuses[HOOK] = [503] * REFUSED
        self.random = random.Random(seed)
        self.plan = [MIX[index % len(MIX)] for index in range(count)]
        self.random.shuffle(self.plan)
        self.unbroken = {kind: self.work.submit(steps) for kind, steps in KINDS.items()}
        for job in self.unbroken.values():
            self.client.wait(job)
        self.accepted, self.refused = [], 0
        self.injected = Counter()

    def project(self, name):
        key = self.deployment.command("keys", "create", "--project", name).stdout.strip()
        return Workload(self.deployment, Client(self.deployment.url, key, patience=300))

    def jobs(self, status=None):
        return [job for work in (self.work, self.searches) for job in work.client.jobs(status)]

    def owner(self, kind):
        return self.searches if kind == "search" else self.work

    def unfinished(self):
        return sum(len(self.jobs(status)) for status in UNFINISHED)

    def submit_all(self):
        for kind in self.plan:
            until(lambda: self.unfinished() < BACKLOG, 900, pause=1)
            self.accepted.append((until(lambda kind=kind: self.submit(kind), 900), kind))

    def submit(self, kind):
        try:
            fields = {"name": kind, "webhook": self.web.url + HOOK}
            return self.owner(kind).submit(KINDS.get(kind, SEARCH), **fields)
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
            self.deployment.keep_workers(WORKERS)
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

    def announced(self):
        return [json.loads(body)["data"]["id"] for _, body in self.web.calls[HOOK][REFUSED:]]

    def audit(self):
        """Figures, and the count of each kind of broken promise."""
        jobs = {job.id: job for job in self.jobs()}
        ours = [jobs[job] for job, _ in self.accepted if job in jobs]
        succeeded = [job for job in ours if job.status == "succeeded"]
        searches = [job.result for job in succeeded if job.name == "search"]
        expected = {kind: self.ending(job) for kind, job in self.unbroken.items()}
        models = [(work, m) for work in (self.work, self.searches) for m in work.client.models()]
        made_by = Counter(m.lineage.job for _, m in models if m.lineage and m.lineage.step is None)
        logs = [[e.message for e in self.owner(job.name).client.events(job)] for job in succeeded]
        lines = [line for log in logs for line in log]
        files = [(work, model, name) for work, model in models for name in model.files]
        figures = {
            "accepted": len(self.accepted),
            "refused for a full disk": self.refused,
            "succeeded": len(succeeded),
            "took several attempts": sum(job.attempt > 1 for job in ours),
            "resumed from a snapshot": sum(job.resumed_from > 0 for job in ours),
            "made way": sum("made way" in line for line in lines),
            "searches": len(searches),
            "trials that children built": sum("was built by a child" in line for line in lines),
            "children lost": sum(line.startswith("A child") and "lost" in line for line in lines),
            "webhooks taken": len(self.announced()),
            "downloads": len(files),
        }
        ends = [log.count("Succeeded") for log in logs]
        unlike = [j for j in succeeded if j.name in KINDS and self.ending(j.id) != expected[j.name]]
        broken = {
            "did not succeed": len(self.accepted) - len(succeeded),
            "not announced": len({job for job, _ in self.accepted} - {*self.announced()}),
            "submitted twice": sum(job.name is not None for job in jobs.values()) - len(ours),
            "two results": sum(count > 1 for count in [*made_by.values(), *ends]),
            "unlike an unbroken run": len(unlike),
            "searches over budget": sum(r.after.macs > r.before.macs / 2 for r in searches),
            "wrong checksum": sum(not self.intact(*file) for file in files),
            "children or their files left": self.count("jobs WHERE parent IS NOT NULL")
            + self.count("shared_files"),
        }
        return figures, broken

    def count(self, rows):
        return int(self.deployment.lines(f"SELECT count(*) FROM {rows}")[0])

    def intact(self, work, model, name):
        content = work.download(model.id, name).read_bytes()
        return hashlib.sha256(content).hexdigest() == model.files[name].sha256


def trial(setup, count, every, only, seed):
    with ExitStack() as stack:
        servers = stack.enter_context(Servers()) if setup == "distributed" else None
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="secateur-faults-"))
        web = stack.enter_context(Web())
        deployment = Deployment(folder, servers, DISK, allowed_urls=web.allowed, **SETTINGS)
        stack.enter_context(deployment)
        deployment.start_api("--no-worker")
        deployment.keep_workers(WORKERS)
        run, start = Run(deployment, web, count, seed), time.monotonic()
        with ThreadPoolExecutor(1) as pool:
            run.inject(submitting := pool.submit(run.submit_all), every, only)
        submitting.result()
        until(lambda: not run.unfinished(), 900, pause=1)
        seconds = time.monotonic() - start
        with suppress(TimeoutError):
            until(lambda: not run.count("outbox"), 120, pause=2)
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
