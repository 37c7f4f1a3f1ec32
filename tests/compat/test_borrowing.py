"""What an unmodified program does plainly, it does under `onewriter run`, with the same result."""

import inspect
import os
import subprocess
import sys
import textwrap

import pytest

from tests.compat import scenarios
from tests.support import cli, file_status, lacking, status

FORWARDED = {"names_that_look_like_sql", "quoted_savepoint", "counters_after_errors"}
NAMES = [name for name, each in vars(scenarios).items() if inspect.isfunction(each)]
NAMES = [name for name in NAMES if not name.startswith("_")]
WITH_EXTENSIONS = "/usr/bin/python3"


def plainly(directory, *command):
    directory.mkdir()
    return subprocess.check_output([*map(str, command), directory], text=True, timeout=120)


def brokered(home, *command, flags=()):
    done = cli("run", home, *flags, "--", *command, home)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", NAMES)
def test_it_shows_the_same(path, tmp_path, name):
    command = sys.executable, scenarios.__file__, name
    expected = plainly(tmp_path / "plain", *command)
    assert expected.strip()
    assert brokered(path.parent, *command) == expected
    report = file_status(path.with_name("a.db"))
    assert report["foreign_commits"] == 0
    assert not report["borrowed"] or name not in FORWARDED


def test_after_some_moves_it_borrows_from_the_start_and_later_forwards_again(home, serve):
    serve()
    brokered(home, sys.executable, scenarios.__file__, "transactions_that_move_one_after_another")
    report = file_status(home / "a.db")
    [forwarded] = [each for each in report["statements"] if each["statement"].startswith("UPDATE")]
    # Transactions 0, 1, 3, 7 and 15 move, and the 15 after the last of them borrow.
    assert (report["borrowed"], forwarded["count"]) == (31, 5 + 69)


def test_a_real_extension(home, tmp_path):
    probe = [WITH_EXTENSIONS, "-c", "import sqlite3; sqlite3.Connection.load_extension"]
    if not os.path.exists(WITH_EXTENSIONS) or subprocess.call(probe):
        lacking("a Python that can load extensions")
    import sqlite_vec

    program = """
        import sqlite3, sys
        db = sqlite3.connect(sys.argv[2] + "/a.db")
        db.execute("CREATE TABLE notes(text)")
        db.execute("INSERT INTO notes VALUES ('before it was loaded')")
        db.enable_load_extension(True)
        db.load_extension(sys.argv[1])
        db.execute("CREATE VIRTUAL TABLE near USING vec0(v float[2])")
        db.executemany("INSERT INTO near(v) VALUES (?)", [("[1, 2]",), ("[8, 9]",)])
        db.commit()
        print(db.execute("SELECT rowid, * FROM near WHERE v MATCH '[7, 7]' AND k = 1").fetchall())
        db.close()
        with sqlite3.connect(sys.argv[2] + "/a.db") as without:
            print(without.execute("UPDATE notes SET text = 1").rowcount)
    """
    command = WITH_EXTENSIONS, "-c", textwrap.dedent(program), sqlite_vec.loadable_path()
    assert brokered(home, *command) == plainly(tmp_path / "plain", *command)
    assert "extension" in file_status(home / "a.db")["borrowers"][0]["reason"]
    assert file_status(home / "a.db")["health"] == "ok"


def test_a_healthy_index_of_another_version_is_not_called_malformed(tmp_path):
    plainly(tmp_path / "plain", sys.executable, scenarios.__file__, "a_trigram_index")
    copied = cli("snapshot", tmp_path / "plain" / "a.db", tmp_path / "copy.db")
    assert (copied.returncode, copied.stderr) == (0, "")
    examined = cli("doctor", tmp_path / "copy.db")
    assert (examined.returncode, "malformed" in examined.stdout) == (0, False)
    assert "virtual table" in examined.stdout


def test_status_and_the_log_say_who_borrows_and_why(home, serve):
    broker = serve()
    brokered(home, sys.executable, scenarios.__file__, "copy_through_a_temp_table")
    [borrower] = status(home)["files"][0]["borrowers"]
    assert (borrower["program"], "TEMP" in borrower["reason"]) == ("scenarios.py", True)
    for text in broker.log, cli("status", home).stdout:
        assert "scenarios.py" in text
        assert "TEMP" in text


@pytest.mark.parametrize("given_to", ["run", "serve"])
def test_never_refuses_with_the_reason(home, serve, given_to):
    serve(*["--borrow", "never"] * (given_to == "serve"))
    flags = ["--borrow", "never"] * (given_to == "run")
    command = sys.executable, scenarios.__file__, "copy_from_an_attached_file"
    done = cli("run", home, *flags, "--", *command, home)
    assert "NotSupportedError" in done.stdout + done.stderr
    assert "attached database" in done.stdout + done.stderr
    assert file_status(home / "a.db")["borrowed"] == 0


@pytest.mark.parametrize("given_to", ["run", "serve"])
def test_always_forwards_nothing(home, serve, tmp_path, given_to):
    serve(*["--borrow", "always"] * (given_to == "serve"))
    flags = ["--borrow", "always"] * (given_to == "run")
    command = sys.executable, scenarios.__file__, "quoted_savepoint"
    assert brokered(home, *command, flags=flags) == plainly(tmp_path / "plain", *command)
    assert file_status(home / "a.db")["borrowed"] >= 3


def test_a_statement_is_judged_anew_on_a_file_of_another_schema_with_the_same_cookie(
    home, tmp_path
):
    program = """if 1:
        import os, sqlite3, sys
        os.chdir(sys.argv[1])
        for kind in "REAL", "TEXT":
            db = sqlite3.connect("new.db")
            db.execute(f"CREATE TABLE t(v {kind})")
            db.close()
            os.rename("new.db", "a.db")
            for _ in range(2):
                db = sqlite3.connect("a.db", isolation_level=None)
                db.execute("INSERT INTO t VALUES (?)", (0.1 + 0.2,))
                print(db.execute("SELECT * FROM t").fetchall())
                db.close()
    """
    command = sys.executable, "-c", program
    assert brokered(home, *command) == plainly(tmp_path / "plain", *command)
