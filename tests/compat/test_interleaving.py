"""Generated programs of several connections show the same on ours as on the standard module."""

import gc
import os
import tempfile
from contextlib import closing

import pytest

from onewriter import sqlite3
from tests.compat.interleaving import compare
from tests.faults.conftest import SOAK

SEEDS = 2000 if SOAK else 40
FIRST = int(os.environ.get("SEED", 0))


@pytest.fixture(autouse=True)
def quick_collections():
    """The drop-in collects garbage before a thread waits for itself, as these programs often do."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("mode", ["needed", "always", "never"])
def test_every_call_shows_the_same(shared_home, monkeypatch, mode):
    monkeypatch.setenv("ONEWRITER_BORROW", mode)
    compared = 0
    for seed in range(FIRST, FIRST + SEEDS):
        directories = [tempfile.mkdtemp(dir=shared_home) for _ in range(2)]
        compared += compare(seed, *directories, may_refuse=mode == "never")
    assert compared > 25 * SEEDS


@pytest.mark.parametrize("mode", ["needed", "never"])
@pytest.mark.parametrize("before", ["SELECT 1", "INSERT INTO t VALUES (4)"])
def test_no_table_or_index_is_dropped_beside_a_half_read_cursor(home, monkeypatch, mode, before):
    monkeypatch.setenv("ONEWRITER_BORROW", mode)
    with closing(sqlite3.connect(home / "a.db")) as db:
        db.executescript(
            "CREATE TABLE t(a); INSERT INTO t VALUES (1), (2), (3); CREATE TABLE u(a);"
            " CREATE INDEX i ON u(a); CREATE VIEW v AS SELECT 1"
        )
        db.execute(before).fetchall()
        reader = db.execute("SELECT a FROM t")
        for sql in "DROP TABLE u", "DROP INDEX i":
            with pytest.raises(sqlite3.OperationalError, match="database table is locked"):
                db.execute(sql)
        db.execute("DROP VIEW v")
        assert reader.fetchall()[:3] == [(1,), (2,), (3,)]
        db.execute("DROP TABLE u")
        assert db.execute("SELECT name FROM sqlite_master").fetchall() == [("t",)]


@pytest.mark.timeout(60)
def test_a_repeated_create_does_not_keep_asking_for_a_writer_that_is_held(home):
    with (
        closing(sqlite3.connect(home / "a.db", timeout=0)) as db,
        closing(sqlite3.connect(home / "a.db")) as holder,
    ):
        holder.execute("CREATE TABLE t(a)")
        holder.execute("BEGIN IMMEDIATE")
        for _ in range(2):
            db.execute("CREATE TEMP TABLE IF NOT EXISTS j AS SELECT a FROM t")
        db.execute("CREATE TEMP TABLE k AS SELECT a FROM t")
        with pytest.raises(sqlite3.OperationalError, match="table k already exists"):
            db.execute("CREATE TEMP TABLE k AS SELECT a FROM t")
