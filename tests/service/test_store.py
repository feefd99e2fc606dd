"""Claims, leases, fencing and collection, on SQLite and on PostgreSQL."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, Table

from secateur.spec.errors import SecateurError
from secateur.spec.events import Point
from secateur.spec.service import Failure, JobRequest, ModelUpload
from secateur.store import (
    assets,
    blob_gc,
    jobs,
    journal,
    leases,
    projects,
    stored_requests,
    tables,
)
from secateur.store.backends import Store
from secateur.store.errors import (
    InUseError,
    KeyReusedError,
    NotFoundError,
    SettingsError,
    StoreError,
)
from secateur.store.leases import FencedError
from secateur.store.migrations import upgrade
from secateur.store.paging import PageWindow
from secateur_app.sweeper import Sweeper
from secateur_workers.slots import Slots
from tests.service.deployment import Deployment
from tests.service.records import add_model, announce, claim, machine, put, read, submit, wait_of

ADMISSION = jobs.Admission("p", max_queued=100)


def is_stored(store, blob):
    store.collect()
    try:
        return b"".join(store.blobs.read(blob["key"], 0, blob["size"])) == b"content"
    except NotFoundError:
        return False


def test_the_migrations_build_the_schema_that_the_code_uses(store):
    with store.read() as db:
        assert compare_metadata(MigrationContext.configure(db), tables.metadata) == []


def test_records_of_the_first_schema_can_be_searched_claimed_and_counted(store):
    job, model = tables.new_id("job"), tables.new_id("model")
    request = {"name": "Übung", "steps": [{"type": "analyze"}]}
    common = {"project": "p", "created_at": 0}
    counts = dict.fromkeys(("gpus", "attempt", "crashes", "lapses", "seconds", "resumed_from"), 0)
    rows = {
        "jobs": {"id": job, "kind": "job", "request": request, "queue": "cpu", "status": "queued"},
        "assets": {"id": model, "kind": "model", "name": "ÜBUNG.pt", "status": "ready"},
    }
    rows["jobs"] |= counts
    rows["assets"] |= {"options": {}, "details": {}, "files": {"a": {"size": 2**40}}}
    with store.write() as db:
        tables.metadata.drop_all(db)
        db.exec_driver_sql("DROP TABLE alembic_version")
        config = Config(attributes={"connection": db})
        config.set_main_option("script_location", "secateur.store:migrations")
        command.upgrade(config, "0001")
        for name, row in rows.items():
            db.execute(Table(name, MetaData(), autoload_with=db).insert().values(**row, **common))
    upgrade(store.database)
    with store.read() as db:
        assert [row.id for row in jobs.page(db, "p", PageWindow(9), None, "übu")[0]] == [job]
        assert [row.id for row in assets.page(db, "p", "model", PageWindow(9), "übu")[0]] == [model]
        assert [(row.name, row.stored) for row in projects.every(db)] == [("p", 2**40)]
    assert Slots(store, "worker", cpus=1, hardware=machine()).claim().job.id == job


def test_a_request_repeated_across_an_upgrade_makes_one_job(store):
    admission = jobs.Admission("p", max_queued=9, idempotency_key="once")
    request = JobRequest(model=add_model(store), steps=[{"type": "analyze"}])
    with store.write() as db:
        first = jobs.submit(db, admission, request)
        older = {field: value for field, value in first.request.items() if field != "metric"}
        db.execute(tables.jobs.update().values(request=older, fingerprint="of the older form"))
        assert jobs.submit(db, admission, request).id == first.id
        with pytest.raises(KeyReusedError):
            jobs.submit(db, admission, request.model_copy(update={"seed": 1}))


@pytest.mark.parametrize(
    ("options", "cuts"),
    [
        ({"decompose": True}, None),
        ({"decompose": False}, ("resolution", "blocks", "channels", "tokens")),
        ({"decompose": False, "cuts": ["ranks", "blocks"]}, ("blocks",)),
    ],
)
def test_a_stored_search_keeps_the_meaning_of_an_option_that_is_gone(options, cuts):
    stored = {"steps": [{"type": "compress", "max_drop": 0.01, **options}]}
    assert stored_requests.load(stored).steps[0].cuts == cuts


def test_a_search_is_kept_for_a_job_that_goes_on_with_it(store):
    made, step = add_model(store), {"type": "compress", "budget": {"macs": 0.5}}
    with store.write() as db:
        assets.add(db, "p", "dataset", data := tables.new_id("dataset"), {})
    search = submit(store, step=step, dataset=data)
    with store.write() as db:
        jobs.end(db, jobs.get(db, "p", search), "succeeded", "", result={"model": made})
    step["continue_from"] = search
    more = submit(store, step=step, dataset=data)
    with pytest.raises(InUseError, match=more), store.write() as db:
        jobs.delete(db, "p", search)
    with pytest.raises(InUseError, match=more), store.write() as db:
        assets.delete(db, "p", "model", made)
    with pytest.raises(NotFoundError, match="continue_from"), store.write() as db:
        assets.add(db, "other", "model", model := tables.new_id("model"), {})
        assets.add(db, "other", "dataset", data := tables.new_id("dataset"), {})
        request = JobRequest(model=model, dataset=data, steps=[step])
        jobs.submit(db, jobs.Admission("other", max_queued=1), request)
    with store.write() as db:
        jobs.cancel(db, "p", more)
        jobs.delete(db, "p", search)


def test_several_processes_may_migrate_at_once(tmp_path, backing):
    with Deployment(tmp_path, backing) as deployment, ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: deployment.command("keys", "create"), range(3)))
    assert [run.returncode for run in runs] == [0] * 3, [run.stderr for run in runs]


def test_a_newer_schema_is_refused(store):
    with store.write() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SettingsError, match="newer Secateur"):
        Store(store.settings)


def test_a_transaction_that_fails_leaves_nothing(store):
    with pytest.raises(NotFoundError):
        submit(store, model=tables.new_id("model"))  # found out after the job's row is written
    with store.read() as db:
        assert jobs.page(db, "p", PageWindow(1), None) == ([], False)


def test_each_job_is_claimed_once_and_in_order(store):
    submitted = [submit(store) for _ in range(24)]

    def drain(worker):
        slots = Slots(store, f"worker{worker}", cpus=24, hardware=machine())
        return [claimed.job.id for claimed in iter(slots.claim, None)]

    with ThreadPoolExecutor(6) as pool:
        shares = list(pool.map(drain, range(6)))
    assert sorted(job for share in shares for job in share) == submitted
    assert all(share == sorted(share) for share in shares)


def test_an_attempt_that_was_presumed_dead_can_write_nothing(store):
    job = submit(store)
    first = claim(store, job, seconds=-1)
    Sweeper(store).requeue_expired()
    with pytest.raises(FencedError), store.write() as db:
        leases.fence(db, first)
    second = claim(store, job)
    with pytest.raises(FencedError), store.write() as db:
        leases.renew(db, first, 30, 0)
    with store.write() as db:
        leases.renew(db, second, 30, 0)
        jobs.cancel(db, "p", job)
    with pytest.raises(FencedError), store.write() as db:
        leases.fence(db, second)


def test_the_sweeper_waits_a_lease_after_a_gap_of_its_own(store, monkeypatch):
    sweeper, job, start = Sweeper(store), submit(store), time.time()
    claim(store, job, seconds=-1)
    statuses = []
    for seconds in (1000, 1014, 1028, 1031):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: start + seconds)
        sweeper.requeue_expired()
        statuses.append(read(store, job).status)
    assert statuses == ["running"] * 3 + ["queued"]


def test_wake_ups_are_sent_again_but_do_not_pile_up(store):
    submit(store)
    for _ in range(3):
        Sweeper(store).wake_workers()
    assert [store.broker.depth(queue) for queue in ("auto", "cpu")] == [1, 0]


def test_only_a_job_that_gets_nowhere_is_failed_for_lost_workers(store):
    job = submit(store)
    for attempt in range(1, 20):
        claimed = claim(store, job, seconds=-1)
        if claimed is None:
            break
        if attempt <= 7:
            blob = put(store)
            with store.write() as db:
                leases.set_snapshot(db, leases.fence(db, claimed), blob, attempt, 0)
        Sweeper(store).requeue_expired()
    ended = read(store, job)
    assert (ended.attempt, ended.resumed_from, ended.error["code"]) == (11, 7, "worker_lost")
    assert not is_stored(store, blob)


def test_a_new_attempt_drops_the_points_after_its_snapshot(store):
    job, blob = submit(store), put(store)
    claimed = claim(store, job)
    with store.write() as db:
        journal.write_points(
            db, job, 0, [Point(0, n, {"loss": float("nan")}) for n in (10, 20, 30)]
        )
        leases.set_snapshot(db, claimed, blob, iterations=25, points=2)
        leases.requeue(db, leases.fence(db, claimed), "blameless", "a test")
    claim(store, job)
    with store.read() as db:
        kept, _ = journal.read_points(db, job, PageWindow(10))
    assert [(p.iteration, p.values) for p in kept] == [(10, {"loss": None}), (20, {"loss": None})]


def test_a_job_waits_for_its_upload_and_shares_its_fate(store):
    with store.write() as db:
        upload = jobs.submit_check(db, ADMISSION, "model", {}, ModelUpload()).id
    waiting, free = submit(store, upload), submit(store)
    slots = Slots(store, "worker", cpus=2, hardware=machine())
    check, other = iter(slots.claim, None)
    assert (check.job.id, other.job.id) == (upload, free)
    with pytest.raises(InUseError), store.write() as db:
        assets.delete(db, "p", "model", upload)
    with store.write() as db:
        jobs.fail(db, check.job, Failure(code="invalid_model", detail="it is empty"))
    assert read(store, waiting).error["detail"] == f"{upload} is invalid: it is empty"


def test_each_gpu_is_one_slot(store):
    slots = Slots(store, "worker", cpus=1, hardware=machine("GPU-a", "GPU-b"))
    too_wide = submit(store, device="cuda", devices=3)
    one, both, last = submit(store), submit(store, devices=2), submit(store, device="cuda")
    on_cpu = submit(store, device="cpu")
    first, second = iter(slots.claim, None)  # `last` does not overtake `both`
    assert [(c.job.id, c.gpus) for c in (first, second)] == [(one, ["GPU-a"]), (on_cpu, [])]
    slots.release(first)
    wide = slots.claim()
    assert (wide.job.id, sorted(wide.gpus), slots.claim()) == (both, ["GPU-a", "GPU-b"], None)
    slots.release(wide)
    assert (slots.claim().job.id, read(store, too_wide).status) == (last, "queued")


def test_auto_goes_to_a_gpu_while_a_worker_has_one(store):
    job, slots = submit(store), Slots(store, "cpu", cpus=1, hardware=machine())
    announce(store, "gpu", machine("GPU-a"))
    assert (wait_of(store, job), slots.claim()) == ("a GPU to come free", None)
    announce(store, "gpu", machine("GPU-a"), trouble="its disk is full")
    assert wait_of(store, job) == "a healthy worker; one is online, but its disk is full"
    assert slots.claim().job.id == job


@pytest.mark.parametrize(
    ("job", "has", "words"),
    [
        ({"devices": 64}, {"cores": 64}, "64 cores"),
        ({"devices": 3, "device": "cpu"}, {"cores": 3}, "3 cores"),
        ({"target": {"threads": 8}}, {"cores": 8}, "8 cores"),
        ({"target": {"runtime": "openvino"}}, {"runtimes": {"openvino": ["cpu"]}}, "openvino"),
        ({"step": {"type": "profile", "metric": "energy"}}, {"meters": ["rapl"]}, "energy meter"),
    ],
)
def test_a_job_goes_only_to_a_worker_that_can_run_it(store, job, has, words):
    job = {"step": {"type": "profile"}, **job}
    queued, ordinary = submit(store, **job), submit(store)  # with no worker online, any is accepted
    announce(store, "lacking", machine("GPU-a"))
    assert words in wait_of(store, queued)
    with pytest.raises(SecateurError, match=f"no worker has .*{words}"):
        submit(store, **job)
    lacking = Slots(store, "lacking", cpus=2, hardware=machine("GPU-a"))
    assert [claimed.job.id for claimed in iter(lacking.claim, None)] == [ordinary]
    announce(store, "able", machine(**has))
    assert wait_of(store, queued).endswith("to come free")
    assert Slots(store, "able", cpus=1, hardware=machine(**has)).claim().job.id == queued


def test_a_gpu_target_needs_its_runtime_on_the_gpu(store):
    job = submit(store, step={"type": "profile"}, target={"device": "cuda"})
    assert Slots(store, "w", cpus=1, hardware=machine("GPU-a")).claim() is None
    able = machine("GPU-a", runtimes={"onnxruntime": ["cpu", "cuda"]})
    assert Slots(store, "w", cpus=1, hardware=able).claim().job.id == job


def test_only_a_job_that_overfills_a_disk_three_times_fails_for_it(store):
    job = submit(store)
    for setback in ["blameless"] * 9 + ["overflow"] * 3:
        claimed = claim(store, job)
        with store.write() as db:
            leases.requeue(db, claimed, setback, "the disk is full")
    assert read(store, job).error["code"] == "storage_full"


@pytest.mark.parametrize("grace", [0, 3600])
def test_a_replaced_file_outlasts_a_backup_but_not_its_record(store, grace):
    blob, model = put(store), tables.new_id("model")
    with store.write() as db:
        assets.add(db, "p", "model", model, {"upload": blob})
        assets.replace_files(db, model, {}, grace)
    assert is_stored(store, blob) == bool(grace)
    with store.write() as db:
        assets.delete(db, "p", "model", model)
    assert not is_stored(store, blob)


def test_only_blobs_that_nothing_kept_are_collected(store):
    kept, abandoned = put(store), put(store)
    with store.write() as db:
        blob_gc.keep(db, [kept])
    assert is_stored(store, abandoned)  # it may yet be kept
    with store.write() as db:
        db.execute(tables.blob_gc.update().values(due=0))
    with pytest.raises(StoreError), store.write() as db:
        blob_gc.keep(db, [abandoned])
    store.give_up([kept])
    assert (is_stored(store, kept), is_stored(store, abandoned)) == (True, False)
