import sqlite3
import traceback
from pathlib import Path

import pytest

import onewriter
from tests.support import cli, column, python

# Each names a socket directory of the test's own, or is refused before any connection is tried.
WRONG = [
    "postgresql://u:s3cr3t@/db?host={home}",
    "postgres://u@/db?host={home}&password=s3cr3t",
    "postgresql+psycopg://u:s3cr3t@/db?host={home}",
    "postgresql://u:p@s3cr3t@/db?host={home}",
    "postgresql://u:p/s3cr3t@/db?host={home}",
    "postgresql://u:s3cr3t%zz@/db?host={home}",
    "postgresql://u:s3cr3t/db?host={home}",
    "postgresql://u:s3cr3t@/db?host={home}&bogus=1",
    "host={home} password=s3cr3t",
    "host={home} password=two s3cr3t",
    "host={home} password='s3cr3t",
    "host={home} dbname=postgresql://u:s3cr3t@/db",
    "host={home} sslmode= password=s3cr3t",
    "host={home} connect_timeout= password=s3cr3t",
    "postgresql://u%3As3cr3t@/db?host={home}",
    "mysql://u:s3cr3t@/db",
]


@pytest.mark.parametrize("wrong", WRONG)
def test_no_error_shows_the_password(postgres, home, wrong):
    wrong = wrong.format(home=home)
    with pytest.raises((ValueError, sqlite3.OperationalError)) as caught:
        onewriter.connect(wrong)
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value)) + repr(
        vars(caught.value)
    )
    assert not list(Path().glob("*s3cr3t*"))


def test_no_command_shows_the_password(dsn, home):
    secret = dsn.replace("@", ":s3cr3t@")
    (home / "a.db").touch()
    for arguments in (
        ("sql", secret, "SELECT nope"),
        ("sql", "a.db", "SELECT 1", secret),
        ("sql", "a.db", "host=x", "password=s3cr3t"),
        ("migrate", secret, "a.db"),
        ("migrate", "a.db", secret),
        ("status", secret),
        ("watch", secret, "--timeout", "0.01"),
    ):
        done = cli(*arguments, cwd=home)
        assert done.stdout + done.stderr
        assert "s3cr3t" not in done.stdout + done.stderr
    with onewriter.connect(secret) as db:
        assert "s3cr3t" not in repr(db) + repr(vars(db)) + repr(vars(db._pool))


def test_settings_are_a_dsn_and_a_path_with_an_equals_sign_is_not(postgres, home, monkeypatch):
    with onewriter.connect(f"host={postgres.sockets} user=onewriter dbname=postgres") as db:
        assert db.query("SHOW server_encoding")[0][0] == "UTF8"
    monkeypatch.chdir(home)
    with onewriter.connect("user=ann.db") as db:
        db.script("CREATE TABLE t(v); INSERT INTO t VALUES (1)")
    assert column(home / "user=ann.db", "SELECT v FROM t") == [1]


def test_without_the_extra_a_dsn_gets_the_install_command():
    code = """
import sqlite3, sys, onewriter
sys.modules["psycopg"] = None
try:
    onewriter.connect("postgresql:///db")
except sqlite3.NotSupportedError as error:
    print(error)
"""
    assert "pip install 'onewriter[postgres]'" in python(code).communicate()[0]
