"""`connect`, and `install`, which puts it in the standard module's place for a directory."""

import os
import sqlite3
import sqlite3.dbapi2
from collections.abc import Iterable
from typing import Any, cast

from onewriter.sqlite3 import _targets
from onewriter.sqlite3._connection import Connection
from onewriter.sqlite3._cursor import mixed


def connect(database: Any, *arguments: Any, **keywords: Any) -> Connection:
    """As `sqlite3.connect`. A file's writes go through its broker, which is started if need be."""
    return cast(Connection, _connect(_targets.everywhere, database, arguments, keywords))


def install(*directories: str | os.PathLike[str]) -> None:
    """Make `sqlite3.connect` brokered, in this process, for the files under these directories.

    Call it before any module does `from sqlite3 import connect`.
    """
    cover(os.path.realpath(os.fsdecode(each)) for each in directories)
    sqlite3.connect = sqlite3.dbapi2.connect = connect_installed


def cover(real_paths: Iterable[str]) -> None:
    _targets.installed = _targets.installed.union(real_paths)


def connect_installed(database: Any, *arguments: Any, **keywords: Any) -> Any:
    return _connect(_targets.is_installed, database, arguments, keywords)


def _connect(
    scope: _targets.Scope, database: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    given = _targets.by_name(arguments, keywords)
    factory = given.get("factory", sqlite3.Connection)
    target = _targets.parse(database, given, scope)
    if factory is sqlite3.Connection:
        factory = Connection
    elif target is None and not (isinstance(factory, type) and issubclass(factory, Connection)):
        return factory(database, *arguments, **keywords)
    if not (isinstance(factory, type) and issubclass(factory, sqlite3.Connection)):
        return _adopt(factory(database, *arguments, **keywords), target)
    kind = mixed(factory, Connection)
    connection = kind.__new__(kind, database, *arguments, **keywords)
    connection._onewriter_scope, connection._onewriter_target = scope, target
    if factory is Connection and target:  # no subclass can change the arguments on their way
        connection._onewriter_open(target, given)
    else:
        connection.__init__(database, *arguments, **keywords)
    return connection


def _adopt(connection: Any, target: _targets.Target | None) -> Any:
    """What a factory function made. It must not be left able to write directly."""
    if isinstance(connection, Connection) or not isinstance(connection, sqlite3.Connection):
        return connection
    if type(connection) is sqlite3.Connection:
        connection.close()
        raise sqlite3.NotSupportedError(
            "this factory makes a plain sqlite3.Connection, which would write behind the broker's"
            " back; pass a subclass as the factory"
        )
    connection.__class__ = mixed(type(connection), Connection)
    vars(connection)["_onewriter_target"] = target
    return connection
