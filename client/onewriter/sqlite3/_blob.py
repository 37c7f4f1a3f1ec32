"""`blobopen` through the broker: a real blob on a copy in memory, whose changes are passed on."""

import operator
import sqlite3
from typing import Any, NoReturn

from onewriter import _sql, _wire
from onewriter.sqlite3._engine import Engine
from onewriter.sqlite3._link import NOTHING


class Blob:
    def __init__(
        self, connection: Any, engine: Engine, place: tuple[str, str, int], readonly: bool
    ) -> None:
        self._connection, self._engine, self._place = connection, engine, place
        if not readonly:
            self._send(0, b"")  # for SQLite's reasons to refuse it
        table, column, rowid = place
        sql = f"SELECT CAST(t.{_sql.quoted(column)} AS BLOB) FROM {_sql.quoted(table)} AS t"
        outcome = engine.send(_wire.pack([(f"{sql} WHERE rowid = ?", [(rowid,)], None)]), {})
        if outcome.error or not outcome.rows:
            raise outcome.error or sqlite3.OperationalError(f"no such rowid: {rowid}")
        self._changes = engine.counters.total
        self._copy: Any = sqlite3.Connection(":memory:", check_same_thread=False)
        self._copy.execute("CREATE TABLE copy AS SELECT ? AS value", outcome.rows[0])
        self._blob = self._copy.blobopen("copy", "value", 1, readonly=readonly)

    def close(self) -> None:
        self._connection.cursor()
        self._blob.close()

    def __del__(self) -> None:
        if hasattr(self, "_copy"):
            self._copy.close()

    def __enter__(self) -> "Blob":
        self._open().__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._open().__exit__(*exception)

    def __len__(self) -> int:
        return len(self._open())

    def tell(self) -> int:
        return int(self._open().tell())

    def seek(self, offset: int, origin: int = 0, /) -> None:
        self._open().seek(offset, origin)

    def read(self, length: int = -1, /) -> bytes:
        return bytes(self._current().read(length))

    def __getitem__(self, key: Any) -> Any:
        return self._current()[key]

    def __delitem__(self, key: Any) -> None:
        del self._open()[key]

    def __iter__(self) -> NoReturn:
        raise TypeError("'Blob' object is not iterable")

    def write(self, data: Any, /) -> None:
        start = self._current().tell()
        self._blob.write(data)
        self._send(start, bytes(data))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._current()[key] = value
        places = range(len(self._blob))
        if touched := places[key] if isinstance(key, slice) else [places[operator.index(key)]]:
            start, last = sorted((touched[0], touched[-1]))
            self._send(start, bytes(self._blob[start : last + 1]))

    def _open(self) -> Any:
        self._connection.cursor()  # for its errors: a closed connection, or another thread
        return self._blob

    def _current(self) -> Any:
        """SQLite ends a blob whose row changes. Which row a statement changed isn't known here."""
        if self._open() is not None and self._engine.counters.total != self._changes:
            fresh = Blob(self._connection, self._engine, self._place, readonly=True)
            if fresh._blob[:] != self._blob[:]:
                raise sqlite3.OperationalError("query aborted")
            self._changes = self._engine.counters.total
        return self._blob

    def _send(self, offset: int, data: bytes) -> None:
        with self._engine.lock:
            if error := self._engine.send(NOTHING, {"blob": (*self._place, offset, data)}).error:
                raise error
