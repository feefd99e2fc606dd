"""The logs of a job's searches, as they stand while it runs."""

from typing import Any

from sqlalchemy import Connection, select

from secateur.spec.trials import TrialLog
from secateur.store.database import upsert
from secateur.store.tables import searches


def save(db: Connection, job_id: str, step: int, log: TrialLog) -> None:
    """In place of the step's earlier log, so that a resumed search repeats no trial."""
    new = upsert(db, searches).values(job_id=job_id, step=step, log=log)
    changes = {"log": new.excluded.log}
    db.execute(new.on_conflict_do_update(index_elements=["job_id", "step"], set_=changes))


def logs(db: Connection, job_id: str) -> dict[int, dict[str, Any]]:
    """Each `TrialLog` as plain data, by its step's place in the job."""
    query = select(searches.c.step, searches.c.log).filter_by(job_id=job_id)
    return {row.step: row.log for row in db.execute(query.order_by(searches.c.step))}
