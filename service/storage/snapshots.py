"""A job's snapshot as the server keeps it: its state in a row, and its files in the store."""

import json
from dataclasses import asdict, dataclass

from sqlalchemy import Connection, delete, insert, select

from evoprune.service.settings import Settings
from evoprune.service.storage.orphans import note_orphan
from evoprune.service.storage.owners import set_job_bytes
from evoprune.service.storage.store import Stored
from evoprune.service.storage.tables import snapshots


@dataclass(frozen=True)
class Snapshot:
    advances: int  # It grows whenever the job gets further.
    state: str  # snapshot.json
    files: dict[str, Stored]

    @property
    def seconds(self) -> float:
        """How long the job had run, over all its attempts."""
        state = json.loads(self.state)
        return float(state["job"]["seconds"] if state["format"] == 1 else state["seconds"])

    @property
    def depends_on_devices(self) -> bool:
        """Whether several devices may train one model, whose weights then depend on their number."""
        return json.loads(self.state).get("plan", {}).get("most_trainers", 1) > 1


def snapshot_prefix(job_id: str) -> str:
    return f"jobs/{job_id}/snapshot"


def read_snapshot(connection: Connection, job_id: str) -> Snapshot | None:
    row = connection.execute(select(snapshots).filter_by(job_id=job_id)).first()
    return Snapshot(row.advances, row.state, {k: Stored(**v) for k, v in row.files.items()}) if row else None


def write_snapshot(connection: Connection, job_id: str, snapshot: Snapshot) -> None:
    connection.execute(delete(snapshots).filter_by(job_id=job_id))
    connection.execute(insert(snapshots).values(job_id=job_id, **asdict(snapshot)))
    set_job_bytes(connection, job_id, sum(each.size_bytes for each in snapshot.files.values()))


def drop_snapshot(connection: Connection, job_id: str, settings: Settings) -> None:
    """Its files are removed now, and once more when an attempt that was cut off can no longer be writing."""
    connection.execute(delete(snapshots).filter_by(job_id=job_id))
    set_job_bytes(connection, job_id, 0)
    for seconds in (0, settings.orphan_seconds):
        note_orphan(connection, snapshot_prefix(job_id), seconds)
