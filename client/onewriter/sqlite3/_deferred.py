"""Keeps a deferred transaction serializable: it may start to write only if its reads still hold.

The reads ran on the local snapshot. Once the transaction holds the writer, a second local
connection sees the newest data. If anything was committed meanwhile, each read is run on both and
compared.
"""

import hashlib
import sqlite3
from collections.abc import Iterable
from typing import Any

from onewriter.sqlite3 import _targets, _values
from onewriter.sqlite3._counters import Counters
from onewriter.sqlite3._functions import Functions
from onewriter.sqlite3._kinds import Kind, Route
from onewriter.sqlite3._local import Local

_MAX_READS = 1000


class Deferred:
    def __init__(
        self, local: Local, target: _targets.Target, functions: Functions, counters: Counters
    ) -> None:
        self.has_read = False
        self.may_be_old = False  # a half-read cursor may have given the transaction its snapshot
        self._local = local
        self._target = target
        self._functions = functions
        self._counters = counters
        self._witness: sqlite3.Connection | None = None
        self._version = 0
        self._spoiled = False
        self._reads: list[tuple[str, _values.Row]] = []
        self._digest: bytes | None = None

    def before_read(self) -> None:
        if not self.has_read:
            self._version = self._data_version()
            self.has_read = True

    def note(self, kind: Kind, parameters: Any, columns: int) -> None:
        if self._digest is not None:  # its snapshot may have been given up since the earlier ones
            self._spoiled = True
        if len(self._reads) <= _MAX_READS:
            self._reads.append((_raw(kind, columns), _values.bind(kind, parameters)))

    def freeze(self) -> None:
        """Take what was read from the snapshot now, while there is one."""
        self._digest = self._digest or self._read_again(self._local.connection)

    def still_holds(self) -> bool:
        """Call while holding the writer, with nothing in the group that isn't committed."""
        if not self.has_read or (self._data_version() == self._version and not self.may_be_old):
            return True
        if self._spoiled:
            return False
        assert self._witness is not None
        self._counters.define_on(self._witness)
        self._functions.copy_to(self._witness)
        try:
            self.freeze()
            return len(self._reads) <= _MAX_READS and self._digest == self._read_again(
                self._witness
            )
        except sqlite3.Error:
            return False

    def reset(self) -> None:
        self.has_read = self.may_be_old = self._spoiled = False
        self._reads, self._digest = [], None

    def close(self) -> None:
        if self._witness is not None:
            self._witness.close()

    def _data_version(self) -> int:
        if self._witness is None:
            self._witness = sqlite3.Connection(
                self._target.read_only, uri=True, check_same_thread=False
            )
        return int(self._witness.execute("PRAGMA data_version").fetchone()[0])

    def _read_again(self, connection: sqlite3.Connection) -> bytes:
        digest = hashlib.blake2b()
        with self._local.unobserved(connection, bytes):
            for sql, values in self._reads:
                rows: Iterable[Any] = sqlite3.Cursor(connection).execute(sql, values)
                for row in rows:
                    digest.update(repr(row).encode())
                digest.update(b";")
        return digest.digest()


def _raw(kind: Kind, columns: int) -> str:
    """The same query, with no declared types for converters to act on."""
    if kind.route is not Route.READ or kind.verb == "EXPLAIN" or not columns:
        return kind.sql
    names = [f"c{number}" for number in range(columns)]
    query = kind.sql.removesuffix(";")
    return f"WITH _read({', '.join(names)}) AS ({query}\n) SELECT +{', +'.join(names)} FROM _read"
