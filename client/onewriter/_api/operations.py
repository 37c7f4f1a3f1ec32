"""Each operation, written once: a generator that yields the requests it waits for.

A driver sends each one, resumes the generator once it has succeeded, and throws its error into the
generator otherwise. A driver that is interrupted abandons the request and its whole transaction.
"""

import hashlib
import sqlite3
from contextlib import suppress
from typing import Any

from onewriter._api import bodies
from onewriter._api.bodies import Work
from onewriter._api.statements import Result
from onewriter._protocol import wire
from onewriter._protocol.errors import LimitExceeded, Unavailable
from onewriter._protocol.request import Request
from onewriter._remote.writer import Operation, Results

_MOST_TRIES = 20


def write_request(work: Work, flags: int, key: str | None) -> Request:
    """What starts `work` outside a transaction: all of it, unless it has several parts."""
    options = options_of(work.parts, key, work.layout) if key is not None or work.layout else None
    if work.foreign_keys is not None:
        flags = flags & ~wire.FOREIGN_KEYS | (wire.FOREIGN_KEYS if work.foreign_keys else 0)
    if len(work.parts) > 1:
        return Request(wire.BEGIN, flags, 0, b"", options)
    return Request(wire.WRITE, flags | work.flags, 0, work.parts[0], options)


def options_of(parts: list[Any], key: str | None, layout: tuple[str, ...]) -> wire.Options | None:
    options: dict[str, Any] = {"layout": layout} if layout else {}
    if key is not None:
        if not isinstance(key, str):
            raise TypeError(f"key must be a str, not {type(key).__name__}")
        if not 0 < len(key.encode()) <= wire.MAX_KEY:
            raise ValueError(f"key must have between 1 and {wire.MAX_KEY} bytes")
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part if type(part) is bytes else wire.pack(part))
        options.update(key=key, digest=digest.digest())
    return options or None


def write(work: Work, flags: int, key: str | None) -> Operation[Results]:
    """All of the work is at hand, so it starts over if its broker goes away between two parts."""
    first, tries = write_request(work, flags, key), 1
    while True:
        try:
            yield first
            if first.op == wire.WRITE or first.results:  # a BEGIN has results if its key was known
                return first.results
            return (yield from _write_in_parts(work, first.number, key is not None))
        except LimitExceeded as error:
            _cut_smaller(work, error)
        except Unavailable:
            if first.error or (tries := tries + 1) > _MOST_TRIES:
                raise
        options, first = first.options, write_request(work, flags, None)
        first.options = options  # a key's digest is of the parts as they first were


def write_within(work: Work, transaction: int, flags: int, depth: int) -> Operation[Results]:
    """Run `work` atomically in an open transaction that has `depth` savepoints."""
    if work.layout or work.foreign_keys not in (None, bool(flags & wire.FOREIGN_KEYS)):
        raise sqlite3.NotSupportedError(
            "the script starts with a PRAGMA that can't change inside a transaction;"
            " run it with the connection's script()"
        )
    while True:
        try:
            return (yield from _write_within_once(work, transaction, depth + 1))
        except LimitExceeded as error:
            _cut_smaller(work, error)


def savepoint_request(op: int, transaction: int, depth: int) -> Request:
    """Savepoints go by depth, so one that Ctrl-C left open can't be mistaken for another."""
    return Request(op, 0, transaction, b"", {"depth": depth} if depth else None)


def undo(op: int, transaction: int, depth: int = 0) -> Operation[None]:
    """Roll back without hiding the error that called for it.

    This fails only if the whole transaction is gone, and then its COMMIT fails as well.
    """
    with suppress(sqlite3.Error):
        yield savepoint_request(op, transaction, depth)


def merged(results: Results) -> Result:
    """One result for one statement that was sent in parts."""
    if len(results) == 1:
        return Result(*results[0][:4])
    rowids = [result[1] for result in results if result[1] is not None]
    return Result(
        sum(result[0] for result in results),
        rowids[-1] if rowids else None,
        results[-1][2],
        [row for result in results for row in result[3]],
    )


def each(results: Results) -> list[Result]:
    return [Result(result[0], result[1], result[2], result[3]) for result in results]


def script_results(results: Results) -> tuple[list[Result], Result]:
    """The results of a script's statements that return rows, and the sum of all its changes."""
    tables = [Result(*result[:4]) for result in results if result[2]]
    return tables, merged(tuple(result for result in results if not result[2]))


def _write_in_parts(work: Work, transaction: int, keyed: bool) -> Operation[Results]:
    try:
        results = yield from _parts(work, transaction)
        options = {"result": wire.pack((wire.OK, results))} if keyed else None
        yield Request(wire.COMMIT, 0, transaction, b"", options)
    except sqlite3.Error:
        yield from undo(wire.ROLLBACK, transaction)
        raise
    return results


def _write_within_once(work: Work, transaction: int, depth: int) -> Operation[Results]:
    if len(work.parts) == 1:
        return (yield from _parts(work, transaction))
    yield savepoint_request(wire.SAVEPOINT, transaction, depth)
    try:
        results = yield from _parts(work, transaction)
    except sqlite3.Error:
        yield from undo(wire.ROLLBACK_TO, transaction, depth)
        raise
    yield savepoint_request(wire.RELEASE, transaction, depth)
    return results


def _cut_smaller(work: Work, error: LimitExceeded) -> None:
    """Into parts that the broker takes. Raises the error if that is no cure for it."""
    if not error._most_bytes:
        raise error
    parts = [each for part in work.parts for each in bodies.split(part, error._most_bytes)]
    if max(map(len, parts)) > error._most_bytes:
        raise error
    work.parts = parts


def _parts(work: Work, transaction: int) -> Operation[Results]:
    results: list[Any] = []
    for part in work.parts:
        request = Request(wire.STATEMENTS, work.flags, transaction, part)
        yield request
        results += request.results
    return tuple(results)
