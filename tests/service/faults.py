"""The faults that the service must come through. Each is given the process of a running job."""

import os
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
    deployment.start_worker()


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
OF_SERVERS = (empty_redis, restart_redis, restart_postgres, restart_s3)
