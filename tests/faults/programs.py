"""What simulated clients do. A program yields the calls that it waits for, or a time to pause."""

import sqlite3

import apsw

import onewriter
from onewriter._api import bodies, operations
from onewriter._protocol import wire
from onewriter._protocol.request import Request
from tests.faults import model
from tests.faults.model import APPLIED, OPEN, REFUSED, Outcome


class Interrupted(Exception):
    """Ctrl-C, which leaves the outcome open."""


class Lock:
    """One of the application's own, taken inside a transaction and held until that has ended.

    With direct SQLite nobody waits for it. With shared commits, the next transaction does, while
    the one that has it waits for their commit.
    """

    def __init__(self):
        self.holder, self.longest_wait = None, 0.0

    def take(self, tag):
        waited = 0.0
        while self.holder:
            yield 0.005
            waited += 0.005
        self.holder, self.longest_wait = tag, max(self.longest_wait, waited)

    def release(self, tag):
        if self.holder == tag:
            self.holder = None


def program(name, world, count, give_back):
    random, outcomes, lock = world.random, world.outcomes, world.lock
    numbers = iter(range(10**6))

    def new_tag():
        tag = f"{name} {next(numbers)}"
        outcomes[tag] = Outcome(OPEN)
        return tag

    for _ in range(count):
        if random.random() < 0.5:
            yield from _writes(
                [new_tag() for _ in range(random.choice([1, 1, 4]))], random, outcomes
            )
        elif world.chance(world.weather.drop_in):
            yield from _unmodified(new_tag(), world, give_back)
        else:
            yield from _transaction(new_tag(), random, outcomes, lock)


def _writes(tags, random, outcomes):
    calls, flags = [], wire.PIPELINED if len(tags) > 1 else 0
    for tag in tags:
        statements = model.batch(tag, random.choice([0, 0, 9000]))
        statements += random.choice([[]] * 8 + [[model.FAIL], [model.WRECK]])
        key = random.choice([None, None, tag])
        [body] = parts = bodies.SQLITE.of_batch(statements)
        calls.append(Request(wire.WRITE, flags, 0, body, operations.options_of(parts, key, ())))
    try:
        yield calls
    except Interrupted:
        return
    for tag, call in zip(tags, calls, strict=True):
        outcomes[tag] = _failure(call.error) if call.error else Outcome(APPLIED, call.results[2][1])


def _transaction(tag, random, outcomes, lock):
    begin = Request(wire.BEGIN)

    def send(call):
        yield [call]
        if call.error:
            raise call.error
        return call.results

    def run(sql, parameters=()):
        body = bodies.SQLITE.body_of(sql, parameters)
        return (yield from send(Request(wire.STATEMENTS, 0, begin.number, body)))[0]

    try:
        yield from send(begin)
        [(count, newest)] = (yield from run(model.READ))[3]
        yield from run(*model.half(tag, 0))
        twist = random.choice([None] * 6 + [model.FAIL, model.WRECK, "SELECT random()", 0.05, 3.0])
        if isinstance(twist, float):
            yield twist
        elif twist:
            yield [Request(wire.STATEMENTS, 0, begin.number, bodies.SQLITE.body_of(twist, ()))]
        if random.random() < 0.5:
            yield from lock.take(tag)
        yield from run(model.SET, (count + 1,))
        rowid = (yield from run(*model.half(tag, 1, count)))[1]
        if random.random() < 0.15:
            outcomes[tag] = Outcome(REFUSED)
            yield from send(Request(wire.ROLLBACK, 0, begin.number))
        else:
            yield from send(Request(wire.COMMIT, 0, begin.number))
            outcomes[tag] = Outcome(APPLIED, rowid, newest)
    except sqlite3.Error as error:
        outcomes[tag] = _failure(error)
        if begin.number:
            try:
                yield [Request(wire.ROLLBACK, 0, begin.number)]
            except Interrupted:
                return
    except Interrupted:
        return
    finally:
        lock.release(tag)


def _unmodified(tag, world, give_back):
    """Forwarded, or borrowed, or moved from the one to the other; perhaps after a reservation."""
    random, outcomes, turns = world.random, world.outcomes, []
    way = random.choice(["forwarded", "borrowed", "moved"])

    def send(op, body=b"", **options):
        if op == wire.BEGIN:
            options.update({"follows": turns[-1].number} if turns else {}, patience=5.0)
            turns.append(call := Request(op, wire.DROP_IN | wire.LENDING, options=options))
        else:
            call = Request(op, wire.DROP_IN | wire.EXACT, turns[-1].number, body, options or None)
        yield [call]
        if call.error:
            raise call.error
        return call.results

    def forward(sql, parameters=()):
        [result] = yield from send(wire.STATEMENTS, bodies.SQLITE.body_of(sql, parameters))
        return result[3], result[1]

    def borrow(seen):
        yield from send(wire.BEGIN, borrow="it is simulated")
        with world.own_sqlite() as run:
            run("PRAGMA synchronous=FULL; PRAGMA wal_autocheckpoint=0; BEGIN IMMEDIATE")
            [(count, newest)] = run(model.READ)[0]
            run(*model.half(tag, 0))
            yield random.choice([0.0, 0.0, 0.05, 3.0])
            if seen not in (None, count) or world.chance(0.15):  # or it is killed
                return Outcome(REFUSED)
            run(model.SET, (count + 1,))
            rowid = run(*model.half(tag, 1, count))[1]
            run("COMMIT")
            return Outcome(APPLIED, rowid, newest)

    count = None
    try:
        if way != "borrowed":
            reserving = {"reserve": True, "alone": True} if world.chance(0.3) else {}
            yield from send(wire.BEGIN, **reserving)
            yield random.choice([0.0, 0.0, 0.0, 0.3])
            [(count, newest)] = (yield from forward(model.READ))[0]
            yield from forward(*model.half(tag, 0))
            yield random.choice([0.0] * 6 + [0.05, 6.0])
        if way == "forwarded":
            yield from forward(model.SET, (count + 1,))
            rowid = (yield from forward(*model.half(tag, 1, count)))[1]
            yield from send(wire.COMMIT, keep=True)
            outcomes[tag] = Outcome(APPLIED, rowid, newest)
        else:
            outcomes[tag] = yield from borrow(count)
    except sqlite3.Error as error:
        outcomes[tag] = _failure(error)
    except apsw.BusyError:  # the broker that lent the writer has died, and the next one has it
        model.require(world.restarts, "the broker wrote while it had lent the writer")
        outcomes[tag] = Outcome(REFUSED)
    except Interrupted:
        pass
    finally:
        for turn in turns:
            give_back(turn.number)


def _failure(error):
    expected = onewriter.Error | sqlite3.IntegrityError | sqlite3.OperationalError
    model.require(isinstance(error, expected), f"an unexpected error: {error!r}")
    model.require(not isinstance(error, onewriter.Quarantined), f"quarantined: {error}")
    return Outcome("unknown" if isinstance(error, onewriter.OutcomeUnknown) else REFUSED)
