"""What the drop-in adds to the standard module's behaviour, and where it refuses."""

import os
import shutil
import sqlite3 as standard
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import onewriter
from onewriter import sqlite3
from onewriter.sqlite3._local import signals
from onewriter.sqlite3._local.sqlite import Local
from tests.broker import live_files
from tests.support import FOREVER, WINDOWS, column, eventually, file_status, kill_broker, status

INSERT = "INSERT INTO t(v) VALUES (?)"
VALUES = "SELECT v FROM t ORDER BY id"


@pytest.fixture
def connect(path):
    opened = []

    def connect(path=path, **options):
        opened.append(sqlite3.connect(path, **{"check_same_thread": False, **options}))
        opened[-1].execute("CREATE TABLE IF NOT EXISTS t(id INTEGER PRIMARY KEY, v)")
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()


def values(connection):
    return [row[0] for row in connection.execute(VALUES)]


def test_it_is_made_of_the_real_classes_and_cannot_write_around_the_broker(connect, path):
    connection = connect()
    connection.row_factory = sqlite3.Row
    cursor = connection.execute(f"{INSERT} RETURNING v AS name", (1,))
    assert isinstance(connection, standard.Connection)
    assert isinstance(cursor, standard.Cursor)
    assert (type(row := cursor.fetchone()), row["name"]) == (standard.Row, 1)
    connection.commit()
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        standard.Cursor(connection).execute(INSERT, (2,))
    assert file_status(path)["requests"] == 2


class Polite(standard.Connection):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.execute("PRAGMA foreign_keys=ON")


class Blunt(standard.Connection):
    def __init__(self, *arguments, **keywords):
        standard.Connection.__init__(self, *arguments, **keywords)


@pytest.mark.parametrize("factory", [Polite, Blunt, lambda *a, **k: Polite(*a, **k)])
def test_a_programs_own_factory_writes_through_the_broker(connect, path, factory):
    with connect(factory=factory) as connection:
        connection.execute(INSERT, (1,))
    assert isinstance(connection, Polite | Blunt)
    assert (file_status(path)["requests"], file_status(path)["foreign_commits"]) == (2, 0)


def test_eight_writers_with_no_timeout_all_succeed(connect):
    def work(connection):
        for number in range(25):
            with connection:
                connection.execute(INSERT, (number,))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [connect(timeout=0) for _ in range(8)]))
    assert len(values(connect())) == 200


def test_one_long_holder_gives_the_usual_error_even_to_its_own_thread(connect):
    holder, waiter = connect(), connect(timeout=0)
    holder.execute("BEGIN IMMEDIATE")
    with pytest.raises(sqlite3.OperationalError, match=r"^database is locked") as caught:
        waiter.execute("BEGIN IMMEDIATE")
    assert (caught.value.sqlite_errorcode, waiter.in_transaction) == (5, False)


@pytest.mark.parametrize(("other", "passes"), [(None, True), ("else", True), ("mine", False)])
def test_a_deferred_transaction_writes_only_if_what_it_read_still_holds(connect, other, passes):
    first, second = connect(), connect(isolation_level=None)
    first.execute("BEGIN")
    count = "SELECT count(*) FROM t WHERE v = ?"
    assert first.execute(count, ("mine",)).fetchone() == (0,)
    second.execute(INSERT, (other,)) if other else first.execute("SELECT random()")
    if passes:
        first.execute(INSERT, ("mine",))
    else:
        with pytest.raises(sqlite3.OperationalError, match="database is locked"):
            first.execute(INSERT, ("mine",))
        assert first.execute(count, ("mine",)).fetchone() == (0,)
    first.commit()
    assert second.execute(count, ("mine",)).fetchone() == (1,)


@pytest.mark.parametrize("begin", ["SELECT 1", "BEGIN", "SAVEPOINT s"])
def test_a_rollback_journal_database_is_written_in_the_middle_of_a_read(connect, path, begin):
    with closing(standard.connect(path)) as plain:
        plain.executescript(
            "CREATE TABLE t(id INTEGER PRIMARY KEY, v); INSERT INTO t(v) VALUES (1), (2), (3)"
        )
    connection = connect()
    connection.execute(begin)
    for (value,) in connection.execute(VALUES):
        connection.execute(INSERT, (value * 10,))
    connection.commit()
    assert values(connection) == [1, 2, 3, 10, 20, 30]


def test_a_half_read_cursor_hides_no_later_write(connect):
    connection = connect(isolation_level=None)
    connection.executemany(INSERT, [(1,), (2,), (3,)])
    cursor = connection.execute(VALUES)
    assert cursor.fetchone() == (1,)
    connection.execute(INSERT, (4,))
    assert (values(connection), cursor.fetchall()) == ([1, 2, 3, 4], [(2,), (3,), (4,)])


def test_functions_and_pragmas_are_each_connections_own(connect):
    first, second = connect(isolation_level=None), connect(isolation_level=None)
    first.create_function("tag", 0, lambda: threading.current_thread().name)
    first.create_function("upper", 1, lambda text: "mine")
    first.execute("PRAGMA case_sensitive_like=ON")
    first.execute("PRAGMA synchronous=OFF")
    assert first.execute("PRAGMA journal_mode=DELETE").fetchone() == ("wal",)
    mixed = "INSERT INTO t(v) VALUES (upper('a') || ('a' LIKE 'A'))"
    for connection in first, second, first:
        connection.execute(mixed)
    first.execute("INSERT INTO t(v) VALUES (tag())")
    with pytest.raises(sqlite3.OperationalError, match="no such function"):
        second.execute("INSERT INTO t(v) VALUES (tag())")
    assert values(first) == ["mine0", "A1", "mine0", threading.current_thread().name]


def test_a_function_is_called_once_for_each_row_though_commits_are_shared(connect):
    def work(connection):
        calls = []
        connection.create_function("next", 0, lambda: calls.append(1) or len(calls))
        for _ in range(20):
            with connection:
                connection.execute(INSERT, (0,))
                connection.execute("INSERT INTO t(v) VALUES (next())")
        return len(calls)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [connect() for _ in range(4)])) == [20] * 4


def test_the_main_file_is_complete_once_the_last_connection_anywhere_closes(connect, path, spawn):
    code = """if 1:
        import sys; from onewriter import sqlite3
        reader = sqlite3.connect(sys.argv[1])
        print(reader.execute("SELECT count(*) FROM t").fetchone(), flush=True), sys.stdin.read()
    """
    connection = connect()
    reader = spawn(code, path)
    reader.stdout.readline()
    with connection:
        connection.execute(INSERT, (1,))
    connection.close()
    reader.communicate()
    assert column(shutil.copy(path, path.with_name("copy")), VALUES) == [1]
    assert path.stat().st_size < 100_000
    path.unlink()
    assert values(connect()) == []


@pytest.mark.posix
def test_a_dropped_connection_frees_its_transaction_and_its_descriptors(connect, path):
    def drop_some():
        for _ in range(15):
            sqlite3.connect(path).execute(INSERT, ("dropped",))
        with kept:
            kept.execute(INSERT, ("kept",))

    kept = connect()
    drop_some()
    before = len(os.listdir("/dev/fd"))
    drop_some()
    assert values(kept) == ["kept", "kept"]
    eventually(lambda: len(os.listdir("/dev/fd")) <= before + 2)


@pytest.mark.posix
def test_reads_follow_sidecars_that_were_deleted_under_a_reader(connect, path):
    connection = connect(isolation_level=None)
    connection.execute(INSERT, (1,))
    assert values(connection) == [1]
    for suffix in "-wal", "-shm":
        os.unlink(f"{path}{suffix}")
    connection.execute(INSERT, (2,))
    assert values(connection) == values(connect()) == [1, 2]


@pytest.mark.parametrize("page_size", [4096, 1024])
def test_backup_in_both_directions(connect, path, page_size):
    connection, watcher = connect(), onewriter.connect(path)
    with closing(sqlite3.connect(":memory:")) as memory, watcher:
        memory.executescript(
            f"PRAGMA page_size={page_size}; CREATE TABLE t(id, v); INSERT INTO t VALUES (1, 'm')"
        )
        memory.backup(connection)
        assert values(connection) == [row[0] for row in watcher.query(VALUES)] == ["m"]
    with closing(sqlite3.connect(path.with_name("new.db"))) as copy:
        connect().backup(copy)
        assert values(copy) == ["m"]
        assert "_onewriter" not in "".join(copy.iterdump())
    assert not list(path.parent.glob("*restore*")) + list(path.parent.glob("*partial*"))


def test_interrupt_ends_a_write(connect, path):
    connection = connect(isolation_level=None)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(connection.execute, f"{FOREVER} INSERT INTO t(v) SELECT max(i) FROM n")
        eventually(lambda: file_status(path)["holder"])
        connection.interrupt()
        assert str(call.exception()) == "interrupted"
    connection.execute(INSERT, (1,))


def test_uris_and_read_only_use(home):
    name = home / ("a #%.db" if WINDOWS else "a #?%.db")
    with pytest.raises(sqlite3.OperationalError, match="unable to open"):
        sqlite3.connect(f"{name.as_uri()}?mode=rw", uri=True)
    with closing(sqlite3.connect(f"{name.as_uri()}?cache=shared", uri=True)) as connection:
        connection.executescript("PRAGMA page_size=512; CREATE TABLE t(v); VACUUM")
        assert connection.execute("PRAGMA page_size").fetchone() == (512,)
    assert [file["path"] for file in status(home)["files"]] == [str(name)]
    with closing(sqlite3.connect(f"{name.as_uri()}?mode=ro", uri=True)) as connection:
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            connection.execute("INSERT INTO t VALUES (1)")


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_transaction_outlives_its_broker_if_what_it_saw_still_holds(connect, home, overtaken):
    connection, other = connect(home / "a.db"), connect(home / "a.db", isolation_level=None)
    assert connection.execute(INSERT, ("first",)).lastrowid == 1
    kill_broker(home)
    if overtaken:
        other.execute(INSERT, ("other",))
        for call in lambda: connection.execute(INSERT, ("second",)), connection.commit:
            with pytest.raises(onewriter.Unavailable, match="rolled back"):
                call()
        connection.rollback()
    else:
        connection.execute(INSERT, ("second",))
        connection.commit()
    assert values(connection) == (["other"] if overtaken else ["first", "second"])


def test_a_replay_checks_again_what_a_deferred_transaction_had_read(connect, home):
    connection, other = connect(home / "a.db"), connect(home / "a.db", isolation_level=None)
    connection.execute("BEGIN")
    assert values(connection) == []
    connection.execute(INSERT, ("only if empty",))
    kill_broker(home)
    other.execute(INSERT, ("other",))
    with pytest.raises(onewriter.Unavailable, match="rolled back"):
        connection.commit()
    assert values(other) == ["other"]


def test_the_journal_of_a_writer_that_died_is_rolled_back(path):
    halfway = (
        "PRAGMA cache_size=1; BEGIN; UPDATE accounts SET balance = 1, padding = randomblob(999)"
    )
    live_files.sql(path, live_files.BANK + halfway, crash=True)
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute(live_files.AUDIT).fetchall() == [(0, 0)]


def test_the_file_is_longer_than_any_checkpoint_makes_it(connect, path):
    connection = connect(isolation_level=None)
    for _ in range(30):
        connection.execute(INSERT, (bytes(100_000),))
        [(pages,)] = connection.execute("PRAGMA page_count")
        assert path.stat().st_size >= pages * 4096 + 2**20


def test_many_creates_do_not_each_read_the_whole_schema(connect, monkeypatch):
    connection, readings, refresh = connect(), [], Local.refresh
    monkeypatch.setattr(Local, "refresh", lambda local: readings.append(refresh(local)))
    for number in range(20):
        connection.execute(f"CREATE TABLE t{number}(v)")
    assert connection.execute("SELECT * FROM t19").fetchall() == []
    assert len(readings) == 1


@pytest.mark.parametrize("mode", ["needed", "never"])
def test_a_second_create_of_one_name_gets_sqlites_own_error(connect, monkeypatch, mode):
    monkeypatch.setenv("ONEWRITER_BORROW", mode)
    (connection := connect()).execute("CREATE TABLE u(v)")
    with pytest.raises(standard.OperationalError, match=r"^table u already exists$"):
        connection.execute("CREATE TABLE u(v)")


def test_a_held_signal_that_comes_again_as_it_is_delivered_runs_its_handler_once(monkeypatch):
    ran = []
    handler = signals._Handler(lambda number, frame: ran.append(number))

    class Held(dict):
        def __iter__(self):
            yield from list(self.keys())
            handler(14, None)

    monkeypatch.setattr(signals, "held", Held({14: (handler, 0.0)}))
    signals.deliver()
    assert ran == [14]
