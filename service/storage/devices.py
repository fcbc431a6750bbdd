"""The devices that schedulers offer, and who holds them."""

from datetime import UTC, datetime

from sqlalchemy import Connection, select

from evoprune.service.records import DeviceRecord
from evoprune.service.storage.sql import Now
from evoprune.service.storage.tables import grants, jobs, schedulers


def list_devices(connection: Connection, owner: str | None = None) -> list[DeviceRecord]:
    """Each device once. A job is named only to its owner."""
    query = select(grants.c.device_id, grants.c.job_id, jobs.c.owner)
    query = query.outerjoin(jobs, (jobs.c.id == grants.c.job_id) & (jobs.c.kind != "check"))
    held, devices = {row.device_id: row for row in connection.execute(query)}, {}
    for row in connection.execute(select(schedulers).where(schedulers.c.lease_ends > Now()).order_by("heartbeat")):
        for device_id, device in row.devices.items():
            grant, heartbeat = held.get(device_id), datetime.fromtimestamp(row.heartbeat, UTC)
            devices[device_id] = DeviceRecord(
                id=device_id,
                host=row.host,
                device=device,
                status="busy" if grant else "free",
                job_id=grant.job_id if grant and grant.owner == owner else None,
                scheduler_id=row.id,
                heartbeat_at=heartbeat,
            )
    return [devices[device_id] for device_id in sorted(devices)]


def largest_offer(connection: Connection) -> int:
    """The most devices that one live scheduler has, and so that one job can get."""
    offers = connection.scalars(select(schedulers.c.devices).where(schedulers.c.lease_ends > Now()))
    return max(map(len, offers), default=0)
