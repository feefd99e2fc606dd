"""Fair shares between projects, priorities within one, and the operator's limits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from secateur.spec.service import DatasetUpload
from secateur.store import assets, jobs, leases, projects, retention, tables, waits
from secateur.store.errors import QuotaError
from secateur_workers.slots import Slots
from tests.service.records import announce, machine, put, submit, wait_of


def allow(store, project, **limits):
    with store.write() as db:
        projects.ensure(db, project)
        projects.update(db, project, **limits)


def run_next(store, slots, seconds=60):
    """Claim a job, and end it as if it had taken so long."""
    claim = slots.claim()
    with store.write() as db:
        leases.renew(db, claim.job, 30, seconds)
        jobs.end(db, claim.job, "succeeded", "")
    slots.release(claim)
    return claim.job


@pytest.fixture
def slots(store):
    return Slots(store, "worker", cpus=1, hardware=machine())


def test_a_projects_only_job_takes_the_next_slot_behind_a_flood(store, slots):
    flood = [submit(store, project="flood", priority=10) for _ in range(5)]
    assert run_next(store, slots, seconds=0).id == flood[0]
    only = submit(store, priority=-10)
    assert [run_next(store, slots).id for _ in range(3)] == [only, *flood[1:3]]


def test_time_is_shared_by_weight_whatever_the_jobs_lengths(store, slots):
    seconds = {"short": 10, "long": 40, "heavy": 10}
    allow(store, "heavy", weight=2)
    for project, count in (("short", 12), ("long", 4), ("heavy", 20)):
        for _ in range(count):
            submit(store, project=project)
    used = dict.fromkeys(seconds, 0)
    for _ in range(26):
        claim = slots.claim()
        used[claim.job.project] += (took := seconds[claim.job.project])
        with store.write() as db:
            leases.renew(db, claim.job, 30, took - 1)  # the claim is charged a second
        slots.release(claim)
    assert used == {"short": 80, "long": 80, "heavy": 160}


def test_old_use_is_forgotten(store, slots):
    for project, seconds in (("yesterday", 3000), ("today", 300)):
        submit(store, project=project)
        run_next(store, slots, seconds)
    with store.write() as db:
        older = tables.usage.update().values(as_of=tables.usage.c.as_of - 24 * 3600)
        db.execute(older.filter_by(project="yesterday"))
    submit(store, project="today"), submit(store, project="yesterday")
    assert run_next(store, slots).project == "yesterday"


def test_ahead_foretells_the_order_of_jobs_that_take_equally_long(store, slots):
    for project, seconds in (("a", 20), ("b", 10), ("c", 0)):
        submit(store, project=project)
        run_next(store, slots, seconds)
    asked = [
        ("a", 0, "auto"),
        ("a", 0, "cpu"),
        ("a", 5, "cpu"),
        ("a", -1, "auto"),
        ("a", 5, "auto"),
    ]
    asked += [("b", 0, "auto"), ("b", 1, "auto"), ("c", 0, "auto")]
    ids = [submit(store, project=p, priority=priority, device=d) for p, priority, d in asked]
    with store.read() as db:
        foretold = waits.of(db, jobs.of_any_project(db, ids))
        alone = [waits.of(db, jobs.of_any_project(db, [job]))[job] for job in ids]
    order = [run_next(store, slots, 100).id for _ in ids]
    assert [ids.index(job) for job in order] == [7, 6, 2, 5, 4, 0, 1, 3]
    assert [foretold[job].ahead for job in order] == list(range(len(ids)))
    assert alone == [foretold[job] for job in ids]


def test_no_number_of_workers_passes_a_limit_on_running_jobs(store):
    allow(store, "p", max_running=2)
    announce(store, "worker", machine())
    queued = [submit(store) for _ in range(6)]
    workers = [Slots(store, f"worker{n}", cpus=6, hardware=machine()) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        claims = [
            c for some in pool.map(lambda w: list(iter(w.claim, None)), workers) for c in some
        ]
    assert sorted(claim.job.id for claim in claims) == queued[:2]
    assert "its limit of 2" in wait_of(store, queued[2])
    other = submit(store, project="other")
    assert workers[0].claim().job.id == other
    with store.write() as db:
        jobs.cancel(db, "p", queued[0])
    assert workers[0].claim().job.id == queued[2]


def test_a_slot_is_wanted_only_by_a_project_that_has_none_and_has_used_less(store, slots):
    submit(store, project="greedy")
    run_next(store, slots, 1000)
    submit(store), submit(store)
    long = slots.claim()
    with store.write() as db:
        leases.renew(db, long.job, 30, 100)
    submit(store, project="greedy")
    assert not slots.is_wanted(long)
    submit(store, project="new", device="cuda")  # which this slot could not run
    assert not slots.is_wanted(long)
    submit(store, project="new"), submit(store, project="new")
    assert slots.is_wanted(long)
    assert Slots(store, "elsewhere", cpus=1, hardware=machine()).claim().job.project == "new"
    assert not slots.is_wanted(long)


def test_a_job_that_llama_cpp_would_score_goes_to_a_worker_that_has_it(store, slots):
    def job():
        return submit(
            store, step={"type": "evaluate"}, dataset=data, target={"runtime": "llama.cpp"}
        )

    with store.write() as db:
        assets.add(db, "p", "dataset", data := tables.new_id("dataset"), {})
    announce(store, "worker", machine())
    assert job() == run_next(store, slots).id  # with no such worker, it is simulated
    announce(store, "able", able := machine(runtimes={"llama.cpp": ["cpu"]}))
    waiting = job()
    assert slots.claim() is None
    assert Slots(store, "able", cpus=1, hardware=able).claim().job.id == waiting


def test_a_project_stores_no_more_than_its_limit(store):
    def upload(project="p"):
        files = {"data": put(store)}  # of seven bytes
        with store.write() as db:
            admission = jobs.Admission(project, max_queued=9)
            return jobs.submit_check(db, admission, "dataset", files, DatasetUpload()).id

    allow(store, "p", max_stored=14)
    first, _, _ = upload(), upload(), upload("other")
    with pytest.raises(QuotaError, match="may store 14 bytes; it has 14, and this would add 7"):
        upload()
    fetched = {"one": put(store), "two": put(store)}  # as by a check that downloads
    with pytest.raises(QuotaError, match="this would add 7"), store.write() as db:
        assets.replace_files(db, first, fetched, grace=0)
    allow(store, "p", max_stored=13)
    with pytest.raises(QuotaError):
        submit(store)
    with store.write() as db:
        assets.delete(db, "p", "dataset", first)
    submit(store)


def test_only_old_checkpoints_that_nothing_needs_expire(store):
    ended, unfinished = submit(store), submit(store)
    made = {name: tables.new_id("model") for name in ("old", "new", "cited", "of a job", "result")}
    blobs = [put(store) for _ in made]
    with store.write() as db:
        jobs.cancel(db, "p", ended)
        for (name, model), blob in zip(made.items(), blobs, strict=True):
            job = {"result": None, "of a job": unfinished}.get(name, ended)
            age = {} if name == "new" else {"created_at": 0}
            assets.add(db, "p", "model", model, {"f": blob}, checkpoint_of=job, lineage={}, **age)
    submit(store, model=made["cited"])
    with store.write() as db:
        assert retention.expire_checkpoints(db, seconds=3600) == 1
        left = set(db.scalars(tables.assets.select()))
        sizes = retention.stored_bytes(db)
    assert [name for name, model in made.items() if model not in left] == ["old"]
    assert (sizes["checkpoints"], sizes["results"], sizes["uploads"]) == (21, 7, 0)
