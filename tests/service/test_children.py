"""One search on several workers, as the store sees it: who gets a slot, and what ends whom."""

import pytest

from secateur.store import children, demands, fleet, jobs, leases, retention, shared_files, tables
from secateur.store.leases import FencedError
from secateur.store.paging import PageWindow
from secateur_workers.slots import Slots
from tests.service.records import machine, put, submit
from tests.service.test_shares import allow, run_next

HERE = machine(cpu="Zen 5", versions={"secateur": "1"})


def worker(store, hardware=HERE):
    return Slots(store, tables.new_id("worker"), cpus=1, hardware=hardware)


def search(store, count=1, **fields):
    """A running job, with so many children queued."""
    submit(store, **fields)
    parent = worker(store).claim().job
    with store.write() as db:
        for _ in range(2):  # asking again adds none
            children.recruit(db, parent, count, demands.machine(HERE, on_gpus=False), HERE.cores)
    return parent


def test_a_child_goes_only_to_the_same_kind_of_machine(store):
    parent = search(store, 2)
    for change in ({"cpu": "Xeon"}, {"versions": {"secateur": "2"}}, {"cores": 1}):
        assert worker(store, HERE.model_copy(update=change)).claim() is None
    claims = [worker(store, HERE.model_copy(update={"cores": 8})).claim() for _ in range(3)]
    assert [claim and claim.job.parent for claim in claims] == [parent.id, parent.id, None]


def test_children_count_toward_the_projects_share_and_limit_and_show_in_no_list(store):
    allow(store, "p", max_running=2)
    parent = search(store, 2)
    child = worker(store).claim().job
    assert worker(store).claim() is None
    with store.write() as db:
        leases.renew(db, child, 30, 100)
        assert db.scalar(tables.usage.select().with_only_columns(tables.usage.c.seconds)) > 100
        assert [job.id for job in jobs.page(db, "p", PageWindow(9), None)[0]] == [parent.id]
        assert [(job.id, job.kind) for job in fleet.running(db)] == [(parent.id, "job")] * 2
        assert [(row.status, row.jobs) for row in fleet.census(db)] == [("running", 1)]


@pytest.mark.parametrize("how", ["cancelled", "queued again"])
def test_the_end_of_a_parents_attempt_ends_its_children_and_their_files(store, how):
    parent = search(store, 2, webhook="https://hooks.example/")
    child, blob = worker(store).claim().job, put(store)
    with store.write() as db:
        shared_files.add(db, parent.id, "statistics", blob, most_bytes=100)
        assert retention.stored_bytes(db)["caches"] == blob["size"]
        if how == "cancelled":
            jobs.cancel(db, "p", parent.id)
        else:
            leases.requeue(db, parent, "lapse", "its worker stopped answering")
        assert not children.of(db, parent.id)
        assert len(db.execute(tables.outbox.select()).all()) == (how == "cancelled")
        with pytest.raises(FencedError):
            leases.fence(db, child)
    store.collect()
    with store.read() as db:
        assert retention.stored_bytes(db)["caches"] == 0
    with pytest.raises(Exception, match="no longer in the file store"):
        list(store.blobs.read(blob["key"], 0, 1))


def test_a_child_makes_way_for_whatever_would_come_before_it(store):
    submit(store, project="greedy")
    run_next(store, worker(store), 1000)
    allow(store, "p", max_running=2)
    search(store, priority=5)
    claim = (slots := worker(store)).claim()
    submit(store, project="greedy"), submit(store, priority=3)
    assert not slots.is_outranked(claim, True)
    for fields in ({"priority": 4}, {"project": "new"}):
        rival = submit(store, **fields)
        assert slots.is_outranked(claim, False)
        with store.write() as db:
            jobs.cancel(db, fields.get("project", "p"), rival)
    with store.write() as db:
        leases.renew(db, claim.job, 30, 100)
    search(store, project="new")
    assert [slots.is_outranked(claim, by_children) for by_children in (False, True)] == [0, 1]


def test_the_shared_files_are_bounded_and_a_name_has_one(store):
    blobs = [put(store) for _ in range(4)]  # of seven bytes
    for age, (name, blob) in enumerate(zip("abbc", blobs, strict=True)):
        with store.write() as db:
            for _ in range(2):  # as after a commit whose answer was lost
                shared_files.add(db, "job", name, blob, most_bytes=14)
            db.execute(tables.shared_files.update().filter_by(name=name).values(created_at=age))
    with store.read() as db:
        assert [shared_files.find(db, "job", name) for name in "abc"] == [None, *blobs[2:]]
        assert set(db.scalars(tables.blob_gc.select())) == {blob["key"] for blob in blobs[:2]}
