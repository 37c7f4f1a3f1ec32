"""A client for the kill tests. It writes down each request before sending it, then its outcome."""

import fcntl
import itertools
import json
import os
import random
import sqlite3
import sys

import onewriter
from tests.faults import model


def main(home, name, report):
    choose = random.Random(name)
    db = onewriter.connect(f"{home}/a.db", timeout=600, autostart=False)
    journal = os.open(report, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    lock = os.open(f"{home}/lock", os.O_WRONLY | os.O_CREAT)

    def note(*fields):
        os.write(journal, json.dumps(fields).encode() + b"\n")

    def attempt(store, tag, write):
        note(store, tag, model.OPEN)
        try:
            note(store, tag, model.APPLIED, write(tag))
        except onewriter.OutcomeUnknown:
            note(store, tag, "unknown")
        except (onewriter.Unavailable, sqlite3.IntegrityError):
            note(store, tag, model.REFUSED)

    def batch(tag):
        wrecker = [model.WRECK] if choose.random() < 0.05 else []
        key = choose.choice([None, None, None, tag])
        return db.batch(model.batch(tag) + wrecker, key=key)[2].lastrowid

    def transaction(tag):
        try:
            with db.transaction() as tx:
                count = tx.query(model.READ)[0][0]
                if choose.random() < 0.5:  # the next transaction may want it before the commit
                    fcntl.flock(lock, fcntl.LOCK_EX)
                tx.batch([model.half(tag, 0), (model.SET, (count + 1,))])
                return tx.execute(*model.half(tag, 1, count)).lastrowid
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)

    def append(tag):
        padding = "x" * choose.choice([0, 0, 20_000])
        records = [[tag, 0, padding], [tag, 1, ""]]
        onewriter.append_many(f"{home}/a.jsonl", records, timeout=600, autostart=False)

    tags = (f"{name} {number}" for number in itertools.count())
    while not os.path.exists(f"{home}/finish"):
        kind = choose.choice(["batch", "batch", "transaction", "pipeline", "append"])
        if kind == "pipeline":
            pending = {}
            for tag in itertools.islice(tags, 5):
                note("db", tag, model.OPEN)
                pending[tag] = db.submit("INSERT INTO intake VALUES (?)", (tag,))
            for tag in pending:
                attempt("db", tag, lambda tag, pending=pending: pending[tag].result().lastrowid)
        else:
            write = {"batch": batch, "transaction": transaction, "append": append}[kind]
            attempt("log" if kind == "append" else "db", next(tags), write)


if __name__ == "__main__":
    main(*sys.argv[1:])
