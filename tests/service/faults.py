"""The faults that the service must come through. Each is given the process of a running job."""

import os
import shutil
import signal
import time
from contextlib import suppress

import psutil

from tests.service.servers import until


def _lease(deployment):
    return float(deployment.environment["SECATEUR_LEASE_SECONDS"])


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kill_job(deployment, process):
    process.kill()


def kill_guard(deployment, process):
    process.parent().kill()
    until(lambda: gone(process))


def kill_worker(deployment, process):
    worker = deployment.worker_of(process)
    worker.kill()
    worker.wait()
    until(lambda: gone(process))


def freeze_worker(deployment, process):
    worker = deployment.worker_of(process)
    worker.send_signal(signal.SIGSTOP)
    time.sleep(1.5 * _lease(deployment))
    until(lambda: gone(process))  # its guard has seen to that
    worker.send_signal(signal.SIGCONT)


def kill_api(deployment, process):
    os.kill(deployment.api.pid, signal.SIGKILL)
    deployment.api.wait()
    deployment.start_api("--no-worker")


def clean_temporary_folder(deployment, process):
    for entry in (deployment.disk.outside / "tmp").iterdir():
        shutil.rmtree(entry, ignore_errors=True)


def remove_work_folder(deployment, process):
    for folder in deployment.disk.outside.glob("*/work"):
        shutil.rmtree(folder, ignore_errors=True)


def fill_disk(deployment, process):
    """For longer than a lease, with something that takes whatever room comes free."""
    deployment.disk.fill()
    with suppress(psutil.NoSuchProcess):
        process.resume()
    for _ in range(12):
        time.sleep(_lease(deployment) / 10)
        deployment.disk.fill()
    deployment.disk.free()


def empty_redis(deployment, process):
    deployment.servers.redis.call("FLUSHALL")


def _restart(server):
    server.stop()
    time.sleep(1)
    server.start()


def restart_redis(deployment, process):
    _restart(deployment.servers.redis)


def restart_postgres(deployment, process):
    _restart(deployment.servers.postgres)


def restart_s3(deployment, process):
    _restart(deployment.servers.s3)


INTERRUPTING = (kill_job, kill_guard, kill_worker, freeze_worker)
ANYWHERE = (*INTERRUPTING, kill_api)
OF_DISKS = (clean_temporary_folder, remove_work_folder, fill_disk)
"""These need a deployment with a disk of its own."""
OF_SERVERS = (empty_redis, restart_redis, restart_postgres, restart_s3)
