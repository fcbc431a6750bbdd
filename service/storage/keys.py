"""API keys. Only their hashes are kept. They are random and long, so a fast hash is enough."""

import hashlib
import secrets

from sqlalchemy import Engine, func, insert, select, update

from evoprune.pruning.spec.errors import SpecError
from evoprune.service.records import KeyRecord
from evoprune.service.storage.rows import new_id
from evoprune.service.storage.sql import Now
from evoprune.service.storage.tables import keys, tickets

_TICKET_SECONDS = 60


def _hashed(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Keys:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._required = engine, False

    def create(self, owner: str) -> tuple[KeyRecord, str]:
        """Also the key itself, which cannot be had again."""
        if not owner.strip() or len(owner) > 255 or not owner.isprintable():
            raise SpecError("owner: give a name of 1 to 255 printable characters.")
        secret = f"evp_{secrets.token_hex(24)}"
        statement = insert(keys).values(id=new_id("key"), owner=owner.strip(), sha256=_hashed(secret)).returning(keys)
        with self._engine.begin() as connection:
            return KeyRecord.model_validate(connection.execute(statement).one()), secret

    def all(self) -> list[KeyRecord]:
        with self._engine.connect() as connection:
            rows = connection.execute(select(keys).order_by(keys.c.created_at, keys.c.id))
            return [KeyRecord.model_validate(row) for row in rows]

    def revoke(self, id_or_key: str) -> KeyRecord:
        named = (keys.c.id == id_or_key) | (keys.c.sha256 == _hashed(id_or_key))
        statement = update(keys).where(named).values(revoked_at=func.coalesce(keys.c.revoked_at, func.now()))
        with self._engine.begin() as connection:
            if (row := connection.execute(statement.returning(keys)).first()) is None:
                raise SpecError("There is no such key. `evoprune keys list` shows their ids.")
        return KeyRecord.model_validate(row)

    def required(self) -> bool:
        """From the first key on, for good: revoking the last one must not open the server."""
        if not self._required:
            with self._engine.connect() as connection:
                self._required = connection.scalar(select(keys.c.id).limit(1)) is not None
        return self._required

    def create_ticket(self, owner: str, path: str) -> str:
        """It stands in for the owner's key, for that one address and for a minute."""
        secret = secrets.token_urlsafe(24)
        values = {"sha256": _hashed(secret), "owner": owner, "path": path}
        with self._engine.begin() as connection:
            connection.execute(insert(tickets).values(**values, lease_ends=Now() + _TICKET_SECONDS))
        return secret

    def owner_of_ticket(self, secret: str, path: str) -> str | None:
        query = select(tickets).filter_by(sha256=_hashed(secret)).where(tickets.c.lease_ends > Now())
        with self._engine.connect() as connection:
            row = connection.execute(query).first()
        return row.owner if row and row.path == path else None

    def owner_of(self, secret: str) -> str | None:
        query = select(keys.c.owner).where(keys.c.sha256 == _hashed(secret), keys.c.revoked_at.is_(None))
        with self._engine.connect() as connection:
            return connection.scalar(query)
